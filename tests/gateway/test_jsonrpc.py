import json

import pytest
from hypothesis import strategies as st

from a2ad.core import legacy
from a2ad.core.methods import METHODS
from tests.core.fuzzing import drawn
from tests.gateway.documents import envelope, fetch, legacy_send, reason, rpc, rpc_frames, send
from tests.support.json_strategies import damaged

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize("request_id", [0, "", None, 1.5, 2**70, "\ud800"], ids=ascii)
async def test_an_id_is_echoed_as_sent(start, request_id):
    http = await start()
    for method in ("SendMessage", "NoSuchMethod"):
        _, reply = await fetch(http, "POST", "/", json=envelope(method, send(), request_id))
        assert repr(reply["id"]) == repr(request_id)
        assert ("result" in reply) == (method == "SendMessage")


async def test_a_request_without_an_id_or_params_is_answered(start):
    _, reply = await fetch(
        await start(), "POST", "/", json={"jsonrpc": "2.0", "method": "ListTasks"}
    )
    assert (reply["id"], reply["result"]["tasks"]) == (None, [])


async def test_a_malformed_envelope_gets_its_code(start):
    http = await start()
    good = envelope("ListTasks", {})
    for body, code, request_id in [
        ("", -32700, None),
        ('{"jsonrpc": "2.0",', -32700, None),
        (json.dumps([good]), -32600, None),
        (json.dumps(good | {"id": True}), -32600, None),
        (json.dumps(good | {"id": {}}), -32600, None),
        (json.dumps(good | {"id": float("nan")}), -32600, None),
        (json.dumps(good | {"jsonrpc": "1.0"}), -32600, 1),
        (json.dumps(good | {"method": 3}), -32600, 1),
        (json.dumps(good | {"method": "tasks/nothing"}), -32601, 1),
        (json.dumps(good | {"params": [1]}), -32602, 1),
    ]:
        response, reply = await fetch(http, "POST", "/", data=body, headers=JSON)
        assert (response.status, reply["error"]["code"], reply["id"]) == (200, code, request_id)


async def test_each_event_carries_the_request_id_and_its_own(start):
    frames = await rpc_frames(await start(), "SendStreamingMessage", send())
    assert {(frame.name, frame.data["id"]) for frame in frames} == {(None, 1)}
    assert [frame.id for frame in frames] == list(range(frames[0].id, frames[-1].id + 1))


async def test_an_error_before_the_first_event_is_plain_json(start):
    assert reason(await rpc(await start(), "SubscribeToTask", {"id": "none"})) == "TASK_NOT_FOUND"


async def test_a_1_0_call_must_name_its_version(start):
    http = await start(version=None)
    refused = await rpc(http, "ListTasks", {})
    assert refused["error"]["code"] == -32009
    assert "A2A-Version: 1.0" in refused["error"]["message"]
    assert "result" in await rpc(http, "ListTasks", {}, "/?A2A-Version=1.0")
    assert "result" in await rpc(http, "ListTasks", {}, headers={"A2A-Version": "1.0.1"})


def damaged_calls(count):
    webhook = {"url": "http://127.0.0.1:9/", "authentication": {"schemes": ["Bearer"]}}
    params = {"id": "t", "taskId": "t", "historyLength": 1, "pushNotificationConfig": webhook}
    old = legacy_send(parts=[{"kind": "file", "file": {"bytes": "AA=="}}, {"data": {"a": [1]}}])
    new = send(parts=[{"raw": "AA=="}, {"data": {"a": [1]}}], contextId="c", referenceTaskIds=["t"])
    calls = [envelope(name, params) for name in (*METHODS, *legacy.METHODS)]
    calls += [envelope("SendMessage", new | {"configuration": {"historyLength": 1}})] * 10
    calls += [envelope("message/send", old | {"configuration": {"blocking": True}})] * 10
    pairs = st.sampled_from(calls).flatmap(lambda call: st.tuples(st.just(call), damaged(call)))
    return drawn(pairs, count)


async def test_no_damage_to_a_call_causes_an_internal_error(start, caplog):
    http = await start()
    for whole, call in damaged_calls(600):
        version = {"A2A-Version": "1.0" if whole["method"] in METHODS else "0.3"}
        async with http.post("/", json=call, headers=version) as response:
            text = await response.text()
        assert response.status == 200 and '"jsonrpc":"2.0"' in text and "-32603" not in text, call
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
