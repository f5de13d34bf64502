"""/openapi.json is valid, and is enough to make every call and to read every reply."""

import json

import jsonschema
import pytest

from a2ad import Agent
from tests.gateway.documents import fetch, send
from tests.support.environments import python_environment
from tests.support.http_wire import frames
from tests.support.identity import IdentityProvider
from tests.support.processes import run_command
from tests.support.receiver import Receiver

PARTS = [
    {"text": "", "mediaType": "text/plain", "metadata": {"a": 1}},
    {"raw": "/+8=", "filename": "a.bin"},
    {"url": "https://files.test/a"},
    {"data": None},
    {"data": [1, {"a": 0.5}]},
]
HOOKS = "/tasks/{task_id}/pushNotificationConfigs"


def closed(schema):
    """So that a field which the document lacks is an error too."""
    if not isinstance(schema, dict):
        return schema
    inner = {name: closed(each) for name, each in schema.items()}
    return inner | {"additionalProperties": False} if "properties" in schema else inner


async def test_every_route_replies_as_described(start, agent, stack):
    agent.skill(lambda run: "", id="hidden", extended=True)
    http = await start(prefix="/a2a", push_allow="127.0.0.1", authenticator=lambda call: "alice")
    http.headers["Authorization"] = "Bearer alice"
    _, document = await fetch(http, "GET", "/openapi.json")
    uncalled = {(verb, path) for path, verbs in document["paths"].items() for verb in verbs}

    def check(instance, holder, media_type="application/json"):
        schema = holder["content"][media_type]["schema"] | {"components": document["components"]}
        jsonschema.Draft202012Validator(closed(schema)).validate(instance)
        return instance

    async def call(verb, path, body=None, *, outcome="200", query=None, **in_path):
        uncalled.discard((verb, path))
        operation, url = document["paths"][path][verb], document["servers"][0]["url"]
        assert {*(query or ()), *in_path} <= {each["name"] for each in operation["parameters"]}
        if body:
            check(body, operation["requestBody"])
        url += path.format(**in_path)
        headers = {"Last-Event-ID": "1"} if path.endswith(":subscribe") else {}
        async with http.request(verb, url, json=body, params=query, headers=headers) as reply:
            assert (reply.status == 200) == (outcome == "200")
            described = operation["responses"][outcome], reply.content_type
            if reply.content_type == "application/json":
                return check(await reply.json(), *described)
            return [check(each.data, *described) async for each in frames(reply)][-1]

    await call("get", "/tasks")
    await call("get", "/extendedAgentCard")
    await call("post", "/message:send", send(skill="reply"))
    await call("post", "/message:stream", send(parts=PARTS))
    done = (await call("post", "/message:send", send(parts=PARTS)))["task"]["id"]
    asking = (await call("post", "/message:send", send(skill="ask")))["task"]["id"]
    await call("get", "/tasks", query={"includeArtifacts": "true", "pageSize": 2})
    await call("get", "/tasks/{id}", id=done, query={"historyLength": 0})
    await call("get", "/tasks/{id}", id="none", outcome="default")
    await call("post", "/message:send", outcome="default")
    await call("post", "/tasks/{id}:cancel", id=asking)
    for verb in ("get", "post"):
        await call(verb, "/tasks/{id}:subscribe", id=asking)
    hook = {"url": (await stack.enter_async_context(Receiver())).url, "id": "one"}
    await call("get", HOOKS, task_id=done)
    await call(
        "post",
        HOOKS,
        hook | {"authentication": {"scheme": "Bearer", "credentials": "x"}},
        task_id=done,
    )
    await call("get", HOOKS, task_id=done)
    for verb in ("get", "delete"):
        await call(verb, HOOKS + "/{id}", task_id=done, id="one")

    assert not uncalled
    body = document["paths"]["/message:send"]["post"]["requestBody"]
    assert body["required"]
    with pytest.raises(jsonschema.ValidationError):
        check(send(parts=[{}]), body)


@pytest.fixture
def start_several(start, agent, tmp_path):
    """Two agents, each with an access list, so that the document names neither."""
    other = Agent("Other", "Is the second.")
    other.skill(lambda run: "", id="work")
    config = tmp_path / "a2ad.toml"
    config.write_text('[agents.subject]\nallow = ["*"]\n[agents.other]\nallow = ["*"]')
    return lambda **settings: start(agent, other, config=config, **settings)


async def test_an_agent_that_it_does_not_name_can_be_called_too(start_several):
    http = await start_several(authenticator=lambda call: "alice")
    _, document = await fetch(http, "GET", "/openapi.json")
    url = document["servers"][0]["url"].format(tenant="other")
    reply, _ = await fetch(http, "GET", f"{url}/tasks", headers={"Authorization": "Bearer alice"})
    assert reply.status == 200


@pytest.mark.interop
async def test_it_is_valid_with_every_kind_of_security(start_several, stack, tmp_path):
    python = python_environment("openapi", "openapi-spec-validator")
    issuer = await stack.enter_async_context(IdentityProvider())
    (keys := tmp_path / "keys.toml").write_text('alice = "a-secret-for-the-tests"')
    keys.chmod(0o600)
    http = await start_several(
        **issuer.settings,
        api_keys=keys,
        trusted_proxies="127.0.0.1",
        authenticator=lambda call: None,
        allow_anonymous=True,
    )
    _, document = await fetch(http, "GET", "/openapi.json")
    kinds = {each["type"] for each in document["components"]["securitySchemes"].values()}
    assert kinds == {"apiKey", "http", "mutualTLS", "openIdConnect"}
    (path := tmp_path / "openapi.json").write_text(json.dumps(document))
    code, out, err = await run_command(python, "-m", "openapi_spec_validator", path)
    assert code == 0, out + err
