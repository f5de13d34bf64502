"""Requests as JSON, the way a caller with no SDK writes them."""

import uuid

from tests.support.http_wire import frames


def send(text="hello", *, skill="echo", parts=None, **fields):
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "metadata": {"skillId": skill}}
    return {"message": message | {"parts": parts or [{"text": text}]} | fields}


def legacy_send(text="hello", *, parts=None, **options):
    parts = parts or [{"kind": "text", "text": text}]
    return send(parts=parts, kind="message", role="user", **options)


def envelope(method, params, request_id=1):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


async def fetch(http, verb, path, **options):
    """The response, and its JSON."""
    async with http.request(verb, path, **options) as response:
        return response, await response.json()


async def rpc(http, method, params, path="/", **options):
    return (await fetch(http, "POST", path, json=envelope(method, params), **options))[1]


async def rpc_frames(http, method, params, **options):
    async with http.post("/", json=envelope(method, params), **options) as response:
        return [frame async for frame in frames(response)]


def reason(document):
    error = document["error"]
    return (error.get("data") or error["details"])[0]["reason"]
