"""Agent Card signatures: JWS over the card's RFC 8785 form (spec 8.4)."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import rfc8785

from a2ad.generated import a2a_pb2 as pb

from . import codec, legacy
from .errors import A2AError
from .keys import Key, sign, signer_of, unpack

MOST_KEYS = 8
# Each costs a hash of the whole card for every form and trusted key.
_MOST_SIGNATURES = 3 * MOST_KEYS


class UntrustedCard(A2AError):
    """No trusted key has signed the card as it now stands."""


class Verified(NamedTuple):
    card: pb.AgentCard
    """Only what the signature covers."""
    key_id: str


def canonical(document: dict[str, Any]) -> bytes:
    """What spec 8.4.1 signs of a card's JSON."""
    return _serialise(_as_written(_spec_form(legacy.card_from_json(document)), document))


def sign_card(card: pb.AgentCard, keys: Sequence[Key]) -> None:
    """Add a signature by each key, and a second where the official SDKs sign another form."""
    if not keys:
        return
    form = _spec_form(card)
    for payload in dict.fromkeys([_serialise(form), _serialise(_pruned(form))]):
        for key in keys:
            protected, _, signature = sign(payload, key, "JOSE").split(".")
            card.signatures.add(protected=protected, signature=signature)


def verify_card(document: dict[str, Any], trusted: Sequence[Key]) -> Verified:
    """Check a card's JSON, as it was served, against these keys alone: a `jku` is never followed.

    Raises UntrustedCard, or InvalidParams if the document is not a card.
    """
    card = legacy.card_from_json(document)
    if not card.signatures:
        raise UntrustedCard("the card is not signed")
    if len(card.signatures) > _MOST_SIGNATURES:
        raise UntrustedCard(f"the card has more than {_MOST_SIGNATURES} signatures")
    for payload in _payloads(card, document):
        encoded = base64.urlsafe_b64encode(payload).rstrip(b"=").decode()
        for each in card.signatures:
            unpacked = unpack(f"{each.protected}.{encoded}.{each.signature}")
            if unpacked and (key := signer_of(unpacked, trusted)):
                # Read back from the signed bytes, so that nothing unsigned can come along.
                covered = legacy.card_from_json(json.loads(payload, parse_int=float))
                covered.signatures.append(each)
                return Verified(covered, str(key.kid))
    raise UntrustedCard("no trusted key signed the card, or it has been changed since")


def _payloads(card: pb.AgentCard, document: dict[str, Any]) -> Iterator[bytes]:
    """Every form in which a card is known to be signed, those that cover the most first."""
    form = _spec_form(card)
    served = {name: value for name, value in document.items() if name != "signatures"}
    seen = set()
    for candidate in (form, _as_written(form, document), served, _pruned(form)):
        try:
            payload = _serialise(candidate)
        except (ValueError, RecursionError):
            continue  # An unknown member holds something that has no canonical form.
        if payload not in seen:
            seen.add(payload)
            yield payload


def _spec_form(card: pb.AgentCard) -> dict[str, Any]:
    form = codec.to_json(card)
    form.pop("signatures", None)
    return form


def _as_written(form: dict[str, Any], document: dict[str, Any]) -> dict[str, Any]:
    """The spec's own example does not make up REQUIRED members that its card lacks."""
    return {name: value for name, value in form.items() if value or name in document}


def _pruned(value: Any) -> Any:
    """Without nulls and empty strings, lists and objects, as the Python and JS SDKs sign it."""
    if isinstance(value, dict):
        return {k: kept for k, v in value.items() if (kept := _pruned(v)) is not None} or None
    if isinstance(value, list):
        return [kept for item in value if (kept := _pruned(item)) is not None] or None
    return None if value == "" else value


def _serialise(form: Any) -> bytes:
    # RFC 8785 takes every number as a double, while the library refuses a large `int`.
    return rfc8785.dumps(json.loads(json.dumps(form), parse_int=float))
