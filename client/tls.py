"""Which servers to trust, and which certificate to show them."""

import os
import ssl
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from a2ad.core.errors import invalid

FilePath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. `ca` replaces the system's authorities; `cert` may hold its key."""

    ca: FilePath | None = None
    cert: FilePath | None = None
    key: FilePath | None = None

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise invalid("key", "needs a client certificate to go with it")
        if self.is_set:
            self.context  # noqa: B018  A bad file is reported now, and alike for every binding.

    @property
    def is_set(self) -> bool:
        return bool(self.ca or self.cert)

    @cached_property
    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except OSError as error:
            raise invalid("ca", f"{self.ca} is not a PEM certificate: {error.strerror}") from None
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            problem = f"{self.cert} is not a PEM certificate with its unencrypted key"
            raise invalid("cert", f"{problem}: {error.strerror}") from None
        return context

    def pems(self) -> list[bytes | None]:
        """Authorities, key and certificate, as gRPC takes them."""
        # gRPC would use a list of its own, without the authorities that this machine adds.
        ca = self.ca or ssl.get_default_verify_paths().cafile
        files = (ca, self.key or self.cert, self.cert)
        return [Path(file).read_bytes() if file else None for file in files]
