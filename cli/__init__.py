"""The `a2ad` command."""
