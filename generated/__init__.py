"""Built from proto/a2a.proto by `make proto`."""
