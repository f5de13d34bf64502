"""The official SDK's 0.3 models are the oracle for what is written."""

import pytest
from a2a.compat.v0_3 import types as sdk
from hypothesis import given
from hypothesis import strategies as st

from a2ad.core import codec, errors, legacy
from a2ad.core.methods import METHODS
from a2ad.generated import a2a_pb2 as pb
from tests.support.json_strategies import damaged, messages, quick

PARTS = [
    {"text": "hi", "metadata": {"a": 1}},
    {"raw": "AAE=", "filename": "a.bin", "mediaType": "application/octet-stream"},
    {"url": "https://files.test/a"},
    {"data": {"value": 3}},
    {"data": [1], "metadata": {"a": 1}},
    {"data": None},
]
MESSAGE = {"messageId": "m", "role": "ROLE_USER", "parts": PARTS}
STATUS = {"state": "TASK_STATE_INPUT_REQUIRED", "message": MESSAGE}
ARTIFACT = {"artifactId": "a", "parts": PARTS}
IDS = {"taskId": "t", "contextId": "c"}
TASK = {
    "id": "t",
    "contextId": "c",
    "status": STATUS,
    "artifacts": [ARTIFACT],
    "history": [MESSAGE],
}
WEBHOOK = {"id": "w", "url": "u", "authentication": {"scheme": "Bearer", "credentials": "c"}}
STORED = {"taskId": "t", **WEBHOOK}
SECURITY = [{"schemes": {"oauth": {"list": ["read"]}, "key": {}}}]
CARD = {
    "name": "Writer",
    "supportedInterfaces": [{"url": "u", "protocolBinding": "JSONRPC", "protocolVersion": "0.3"}],
    "capabilities": {"extendedAgentCard": True},
    "skills": [{"id": "s", "securityRequirements": SECURITY}],
    "securityRequirements": SECURITY,
    "securitySchemes": {
        "key": {"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}},
        "jwt": {"httpAuthSecurityScheme": {"scheme": "Bearer"}},
        "oidc": {"openIdConnectSecurityScheme": {"openIdConnectUrl": "u"}},
        "mtls": {"mtlsSecurityScheme": {}},
        "oauth": {"oauth2SecurityScheme": {"flows": {"clientCredentials": {"tokenUrl": "u"}}}},
    },
}
SEND = {
    "message": MESSAGE,
    "configuration": {"returnImmediately": True, "taskPushNotificationConfig": WEBHOOK},
}
CALLS = [
    ("SendMessage", SEND, {"task": TASK}),
    ("SendMessage", SEND, {"message": MESSAGE}),
    ("GetTask", {"id": "t", "historyLength": 0}, TASK),
    ("CancelTask", {"id": "t"}, TASK),
    ("CreateTaskPushNotificationConfig", STORED, STORED),
    ("GetTaskPushNotificationConfig", {"taskId": "t", "id": "w"}, STORED),
    ("ListTaskPushNotificationConfigs", {"taskId": "t"}, {"configs": [STORED]}),
    ("DeleteTaskPushNotificationConfig", {"taskId": "t", "id": "w"}, {}),
    ("GetExtendedAgentCard", {}, CARD),
]
EVENTS = [
    {"task": TASK},
    {"message": MESSAGE},
    {"statusUpdate": {**IDS, "status": STATUS}},
    {"artifactUpdate": {**IDS, "artifact": ARTIFACT, "append": True, "lastChunk": True}},
]
STREAM = METHODS["SubscribeToTask"]


def in_0_3(method_name, params, result):
    method = METHODS[method_name]
    name, params = legacy.write_request(method, codec.from_json(params, method.request))
    return method, name, params, legacy.write_result(name, codec.from_json(result, method.response))


@pytest.mark.parametrize(("method_name", "params", "result"), CALLS)
def test_calls_fit_the_0_3_schema_and_come_back_unchanged(method_name, params, result):
    method, name, old_params, old_result = in_0_3(method_name, params, result)
    sdk.A2ARequest.model_validate({"id": 1, "method": name, "params": old_params})
    response_name = {"Create": "Set"}.get(method_name[:6], method_name[:6]) + method_name[6:]
    response_name = response_name.removesuffix("s").replace(
        "ExtendedAgent", "AuthenticatedExtended"
    )
    getattr(sdk, f"{response_name}SuccessResponse").model_validate({"result": old_result})

    assert legacy.read_request(name, old_params) == (
        method,
        codec.from_json(params, method.request),
    )
    assert legacy.read_result(method, old_result) == codec.from_json(result, method.response)


@pytest.mark.parametrize("source", EVENTS)
def test_events_fit_the_0_3_schema_and_come_back_unchanged(source):
    event = codec.from_json(source, pb.StreamResponse)
    old = legacy.payload_to_json(event)
    sdk.SendStreamingMessageSuccessResponse.model_validate({"result": old})
    assert legacy.read_result(STREAM, old) == event
    del old["kind"]
    assert legacy.read_result(STREAM, old) == event


@pytest.mark.parametrize("state", pb.TaskState.values())
def test_every_state_has_its_0_3_name(state):
    event = pb.StreamResponse(status_update={"status": {"state": state}})
    old = legacy.payload_to_json(event, final=True)
    assert sdk.TaskStatusUpdateEvent.model_validate(old).final
    assert legacy.read_result(STREAM, old) == event


@pytest.mark.parametrize(
    ("configuration", "at_once"),
    [
        ({}, False),
        ({"blocking": None}, False),
        ({"blocking": True}, False),
        ({"blocking": False}, True),
    ],
)
def test_a_send_blocks_unless_told_not_to(configuration, at_once):
    _, request = legacy.read_request("message/send", {"configuration": configuration})
    assert request.configuration.return_immediately is at_once


def test_a_webhook_needs_no_id():
    params = {"taskId": "t", "pushNotificationConfig": {"url": "u"}}
    _, stored = legacy.read_request("tasks/pushNotificationConfig/set", params)
    assert stored.id == "t"

    name = "tasks/pushNotificationConfig/get"
    method, request = legacy.read_request(name, {"id": "t"})
    assert (method.name, request.task_id) == ("ListTaskPushNotificationConfigs", "t")
    found = legacy.write_result(name, method.response(configs=[stored]))
    assert found == {"taskId": "t", "pushNotificationConfig": {"id": "t", "url": "u"}}
    with pytest.raises(errors.TaskNotFound):
        legacy.write_result(name, method.response())


def test_a_time_without_a_zone_is_utc():
    task = {"id": "t", "status": {"state": "working", "timestamp": "1970-01-01T00:00:07.25"}}
    assert legacy.read_result(METHODS["GetTask"], task).status.timestamp.ToMilliseconds() == 7250


def test_there_is_no_list_tasks():
    with pytest.raises(errors.UnsupportedOperation, match="ListTasks"):
        legacy.write_request(METHODS["ListTasks"], pb.ListTasksRequest())


def test_a_pure_0_3_card_is_read():
    card = codec.from_json(CARD, pb.AgentCard)
    model = sdk.AgentCard.model_validate(legacy.card_to_json(card))
    pure = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    assert "supportedInterfaces" not in pure
    assert legacy.card_from_json(pure) == card


@pytest.mark.parametrize(
    "security",
    [
        {"securityRequirements": [{"schemes": {"o": {"list": ["x"]}}}]},
        {"securityRequirements": [{"schemes": {"o": ["x"]}}]},
        {"security": [{"o": ["x"]}]},
    ],
)
def test_every_shape_of_security_is_read(security):
    assert legacy.card_from_json(security).security_requirements[0].schemes["o"].list == ["x"]


@quick(50)
@given(messages(pb.AgentCard))
def test_a_merged_card_holds_the_whole_1_0_card(card):
    card.supported_interfaces.add(url="u", protocol_binding="JSONRPC", protocol_version="0.3")
    merged = legacy.card_to_json(card)
    assert codec.from_json(merged, pb.AgentCard) == legacy.card_from_json(merged) == card


@quick(500)
@given(st.data())
def test_damaged_input_is_read_or_refused_as_invalid(data):
    method, name, params, result = in_0_3(*data.draw(st.sampled_from(CALLS)))
    event = codec.from_json(data.draw(st.sampled_from(EVENTS)), pb.StreamResponse)
    readings = [
        (lambda source: legacy.read_request(name, source)[1], {"unknown": 1, **params}),
        (lambda source: legacy.read_result(method, source.get("result")), {"result": result}),
        (lambda source: legacy.read_result(STREAM, source), legacy.payload_to_json(event)),
    ]
    for read, source in readings:
        try:
            message = read(data.draw(damaged(source)))
        except errors.InvalidParams as error:
            assert error.message
        else:
            assert codec.from_json(codec.to_json(message), type(message)) == message
