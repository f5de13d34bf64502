"""One certificate for both ports. Each new connection gets the one that is then in force."""

import ssl
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from a2ad.core.errors import SetupError
from a2ad.core.keys import MALFORMED, read_text

from .rotation import FromFiles


@dataclass(frozen=True, eq=False)
class TlsFiles:
    """What the files held at one time."""

    context: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration
    authorities: frozenset[x509.Certificate]
    former_authorities: frozenset[x509.Certificate]

    def has_withdrawn(
        self, certificate: x509.Certificate, sent: Collection[x509.Certificate]
    ) -> bool:
        """Whether its root has been removed. Its connection, or its session, may live on.

        An intermediate that was listed, or `sent` with it, stays good while its own root is listed.
        """
        others, chain = {*filter(_may_issue, sent), *self.former_authorities}, [certificate]
        for link in chain:
            if _issuers_of(link, self.authorities):
                return False
            issuers = _issuers_of(link, others)
            others -= issuers
            chain += issuers
        return not self.former_authorities.isdisjoint(chain)


class ServerTls:
    def __init__(self, chain: Path, key: Path | None, client_ca: Path | None) -> None:
        self._chain, self._key, self._client_ca = chain, key or chain, client_ca
        self.files = FromFiles("TLS files", (chain, key, client_ca), self._read)
        self._given_to_grpc = first = self.files.value
        self.context = first.context
        # OpenSSL calls this in every handshake, whether or not the client names a server.
        self.context.sni_callback = self._use_current
        # The stubs do not know that the function may return None, for no change.
        self.grpc_credentials = grpc.dynamic_ssl_server_credentials(
            first.for_grpc,
            self._change_for_grpc,  # type: ignore[arg-type]
            bool(client_ca),
        )

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self.files.value.context

    def _change_for_grpc(self) -> grpc.ServerCertificateConfiguration | None:
        """grpcio asks before each handshake, from a thread of its own."""
        before, now = self._given_to_grpc, self.files.value
        self._given_to_grpc = now
        return None if now is before else now.for_grpc

    def _read(self, old: TlsFiles | None) -> TlsFiles:
        chain, key, client_ca = self._chain, self._key, self._client_ca
        chain_pem, key_pem = read_text(chain).encode(), read_text(key).encode()
        context = _context_with(chain, key)
        if old:
            expiry = x509.load_pem_x509_certificate(chain_pem).not_valid_after_utc
            if expiry < datetime.now(UTC):
                raise SetupError(f"the certificate in {chain} expired on {expiry:%Y-%m-%d}")
        authorities_pem, authorities = None, frozenset[x509.Certificate]()
        if client_ca:
            authorities_pem = read_text(client_ca).encode()
            try:
                context.load_verify_locations(client_ca.expanduser())
                authorities = frozenset(x509.load_pem_x509_certificates(authorities_pem))
            except (OSError, ValueError):
                raise SetupError(f"--tls-client-ca {client_ca} holds no PEM certificate") from None
            # The card and the probes need no certificate. grpcio can only demand one or not ask.
            context.verify_mode = ssl.CERT_OPTIONAL
            # A session that is resumed from a ticket has lost the client's chain.
            context.options |= ssl.OP_NO_TICKET
            context.num_tickets = 0
        earlier = old.authorities | old.former_authorities if old else frozenset()
        return TlsFiles(
            context,
            grpc.ssl_server_certificate_configuration([(key_pem, chain_pem)], authorities_pem),
            authorities,
            earlier - authorities,
        )


def _context_with(chain: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password given, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(chain.expanduser(), key.expanduser(), password="")
    except OSError as error:
        mismatch = getattr(error, "reason", None) in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH")
        raise SetupError(
            f"{key} is not the key of the first certificate in {chain}"
            if mismatch
            else f"--tls-cert {chain} must be a PEM certificate, and --tls-key its unencrypted key"
        ) from None
    return context


def _issuers_of(
    certificate: x509.Certificate, among: Collection[x509.Certificate]
) -> set[x509.Certificate]:
    issuers = set()
    for authority in among:
        with suppress(InvalidSignature, *MALFORMED):
            certificate.verify_directly_issued_by(authority)
            issuers.add(authority)
    return issuers


def _may_issue(certificate: x509.Certificate) -> bool:
    with suppress(x509.ExtensionNotFound, x509.DuplicateExtension, *MALFORMED):
        return certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    return False
