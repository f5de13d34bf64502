"""A certificate authority, with its files where servers and callers can read them."""

import ssl
import uuid
from datetime import UTC, datetime, timedelta

import grpc
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from a2ad.core.methods import GRPC


class Authority:
    def __init__(self, folder, parent=None):
        """With a parent it is an intermediate, which its clients send with their certificates."""
        self._folder = folder
        self._ca = parent._ca.create_child_ca() if parent else trustme.CA()
        self._chain = self._ca.cert_pem.bytes() + parent._chain if parent else b""
        self.path = self._save(self._ca.cert_pem)
        self._server = self._ca.issue_cert("127.0.0.1", "localhost")
        self.settings = {
            "tls_cert": self._save(self._server.cert_chain_pems[0]),
            "tls_key": self._save(self._server.private_key_pem),
        }

    def _save(self, pem):
        path = self._folder / f"{uuid.uuid4().hex}.pem"
        pem.write_to_path(path)
        return path

    def issue(self, *uris, subject="", host=None, life=3600):
        """A client's key and certificate in one file. trustme's own cannot hold a URI."""
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        names = [
            *map(x509.UniformResourceIdentifier, uris),
            *([x509.DNSName(host)] if host else []),
        ]
        builder = x509.CertificateBuilder(
            issuer_name=x509.load_pem_x509_certificate(self._ca.cert_pem.bytes()).subject,
            subject_name=x509.Name.from_rfc4514_string(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(seconds=life),
        )
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), not subject)
        signer = load_pem_private_key(self._ca.private_key_pem.bytes(), None)
        certificate = builder.sign(signer, SHA256()).public_bytes(Encoding.PEM)
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return self._save(trustme.Blob(private + certificate + self._chain))

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server.configure_cert(context)
        return context

    def client_context(self, certificate=None):
        context = ssl.create_default_context(cafile=self.path)
        if certificate:
            context.load_cert_chain(certificate)
        return context

    def dialing(self, binding, certificate=None):
        """The keywords with which `dial` trusts this authority, and shows `certificate`."""
        if binding != GRPC:
            return {"ssl": self.client_context(certificate)}
        pem = certificate and certificate.read_bytes()
        return {"credentials": grpc.ssl_channel_credentials(self.path.read_bytes(), pem, pem)}
