"""The client for any A2A server."""
