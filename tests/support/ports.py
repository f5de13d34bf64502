"""Ports that stay a test's own while its server is down."""

import socket
from contextlib import contextmanager


@contextmanager
def held_port():
    """Nothing listens there, and the kernel gives it to no other test. This test's server may."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
