"""Callers known by a client certificate: one shown to us, or one that a proxy vouches for."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

from cryptography import x509
from pydantic import IPvAnyNetwork

from a2ad.core.addresses import literal
from a2ad.core.errors import Unauthenticated
from a2ad.generated import a2a_pb2 as pb

from ..api.call import Call, Caller, Peer
from .sources import Source, caller_from
from .tls import ServerTls, TlsFiles

FORWARDED = "x-forwarded-client-cert"
# Following a chain may check a signature for each pair in it.
_LONGEST_CHAIN = 16

# Envoy's format: elements apart by commas, their pairs by semicolons, a value perhaps in quotes.
_PAIR = re.compile(
    r'[ \t]*+([A-Za-z]++)=(?:"((?:[^"\\]|\\.)*+)"|([^",;]*+))(?:([;,])(?!\Z)|\Z)', re.DOTALL
)


class Certificates(Source):
    prefixes = ("cert:", "mesh:")

    def __init__(self, proxies: Sequence[IPvAnyNetwork], tls: ServerTls | None) -> None:
        self._tls = tls
        self._proxies = proxies
        self._is_proxy = lru_cache(maxsize=1024)(self._among_proxies)
        scheme = pb.MutualTlsSecurityScheme(description="A client certificate.")
        self.schemes = {"mutualTls": pb.SecurityScheme(mtls_security_scheme=scheme)}

    async def identify(self, call: Call) -> Caller | None:
        if self._proxies and self._is_proxy(call.peer.address()):
            # A proxy's own certificate never counts: all of its callers would become one.
            lines = [value for name, value in call.headers.items() if name.lower() == FORWARDED]
            return forwarded_caller(",".join(lines)) if lines else None
        if not (self._tls and (certificate := call.peer.certificate())):
            return None
        caller, expiry = _check(certificate, call.peer, self._tls)
        # TLS checked this once, but a connection or a resumed session can outlast a certificate.
        if time.time() > expiry:
            raise Unauthenticated("The client certificate has expired")
        call.identify_again = partial(_holder_of, certificate, call.peer, self._tls)
        return caller

    def _among_proxies(self, peer: str) -> bool:
        address = literal(peer)
        return address is not None and any(address in network for network in self._proxies)


def _holder_of(der: bytes, peer: Peer, tls: ServerTls) -> Caller:
    return _check(der, peer, tls)[0]


def _check(der: bytes, peer: Peer, tls: ServerTls) -> tuple[Caller, float]:
    trusted = tls.files.value
    # Getting the chain takes time, and it matters only once an authority has been removed.
    return _read(der, peer.chain() if trusted.former_authorities else "", trusted)


@lru_cache(maxsize=1024)
def _read(der: bytes, chain: str, trusted: TlsFiles) -> tuple[Caller, float]:
    try:
        certificate = x509.load_der_x509_certificate(der)
        values = (extension.value for extension in certificate.extensions)
        names = next((v for v in values if isinstance(v, x509.SubjectAlternativeName)), None)
        subject = certificate.subject.rfc4514_string()
        sent = x509.load_pem_x509_certificates(chain.encode()) if chain else []
    except (ValueError, x509.InvalidVersion, x509.DuplicateExtension):
        raise Unauthenticated("The client certificate is malformed") from None
    if len(sent) > _LONGEST_CHAIN:
        raise Unauthenticated(f"The client sent more than {_LONGEST_CHAIN} certificates")
    if trusted.has_withdrawn(certificate, sent):
        raise Unauthenticated("The client certificate's authority is no longer trusted")
    uris = names.get_values_for_type(x509.UniformResourceIdentifier) if names else []
    hosts = names.get_values_for_type(x509.DNSName) if names else []
    caller = caller_from("cert", _identity(uris, subject, hosts))
    return caller, certificate.not_valid_after_utc.timestamp()


@lru_cache(maxsize=256)
def forwarded_caller(header: str) -> Caller:
    """Only the last element is our proxy's own word: any before it came from the caller's side."""
    pairs: dict[str, list[str]] = defaultdict(list)
    position = 0
    while position < len(header):
        if not (found := _PAIR.match(header, position)):
            raise Unauthenticated(f"The header {FORWARDED} is malformed")
        name, in_quotes, bare, separator = found.groups()
        pairs[name.lower()].append(bare if in_quotes is None else in_quotes.replace('\\"', '"'))
        if separator == ",":
            pairs.clear()
        position = found.end()
    subject, *more = pairs["subject"] or [""]
    if more:
        raise Unauthenticated(f"The header {FORWARDED} has two subjects for one certificate")
    return caller_from("mesh", _identity(pairs["uri"], subject, pairs["dns"]))


def _identity(uris: Sequence[str], subject: str, hosts: Sequence[str]) -> str:
    match [uri for uri in uris if uri.startswith("spiffe://")]:
        case [spiffe_id]:
            return spiffe_id
        case [] if subject:
            return subject
        case [] if hosts and hosts[0]:
            return f"dns:{hosts[0]}"
    raise Unauthenticated("The client certificate must have one SPIFFE id, a subject or a DNS name")
