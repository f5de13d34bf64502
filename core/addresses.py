"""What a host says of itself, without a look-up."""

import socket
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

Address = IPv4Address | IPv6Address


@lru_cache(1024)
def literal(host: str) -> Address | None:
    """The IP address that `host` spells out in full; an IPv4 one even if written as IPv6."""
    with suppress(ValueError):
        address = ip_address(host)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def is_loopback(host: str) -> bool:
    address = _as_resolvers_read(host)
    return address.is_loopback if address else host.lower().removesuffix(".") == "localhost"


def is_wildcard(host: str) -> bool:
    """Whether a server that listens there listens on every interface."""
    address = _as_resolvers_read(host)
    return address.is_unspecified if address else not host


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _as_resolvers_read(host: str) -> Address | None:
    """They also take short forms, such as 127.1 and 0."""
    with suppress(ValueError, OSError):
        return literal(host) or IPv4Address(socket.inet_aton(host))
    return None
