"""Errors to and from their wire forms: JSON-RPC's object, HTTP+JSON's body and gRPC's status."""

import contextlib
from typing import Any

from google.protobuf.message import DecodeError, Message
from google.rpc import code_pb2, status_pb2
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RetryInfo

from .. import errors
from ..errors import A2AError
from .reader import from_json
from .writer import to_json

_TYPE_PREFIX = "type.googleapis.com/"
_DETAILS = {_TYPE_PREFIX + d.DESCRIPTOR.full_name: d for d in (ErrorInfo, BadRequest, RetryInfo)}

# What a code means when the error has no reason that we know.
_BY_JSONRPC_CODE = {
    kind.jsonrpc_code: kind
    for kind in reversed(errors.BY_REASON.values())
    if kind.jsonrpc_code != errors.SERVER_ERROR
}
_GENERAL: list[type[A2AError]] = [
    errors.InvalidParams,
    errors.InternalError,
    errors.MethodNotFound,
    errors.Unauthenticated,
    errors.PermissionDenied,
    errors.ResourceExhausted,
    errors.Unavailable,
]
_BY_GRPC_STATUS = {kind.grpc_status: kind for kind in _GENERAL} | {"NOT_FOUND": errors.TaskNotFound}
_BY_HTTP_STATUS = {kind.http_status: kind for kind in _GENERAL} | {
    413: errors.RequestTooLarge,
    502: errors.Unavailable,
    504: errors.Unavailable,
}


def error_to_jsonrpc(error: A2AError) -> dict[str, Any]:
    """The `error` member of a JSON-RPC response."""
    return {"code": error.jsonrpc_code, "message": error.message, "data": _write_details(error)}


def error_to_rest(error: A2AError) -> dict[str, Any]:
    """The whole body of an HTTP+JSON error."""
    status = {"code": error.http_status, "status": error.grpc_status, "message": error.message}
    return {"error": {**status, "details": _write_details(error)}}


def error_from_jsonrpc(member: Any, http_status: int = 200) -> A2AError:
    """Read the `error` member of a response, whatever its shape."""
    member = member if isinstance(member, dict) else {"message": member}
    code = member.get("code")
    kind = _BY_JSONRPC_CODE.get(code) if isinstance(code, int) else None
    text = member.get("message") or f"JSON-RPC error {code}"
    return _build(kind or _BY_HTTP_STATUS.get(http_status), text, _read_details(member.get("data")))


def error_from_rest(body: Any, http_status: int) -> A2AError:
    """Read an HTTP error. `body` is its JSON, or None if it had none, as from a proxy."""
    status = body.get("error", body) if isinstance(body, dict) else None
    status = status if isinstance(status, dict) else {"message": status}
    kind = _BY_GRPC_STATUS.get(str(status.get("status"))) or _BY_HTTP_STATUS.get(http_status)
    text = status.get("message") or status.get("detail") or f"HTTP status {http_status}"
    return _build(kind, text, _read_details(status.get("details")))


def error_from_status(status: status_pb2.Status) -> A2AError:
    """Read gRPC's rich status. Where none was sent, pass one made of the call's code and text."""
    details: list[Message] = []
    for packed in status.details:
        with contextlib.suppress(KeyError, DecodeError):
            details.append(_DETAILS[packed.type_url].FromString(packed.value))
    name = code_pb2.Code.Name(status.code) if status.code in code_pb2.Code.values() else "UNKNOWN"
    # gRPC refuses an oversize message itself, with the code that otherwise means "try again".
    if name == "RESOURCE_EXHAUSTED" and "message larger than max" in status.message:
        return errors.RequestTooLarge(status.message)
    return _build(_BY_GRPC_STATUS.get(name), status.message or name, details)


def _write_details(error: A2AError) -> list[dict[str, Any]]:
    return [{"@type": _TYPE_PREFIX + d.DESCRIPTOR.full_name, **to_json(d)} for d in error.details()]


def _read_details(source: Any) -> list[Message]:
    details: list[Message] = []
    for item in source if isinstance(source, list) else [source]:
        if isinstance(item, dict) and (detail := _DETAILS.get(str(item.get("@type")))):
            with contextlib.suppress(errors.InvalidParams):
                details.append(from_json(item, detail))
    return details


def _build(kind: type[A2AError] | None, text: object, details: list[Message]) -> A2AError:
    known: dict[str, Any] = {}
    for detail in details:
        if isinstance(detail, ErrorInfo):
            kind = errors.BY_REASON.get(detail.reason, kind)
            known["metadata"] = detail.metadata
        elif isinstance(detail, BadRequest) and detail.field_violations:
            known["field"] = detail.field_violations[0].field
        elif isinstance(detail, RetryInfo):
            known["retry_after"] = detail.retry_delay.ToMilliseconds() / 1000
    return (kind or A2AError)(str(text), **known)
