"""The protocol without I/O: what the server and the client share."""
