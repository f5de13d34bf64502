"""Where the server listens, and what it tells callers about that."""

import errno
import re
import socket
from contextvars import ContextVar
from dataclasses import dataclass

from a2ad.core.addresses import host_and_port, is_wildcard
from a2ad.core.errors import SetupError

from ..settings import Settings, flag

_AUTHORITY = re.compile(
    r"([\w.-]{1,253}|\[[0-9a-f:.]{2,45}\])(:\d{1,5})?", re.ASCII | re.IGNORECASE
)


def listen(host: str, port: int, setting: str, *, shared: bool = False) -> socket.socket:
    """A listening socket, or a SetupError that names the `setting` to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port),
            family=family,
            backlog=4096,
            reuse_port=shared,
            dualstack_ipv6=host == "::",
        )
    except OSError as error:
        where = host_and_port(host, port)
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"{where} is already in use: stop what has it, or choose another {flag(setting)}"
            ) from None
        cause = str(error.strerror).partition(" (while")[0]
        raise SetupError(
            f"cannot listen on {where} ({cause}): check --host and {flag(setting)}"
        ) from None


@dataclass(frozen=True)
class Addresses:
    settings: Settings
    scheme: str
    port: int
    grpc_port: int

    @property
    def local_url(self) -> str:
        """For a caller on this machine."""
        return f"{self.scheme}://{host_and_port(self._local_host, self.port)}"

    @property
    def local_grpc(self) -> str | None:
        return self._grpc_on(self._local_host)

    def _grpc_on(self, host: str) -> str | None:
        return host_and_port(host, self.grpc_port) if self.settings.grpc else None

    @property
    def _local_host(self) -> str:
        return "127.0.0.1" if is_wildcard(self.settings.host) else self.settings.host

    def public(self, host_header: str | None = None) -> tuple[str, str | None]:
        """The URL and the gRPC address for a card.

        A server on every interface has no one name, so it goes by the name that the caller used.
        Behind a proxy, the gRPC port is offered only if its public address is known too.
        """
        settings = self.settings
        if settings.public_url:
            return settings.public_url, settings.public_grpc_url
        url, grpc_address = self.local_url, self.local_grpc
        if is_wildcard(settings.host) and (used := _name_used(host_header)):
            url, grpc_address = f"{self.scheme}://{host_header}", self._grpc_on(used)
        return url, settings.public_grpc_url or grpc_address


mount_of_call: ContextVar[tuple[str, str, str] | None] = ContextVar("a2ad_mount", default=None)
"""Where the host app took the current call: the scheme, its own host and port, and the path."""


@dataclass(frozen=True)
class MountedAddresses(Addresses):
    """For a server inside another app. Without `public_url`, only a call shows where that is."""

    @property
    def local_url(self) -> str:
        return self.settings.public_url or ""

    def public(self, host_header: str | None = None) -> tuple[str, str | None]:
        url, grpc_address = super().public(host_header)
        if not self.settings.public_url and (mount := mount_of_call.get()):
            scheme, own, path = mount
            url = f"{scheme}://{host_header if _name_used(host_header) else own}{path}"
        return url, grpc_address


def _name_used(host_header: str | None) -> str | None:
    if not (host_header and _AUTHORITY.fullmatch(host_header)):
        return None
    name = (
        host_header[1:].partition("]")[0] if "[" in host_header else host_header.partition(":")[0]
    )
    return None if is_wildcard(name) else name
