"""The server: agent API, task engine, stores and bindings."""
