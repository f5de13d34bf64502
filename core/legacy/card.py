"""One card for both versions: 0.3's members beside 1.0's."""

from typing import Any

from a2ad.generated import a2a_pb2 as pb

from .. import codec
from ..methods import JSONRPC, LEGACY_VERSION
from .shapes import Json, changed, each, on_objects, renamed

_SCHEME_TYPES = {
    "apiKeySecurityScheme": "apiKey",
    "httpAuthSecurityScheme": "http",
    "oauth2SecurityScheme": "oauth2",
    "openIdConnectSecurityScheme": "openIdConnect",
    "mtlsSecurityScheme": "mutualTLS",
}


def card_to_json(card: pb.AgentCard) -> Json:
    """The 1.0 card, with 0.3's members added if it lists a 0.3 interface."""
    document = codec.to_json(card)
    interfaces = [
        {"url": interface.url, "transport": interface.protocol_binding}
        for interface in card.supported_interfaces
        if interface.protocol_version == LEGACY_VERSION
    ]
    if not interfaces:
        return document
    document = changed(
        _add_security(document),
        skills=each(_add_security),
        securitySchemes=lambda schemes: {name: s | _flat(s) for name, s in schemes.items()},
    )
    document["url"] = interfaces[0]["url"]
    document["preferredTransport"] = interfaces[0]["transport"]
    document["protocolVersion"] = f"{LEGACY_VERSION}.0"
    if interfaces[1:]:
        document["additionalInterfaces"] = interfaces[1:]
    if card.capabilities.extended_agent_card:
        document["supportsAuthenticatedExtendedCard"] = True
    return document


def security_to_json(card: pb.AgentCard) -> tuple[Json, list[Json]]:
    """The card's schemes and requirements in 0.3's shapes, which are OpenAPI's."""
    document = _add_security(codec.to_json(card))
    schemes = {name: _flat(scheme) for name, scheme in document.get("securitySchemes", {}).items()}
    return schemes, document.get("security", [])


def _add_security(holder: Json) -> Json:
    security = [
        {name: scopes.get("list", []) for name, scopes in requirement.get("schemes", {}).items()}
        for requirement in holder.get("securityRequirements", [])
    ]
    return holder | {"security": security} if security else holder


def _flat(scheme: Json) -> Json:
    flat: Json = {}
    for wrapper, fields in scheme.items():
        flat |= {"type": _SCHEME_TYPES[wrapper], **renamed(fields, location="in")}
    return flat


def card_from_json(source: Any) -> pb.AgentCard:
    """Read a card of either version, or of both. 1.0's members win."""
    return codec.from_json(_new_card(source), pb.AgentCard)


@on_objects
def _new_card(card: Json) -> Json:
    card = changed(
        _new_security(card),
        skills=each(_new_security),
        securitySchemes=on_objects(lambda schemes: {n: _wrap(s) for n, s in schemes.items()}),
    )
    if not (card.get("supportedInterfaces") or card.get("supported_interfaces")):
        card["supportedInterfaces"] = _new_interfaces(card)
    if card.get("supportsAuthenticatedExtendedCard") is True:
        extend = on_objects(lambda capabilities: {"extendedAgentCard": True, **capabilities})
        card["capabilities"] = extend(card.get("capabilities") or {})
    return card


def _new_interfaces(card: Json) -> list[Json]:
    listed = card.get("additionalInterfaces")
    preferred = {"url": card.get("url"), "transport": card.get("preferredTransport") or JSONRPC}
    others = [other for other in listed if other != preferred] if isinstance(listed, list) else []
    # This shape of card implies 0.3's wire, even where `protocolVersion` is 0.2.6 or the agent's.
    return [
        renamed(interface, transport="protocolBinding") | {"protocolVersion": LEGACY_VERSION}
        for interface in (preferred, *others)
        if isinstance(interface, dict) and interface.get("url")
    ]


@on_objects
def _new_security(holder: Json) -> Json:
    if "securityRequirements" not in holder and holder.get("security") is not None:
        requirements = each(lambda schemes: {"schemes": schemes})(holder["security"])
        holder = holder | {"securityRequirements": requirements}
    return changed(holder, securityRequirements=each(_wrap_scopes))


@on_objects
def _wrap_scopes(requirement: Json) -> Json:
    """0.3, and Go's 1.0 SDK, write scopes as a bare array."""

    def wrap(schemes: Json) -> Json:
        return {name: {"list": s} if isinstance(s, list) else s for name, s in schemes.items()}

    return changed(requirement, schemes=on_objects(wrap))


@on_objects
def _wrap(scheme: Json) -> Json:
    wrapper = next((w for w, name in _SCHEME_TYPES.items() if scheme.get("type") == name), None)
    if wrapper is None or wrapper in scheme:
        return scheme
    return {wrapper: changed(renamed(scheme, **{"in": "location"}), flows=_first_flow)}


@on_objects
def _first_flow(flows: Json) -> Json:
    """1.0 has room for one OAuth flow. Keep the one that a program can use unattended."""
    offered = [name for name in flows if flows[name] is not None]
    kept = ["clientCredentials"] if "clientCredentials" in offered else offered[:1]
    return {name: flows[name] for name in kept}
