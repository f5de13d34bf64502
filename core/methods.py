"""The protocol's eleven methods, read once from the proto for every binding."""

from dataclasses import dataclass
from typing import Any

from google.api import annotations_pb2
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from a2ad.generated import a2a_pb2 as pb

SERVICE = "lf.a2a.v1.A2AService"
VERSION = "1.0"
LEGACY_VERSION = "0.3"

GRPC = "GRPC"
JSONRPC = "JSONRPC"
HTTP_JSON = "HTTP+JSON"


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    name: str
    request: type[Message]
    response: type[Message]
    streaming: bool
    http_verb: str
    http_path: str
    """Such as `/tasks/{id}:cancel`. With a tenant, `/{tenant}` goes before it."""
    changes_state: bool

    @property
    def grpc_path(self) -> str:
        return f"/{SERVICE}/{self.name}"


def _describe(method: MethodDescriptor) -> Method:
    options: Any = method.GetOptions()
    rule = options.Extensions[annotations_pb2.http]
    verb = rule.WhichOneof("pattern")
    return Method(
        name=method.name,
        request=GetMessageClass(method.input_type),
        response=GetMessageClass(method.output_type),
        streaming=method.output_type is pb.StreamResponse.DESCRIPTOR,
        http_verb=verb.upper(),
        http_path=getattr(rule, verb).replace("=*", ""),
        changes_state=verb != "get",
    )


METHODS = {m.name: _describe(m) for m in pb.DESCRIPTOR.services_by_name["A2AService"].methods}
