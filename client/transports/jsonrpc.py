"""JSON-RPC, in 1.0's dialect and in 0.3's."""

from itertools import count
from typing import Any

from google.protobuf.empty_pb2 import Empty
from yarl import URL

from a2ad.core import codec, legacy
from a2ad.core.errors import A2AError, invalid
from a2ad.core.methods import Method

from .http import HttpTransport, read_message

_request_ids = count(1)


class JsonRpcTransport(HttpTransport):
    def _write(self, method: Method, request: Any) -> tuple[str, URL, bytes | None]:
        name, params = self._write_params(method, request)
        envelope = {"jsonrpc": "2.0", "id": next(_request_ids), "method": name, "params": params}
        return "POST", self.endpoint.url, codec.dumps(envelope)

    def _write_params(self, method: Method, request: Any) -> tuple[str, dict[str, Any]]:
        return method.name, codec.to_json(request)

    def _read(self, method: Method, document: Any) -> Any:
        if isinstance(document, dict):
            if method.response is Empty:
                return Empty()
            if "result" in document:
                return self._read_result(method, document["result"])
        raise invalid("result", "is missing")

    def _read_result(self, method: Method, result: Any) -> Any:
        return read_message(method, result)

    def _error(self, document: Any, status: int) -> A2AError:
        if isinstance(document, dict) and "error" in document:
            return codec.error_from_jsonrpc(document["error"], status)
        return codec.error_from_rest(document, status)


class LegacyTransport(JsonRpcTransport):
    def _write_params(self, method: Method, request: Any) -> tuple[str, dict[str, Any]]:
        return legacy.write_request(method, request)

    def _read_result(self, method: Method, result: Any) -> Any:
        return legacy.read_result(method, result)
