"""0.3's method names, parameters and results. A server reads requests; a client writes them."""

from typing import Any

from google.protobuf.message import Message

from a2ad.generated import a2a_pb2 as pb

from .. import codec, methods
from ..errors import TaskNotFound, UnsupportedOperation, invalid
from ..methods import Method
from ..values import MAX_DEPTH
from . import content
from .card import card_from_json, card_to_json
from .shapes import Json, Reshape, camel_case, changed, each, on_objects, renamed

NAMES = {
    "SendMessage": "message/send",
    "SendStreamingMessage": "message/stream",
    "GetTask": "tasks/get",
    "CancelTask": "tasks/cancel",
    "SubscribeToTask": "tasks/resubscribe",
    "CreateTaskPushNotificationConfig": "tasks/pushNotificationConfig/set",
    "GetTaskPushNotificationConfig": "tasks/pushNotificationConfig/get",
    "ListTaskPushNotificationConfigs": "tasks/pushNotificationConfig/list",
    "DeleteTaskPushNotificationConfig": "tasks/pushNotificationConfig/delete",
    "GetExtendedAgentCard": "agent/getAuthenticatedExtendedCard",
}
_OLDER_NAMES = {
    "CreateTaskPushNotificationConfig": "tasks/pushNotification/set",
    "GetTaskPushNotificationConfig": "tasks/pushNotification/get",
    "GetExtendedAgentCard": "agent/authenticatedExtendedCard",
}
METHODS = {old: methods.METHODS[new] for new, old in (*NAMES.items(), *_OLDER_NAMES.items())}

_GET_WEBHOOK = methods.METHODS["GetTaskPushNotificationConfig"]
_LIST_WEBHOOKS = methods.METHODS["ListTaskPushNotificationConfigs"]


def read_request(name: str, params: Json, depth: int = MAX_DEPTH) -> tuple[Method, Message]:
    """The 1.0 call that serves a 0.3 one. `name` is a key of METHODS."""
    method = METHODS[name]
    params = _NEW_PARAMS.get(method.request, dict)(camel_case(params))
    if method is _GET_WEBHOOK and not params.get("id"):
        method = _LIST_WEBHOOKS  # Without an id, 0.3 means "the task's webhook".
    return method, codec.from_json(params, method.request, depth=depth)


def write_result(name: str, response: Message) -> Any:
    """The result of the call that `read_request` made of `name`; for events, `payload_to_json`."""
    if isinstance(response, pb.SendMessageResponse):
        return content.payload_to_json(response)
    if isinstance(response, pb.Task):
        return content.old_task(codec.to_json(response))
    if isinstance(response, pb.AgentCard):
        return card_to_json(response)
    if isinstance(response, pb.TaskPushNotificationConfig):
        return _old_task_webhook(codec.to_json(response))
    if not isinstance(response, pb.ListTaskPushNotificationConfigsResponse):
        return None
    webhooks = [write_result(name, config) for config in response.configs]
    if METHODS[name] is _LIST_WEBHOOKS:
        return webhooks
    if not webhooks:
        raise TaskNotFound("the task has no push notification config")
    return webhooks[0]


def write_request(method: Method, request: Message) -> tuple[str, Json]:
    """The 0.3 method name and parameters of a 1.0 call."""
    if method.name not in NAMES:
        raise UnsupportedOperation(f"the agent speaks A2A 0.3, which has no {method.name}")
    params = codec.to_json(request)
    params.pop("tenant", None)
    return NAMES[method.name], _OLD_PARAMS.get(method.request, dict)(params)


def read_result(method: Method, result: Any, depth: int = MAX_DEPTH) -> Message:
    """The 1.0 response, or stream event, that a 0.3 result stands for."""
    if method.response is pb.StreamResponse:
        return content.payload_from_json(result, pb.StreamResponse, depth)
    if method.response is pb.SendMessageResponse:
        return content.payload_from_json(result, pb.SendMessageResponse, depth)
    if method.response is pb.AgentCard:
        return card_from_json(result)
    reshape: Reshape = _NEW_RESULTS.get(method.response, lambda nothing: {})
    return codec.from_json(reshape(result), method.response, depth=depth)


def _old_webhook(config: Json) -> Json:
    def old_authentication(info: Json) -> Json:
        return renamed(changed(info, scheme=lambda scheme: [scheme]), scheme="schemes")

    config = {key: value for key, value in config.items() if key not in ("taskId", "tenant")}
    return changed(config, authentication=old_authentication)


@on_objects
def _new_webhook(config: Json) -> Json:
    def first(schemes: Any) -> Any:
        return next(iter(schemes), None) if isinstance(schemes, list) else schemes

    new = on_objects(lambda info: renamed(changed(info, schemes=first), schemes="scheme"))
    return changed(config, authentication=new)


def _old_task_webhook(config: Json) -> Json:
    return {"taskId": config.get("taskId", ""), "pushNotificationConfig": _old_webhook(config)}


@on_objects
def _new_task_webhook(source: Json) -> Json:
    task_id, config = source.get("taskId", source.get("id")), source.get("pushNotificationConfig")
    if not isinstance(config, dict):
        raise invalid("pushNotificationConfig", "must be an object")
    # With the task's id as its default, setting a webhook again replaces it, as 0.3 expects.
    config = _new_webhook(config) | {"id": config.get("id") or task_id}
    return {**config, "taskId": task_id, "tenant": source.get("tenant")}


def _old_send(params: Json) -> Json:
    options = changed(params.get("configuration", {}), taskPushNotificationConfig=_old_webhook)
    options["blocking"] = not options.pop("returnImmediately", False)
    options = renamed(options, taskPushNotificationConfig="pushNotificationConfig")
    return changed(params, message=content.old_message) | {"configuration": options}


@on_objects
def _new_configuration(options: Json) -> Json:
    options = changed(camel_case(options), pushNotificationConfig=_new_webhook)
    if not isinstance(options.get("blocking"), bool | None):
        raise invalid("configuration.blocking", "must be true or false")
    options["returnImmediately"] = options.get("blocking") is False
    return renamed(options, pushNotificationConfig="taskPushNotificationConfig")


def _new_send(params: Json) -> Json:
    return changed(params, message=content.new_parts, configuration=_new_configuration)


def _old_webhook_ids(params: Json) -> Json:
    return renamed(params, taskId="id", id="pushNotificationConfigId")


def _new_webhook_ids(params: Json) -> Json:
    return renamed(params, id="taskId", pushNotificationConfigId="id")


_NAMING_WEBHOOKS = (
    pb.GetTaskPushNotificationConfigRequest,
    pb.ListTaskPushNotificationConfigsRequest,
    pb.DeleteTaskPushNotificationConfigRequest,
)
_OLD_PARAMS: dict[type[Message], Reshape] = {
    pb.SendMessageRequest: _old_send,
    pb.TaskPushNotificationConfig: _old_task_webhook,
    **dict.fromkeys(_NAMING_WEBHOOKS, _old_webhook_ids),
}
_NEW_PARAMS: dict[type[Message], Reshape] = {
    pb.SendMessageRequest: _new_send,
    pb.TaskPushNotificationConfig: _new_task_webhook,
    **dict.fromkeys(_NAMING_WEBHOOKS, _new_webhook_ids),
}
_NEW_RESULTS: dict[type[Message], Reshape] = {
    pb.Task: content.new_task,
    pb.TaskPushNotificationConfig: _new_task_webhook,
    pb.ListTaskPushNotificationConfigsResponse: lambda r: {"configs": each(_new_task_webhook)(r)},
}
