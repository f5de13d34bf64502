"""Which addresses a webhook may lead to. No I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Network, ip_network
from typing import NamedTuple
from urllib.parse import urlsplit

from yarl import URL

from a2ad.core.addresses import Address, host_and_port, literal
from a2ad.core.errors import quoted

_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
# What resolvers read as an IPv4 address: 127.1, 0x7f000001, 0177.0.0.1.
_ENDS_IN_NUMBER = re.compile(r"(.*\.)?(\d+|0x[0-9a-f]*)\.?")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Protocol assignments and Azure's host agent, which `is_global` passes on some Pythons or on all.
_NOT_PUBLIC = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


def read_url(text: str) -> URL:
    """Raises a ValueError that completes "the URL ...", and that does not quote it."""
    if " " in text or not text.isprintable():
        raise ValueError("must not contain spaces or control characters")
    try:
        url, parts = URL(text), urlsplit(text)
        host = url.raw_host if url.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        host = None
    if not host or not (literal(host) or _is_name(host)):
        raise ValueError("must be like https://host/path, with a host name or a plain IP address")
    if "@" in parts.netloc:
        raise ValueError("must not hold a user name or password: put them in `authentication`")
    if not text.isascii():
        return url
    # Byte for byte, since a signed URL does not survive being quoted anew.
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=parts.path,
        query_string=parts.query,
        encoded=True,
    )


def _is_name(host: str) -> bool:
    return len(host) < 255 and bool(_NAME.fullmatch(host)) and not _ENDS_IN_NUMBER.fullmatch(host)


@lru_cache(1024)
def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
        return address.is_global and not special
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    return address in _GLOBAL_UNICAST and address.is_global and address.sixtofour is None


class Allowance(NamedTuple):
    hosts: IPv4Network | IPv6Network | str
    """A name that starts with a dot stands for every name below it."""
    port: int | None = None

    def covers(self, name: str, address: Address | None, port: int) -> bool:
        if self.port not in (None, port):
            return False
        if not isinstance(self.hosts, str):
            return address is not None and address in self.hosts
        return name.endswith(self.hosts) if self.hosts[0] == "." else name == self.hosts


def read_allowance(entry: str) -> Allowance:
    with suppress(ValueError):
        return Allowance(ip_network(entry, strict=False))
    below = entry.startswith(("*.", "."))
    with suppress(ValueError):
        rest = entry.partition(".")[2] if below else entry
        url = read_url(rest if "://" in rest else f"http://{rest}")
        host = (url.raw_host or "").rstrip(".")
        port = url.port if "://" in rest else url.explicit_port
        address = literal(host)
        if url.raw_path_qs == "/" and not (below and address):
            return Allowance(ip_network(address) if address else "." * below + host, port)
    raise ValueError(
        f"{quoted(entry)} is not a host, host:port, *.domain or range such as 10.0.0.0/8"
    )


class Policy:
    def __init__(self, allowed: Iterable[str], *, public: bool = True) -> None:
        self._allowances = [read_allowance(entry) for entry in allowed]
        self._public = public

    def permits(self, host: str, address: Address | None, port: int) -> bool:
        """Whether `host` may be called at this address; without one, at whatever address."""
        if self._public and address is not None and is_public(address):
            return True
        name = host.rstrip(".")
        return any(each.covers(name, address, port) for each in self._allowances)

    def refusal(self, host: str, port: int) -> str:
        place = host_and_port(host, port)
        kind = "a private, loopback or link-local address" if self._public else "not a listed host"
        return f"{place} is {kind}; the server's operator can allow it with --push-allow {place}"
