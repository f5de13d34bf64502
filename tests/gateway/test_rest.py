import pytest
from yarl import URL

from a2ad import Agent, Extension, Run
from tests.gateway.documents import envelope, fetch, reason, rpc, send
from tests.support.http_wire import frames

A2A_JSON = "application/a2a+json"


async def new_task(http, base="", **options):
    return (await fetch(http, "POST", f"{base}/message:send", json=send(**options)))[1]["task"]


async def test_query_parameters_fill_the_request(start):
    http = await start()
    task = await new_task(http, contextId="a b/c")
    await new_task(http)
    for query in (
        "contextId=a+b%2Fc&includeArtifacts=true&historyLength=0&status=TASK_STATE_COMPLETED",
        "context_id=a%20b/c&include_artifacts=True&history_length=0&status=completed&pageSize=",
        "contextId=a+b/c&includeArtifacts=true&historyLength=0&unknown=1"
        "&statusTimestampAfter=2020-01-01T00:00:00+01:00",
    ):
        _, page = await fetch(http, "GET", URL(f"/tasks?{query}", encoded=True))
        assert page["tasks"] == [{key: task[key] for key in task if key != "history"}]


@pytest.mark.parametrize("query", ["pageSize=many", "includeArtifacts=1", "status=1&status=2"])
async def test_a_bad_query_parameter_is_named(start, query):
    response, body = await fetch(await start(), "GET", f"/tasks?{query}")
    assert (response.status, body["error"]["status"]) == (400, "INVALID_ARGUMENT")
    assert body["error"]["details"][1]["fieldViolations"][0]["field"] == query.partition("=")[0]


@pytest.mark.parametrize(("verb", "colon"), [("GET", ":"), ("POST", ":"), ("POST", "%3A")])
async def test_subscribe_and_cancel_need_no_body(start, verb, colon):
    http = await start()
    path = f"/tasks/{(await new_task(http, skill='ask'))['id']}{colon}"
    async with http.request(verb, URL(f"{path}subscribe", encoded=True)) as response:
        await fetch(http, "POST", URL(f"{path}cancel", encoded=True))
        first, last = [frame.data async for frame in frames(response)]
    assert first["task"]["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    assert last["statusUpdate"]["status"]["state"] == "TASK_STATE_CANCELED"


async def test_a_body_cannot_contradict_its_path(start):
    _, body = await fetch(await start(), "POST", "/tasks/one:cancel", json={"id": "another"})
    assert body["error"]["message"] == "id is 'another', but the URL's path says 'one'"


async def test_the_a2a_media_type_is_answered_in_kind(start):
    http = await start()
    for headers, media_type in [
        ({}, "application/json"),
        ({"Accept": A2A_JSON}, A2A_JSON),
        ({"Content-Type": f"{A2A_JSON}; charset=utf-8"}, A2A_JSON),
    ]:
        response, _ = await fetch(http, "POST", "/message:send", json=send(), headers=headers)
        assert (response.status, response.content_type) == (200, media_type)


async def test_a_wrong_path_or_verb_says_what_is_right(start):
    http = await start()
    for verb, path, status, allowed in [
        ("GET", "/nothing", 404, None),
        ("GET", "/message:send", 405, "POST"),
        ("GET", "/tasks/t:cancel", 405, "POST"),
        ("GET", "/", 405, "POST"),
        ("POST", "/healthz", 405, "GET, HEAD"),
    ]:
        response, body = await fetch(http, verb, path)
        assert (response.status, response.headers.get("Allow")) == (status, allowed)
        assert body["error"]["code"] == status


@pytest.mark.parametrize("prefix", ["a2a", "/a2a/"])
async def test_a_prefix_moves_both_bindings(start, prefix):
    http = await start(prefix=prefix)
    task = await new_task(http, "/a2a")
    for path in ("/a2a", "/a2a/"):
        assert (await rpc(http, "GetTask", {"id": task["id"]}, path))["result"] == task
    for path in ("/tasks", "/a2atasks"):
        assert (await fetch(http, "GET", path))[0].status == 404
    for path in ("/.well-known/agent-card.json", "/a2a/.well-known/agent-card.json"):
        _, card = await fetch(http, "GET", path)
        assert card["supportedInterfaces"][1]["url"] == f"{start.server.url}/a2a"


async def test_each_agent_lives_under_its_tenant(start, agent):
    other = Agent("V1", "Has a name that looks like a version.")

    @other.skill
    async def echo(run: Run):
        """Say who answers."""
        return "other"

    http = await start(agent, other, prefix="/a2a")
    task = await new_task(http, "/a2a/v1")
    assert task["artifacts"][0]["parts"][0]["text"] == "other"
    ids = {"id": task["id"]}
    assert (await rpc(http, "GetTask", ids, "/a2a/v1"))["result"] == task
    assert (await rpc(http, "GetTask", ids | {"tenant": "v1"}, "/a2a"))["result"] == task
    assert (await fetch(http, "GET", f"/a2a/tasks/{task['id']}?tenant=v1"))[1] == task
    old = await rpc(http, "tasks/get", ids, "/a2a/v1", headers={"A2A-Version": "0.3"})
    assert old["result"]["id"] == task["id"]

    assert reason(await rpc(http, "GetTask", ids, "/a2a/subject")) == "TASK_NOT_FOUND"
    conflict = await rpc(http, "GetTask", ids | {"tenant": "v1"}, "/a2a/subject")
    assert reason(conflict) == "INVALID_PARAMS"
    _, unknown = await fetch(http, "GET", "/a2a/nobody/tasks")
    assert "subject, v1" in unknown["error"]["message"]

    _, card = await fetch(http, "GET", "/a2a/v1/.well-known/agent-card.json")
    assert card["name"] == "V1"
    response, body = await fetch(http, "GET", "/.well-known/agent-card.json")
    assert response.status == 404
    assert "/a2a/subject, /a2a/v1" in body["error"]["message"]


@pytest.mark.parametrize("header", ["A2A-Extensions", "X-A2A-Extensions"])
async def test_extensions_are_echoed_under_the_callers_header(start, agent, header):
    extended = Agent("Extended", "Has two.", extensions=[Extension("urn:a"), Extension("urn:b")])
    extended.add(agent.skills["echo"])
    http = await start(extended)
    asked = [(header, "urn:a, urn:unknown"), (header, "urn:b")]
    for path, body in [("/message:stream", send()), ("/", envelope("SendMessage", send()))]:
        async with http.post(path, json=body, headers=asked) as response:
            assert response.headers[header] == "urn:a,urn:b"


async def test_no_cache_may_keep_a_callers_reply(start):
    http = await start()
    _, reply = await fetch(http, "POST", "/message:send", json=send())
    for path in ("/tasks", f"/tasks/{reply['task']['id']}", "/tasks/none", "/extendedAgentCard"):
        assert (await fetch(http, "GET", path))[0].headers["Cache-Control"] == "no-store"
