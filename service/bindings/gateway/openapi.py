"""An OpenAPI 3.1 description of HTTP+JSON, derived from the descriptors."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from a2ad.core import legacy
from a2ad.core.codec.fields import is_repeated, is_required, map_value, type_name
from a2ad.core.extensions import LAST_EVENT_ID
from a2ad.core.methods import HTTP_JSON, VERSION, Method
from a2ad.generated import a2a_pb2 as pb

from . import sse
from .exchange import JSON
from .routes import ROUTES, VARIABLE

Json = dict[str, Any]

_STRING = {"type": "string"}
_PLAIN_TYPES: dict[int | str, Json] = {
    FieldDescriptor.TYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.TYPE_BYTES: _STRING | {"contentEncoding": "base64"},
    FieldDescriptor.TYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.TYPE_STRING: _STRING,
    "google.protobuf.Struct": {"type": "object"},
    "google.protobuf.Timestamp": _STRING | {"format": "date-time"},
    "google.protobuf.Value": {},
}
_STATUS = {
    "code": {"type": "integer"},
    "status": _STRING,
    "message": _STRING,
    "details": {"type": "array", "items": {"type": "object", "required": ["@type"]}},
}
_ERROR = {"type": "object", "properties": {"error": {"type": "object", "properties": _STATUS}}}
_TENANT = {"default": "agent", "description": "One of the agents that GET / lists for you."}
_VERSION_HEADER = {
    "name": "A2A-Version",
    "in": "header",
    "required": True,
    "schema": _STRING | {"enum": [VERSION], "default": VERSION},
}


def describe(card: pb.AgentCard, tenants: list[str]) -> Json:
    """`card` gives the address and the security, which all of a server's agents share.

    Of several agents, `tenants` are those that may be named.
    """
    interface = next(i for i in card.supported_interfaces if i.protocol_binding == HTTP_JSON)
    servers: list[Json] = [{"url": interface.url}]
    if interface.tenant:
        servers = [{"url": f"{interface.url}/{tenant}"} for tenant in tenants]
        servers.append({"url": interface.url + "/{tenant}", "variables": {"tenant": _TENANT}})
    schemes, security = legacy.security_to_json(card)
    schemas = {name: _message(each) for name, each in pb.DESCRIPTOR.message_types_by_name.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "A2A over HTTP+JSON", "version": VERSION},
        "servers": servers,
        "paths": {
            path: {verb.lower(): _operation(method, verb) for verb, method in verbs.items()}
            for path, verbs in ROUTES.items()
        },
        "security": security,
        "components": {
            "schemas": schemas | {"Empty": {"type": "object"}, "Error": _ERROR},
            "securitySchemes": schemes,
        },
    }


def _operation(method: Method, verb: str) -> Json:
    request = method.request.DESCRIPTOR
    in_path = VARIABLE.findall(method.http_path)
    parameters = [{"name": n, "in": "path", "required": True, "schema": _STRING} for n in in_path]
    parameters.append(_VERSION_HEADER)
    if method.name == "SubscribeToTask":
        parameters.append({"name": LAST_EVENT_ID, "in": "header", "schema": _STRING})
    others = [field for field in request.fields if field.name not in (*in_path, "tenant")]
    media_type = sse.MEDIA_TYPE if method.streaming else JSON
    operation = {
        "operationId": method.name + ("" if verb == method.http_verb else verb.capitalize()),
        "parameters": parameters,
        "responses": {
            "200": _response("Success", media_type, method.response.DESCRIPTOR.name),
            "default": _response("An error", JSON, "Error"),
        },
    }
    if verb != "POST":
        parameters += [{"name": f.json_name, "in": "query", "schema": _field(f)} for f in others]
    elif others:
        body = _object(others)
        content = {JSON: {"schema": body}}
        operation["requestBody"] = {"required": "required" in body, "content": content}
    return operation


def _response(description: str, media_type: str, schema: str) -> Json:
    return {"description": description, "content": {media_type: {"schema": _reference(schema)}}}


def _reference(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _message(descriptor: Any) -> Json:
    schema = _object(descriptor.fields)
    for oneof in descriptor.oneofs:
        # An `optional` field is a oneof of one.
        if len(oneof.fields) > 1:
            schema["oneOf"] = [{"required": [field.json_name]} for field in oneof.fields]
    return schema


def _object(fields: list[Any]) -> Json:
    schema: Json = {"type": "object", "properties": {f.json_name: _field(f) for f in fields}}
    if required := [field.json_name for field in fields if is_required(field)]:
        schema["required"] = required
    return schema


def _field(field: Any) -> Json:
    if value := map_value(field):
        return {"type": "object", "additionalProperties": _field(value)}
    if field.enum_type:
        item = _STRING | {"enum": [each.name for each in field.enum_type.values]}
    else:
        kind = type_name(field) or field.type
        item = _PLAIN_TYPES[kind] if kind in _PLAIN_TYPES else _reference(field.message_type.name)
    return {"type": "array", "items": item} if is_repeated(field) else item
