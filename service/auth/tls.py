"""One certificate for both ports."""

import ssl
from pathlib import Path

import grpc

from a2ad.core.errors import SetupError
from a2ad.core.keys import read_text


def server_tls(
    chain: Path, key: Path | None, client_ca: Path | None
) -> tuple[ssl.SSLContext, grpc.ServerCredentials]:
    key = key or chain
    chain_pem, key_pem = read_text(chain), read_text(key)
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
    authorities = None
    if client_ca:
        authorities = read_text(client_ca).encode()
        try:
            context.load_verify_locations(client_ca.expanduser())
        except OSError:
            raise SetupError(f"--tls-client-ca {client_ca} holds no PEM certificate") from None
        # The card and the probes need no certificate. grpcio can only demand one or not ask.
        context.verify_mode = ssl.CERT_OPTIONAL
    pair = (key_pem.encode(), chain_pem.encode())
    return context, grpc.ssl_server_credentials([pair], authorities, bool(authorities))
