"""Questions to the task's caller. They are put one at a time, and each gets its own answer."""

import base64
import logging
from collections.abc import Sequence
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from a2ad.core import questions, values
from a2ad.core.ids import new_id
from a2ad.core.lifecycle import AUTH_REQUIRED
from a2ad.core.parts import Content, to_parts
from a2ad.core.wire import digest_of
from a2ad.generated import a2a_pb2 as pb

from ..api import inputs
from ..runtime.durable import DurableExecution
from ..runtime.invocation import Invocation
from ..runtime.records import QUESTION
from ..store import payloads
from ..telemetry.secrets import redact, traceback_of

log = logging.getLogger("a2ad.questions")

_IN_A_STEP = (
    "run.ask cannot be used inside a step, whose effects would be repeated after the answer: "
    "ask before the step, or between two steps"
)
_LATE = "That answer was not used, as it may have been meant for an earlier question."
_NO_DATA = "That answer was not used: it needs one data part that fits the schema."
_MOST_ERRORS = 20
# An error may quote the answer, and must not take the task past its size limit by that.
_LONGEST_QUOTE = 300


class Question:
    """One call of `run.ask`, or one question of a child's, which is `relayed`.

    An answer that cannot be used is no outcome: the question is put again, in a new message.
    """

    def __init__(
        self,
        execution: DurableExecution,
        parts: Sequence[pb.Part],
        state: int,
        *,
        schema: type[BaseModel] | None = None,
        key: str | None = None,
        relayed: bool = False,
        extra: pb.TaskStatusUpdateEvent | None = None,
    ) -> None:
        """`extra` is merged into the event that puts it."""
        self._execution = execution
        self._parts = parts
        self._state = state
        self._schema = schema
        self._name = key or digest_of(pb.Message(parts=parts), state).hex()
        self._relayed = relayed
        self._extra = extra
        self._answer, self._answered_id = pb.Message(), ""

    def request(self) -> pb.SendMessageRequest:
        """A copy of the one that brought the answer, once `answer` has returned."""
        request = pb.SendMessageRequest(message=self._answer)
        record = self._execution.records.get(payloads.ANSWER + self._answered_id)
        if record and (metadata := payloads.Answer.load(record).metadata):
            request.metadata.MergeFromString(metadata)
        return request

    async def answer(self) -> Any:
        """A model if there is a schema, else Content."""
        execution, journal = self._execution, self._execution.journal
        question = await journal.open(QUESTION, self._name, "", self._work, (self._name, str))
        asked = question.operation.data.get("question", "")
        if answered := execution.records.get(payloads.ANSWER + asked):
            question.ready_at = payloads.Answer.load(answered).at
        data = (await journal.wait(question)).result()
        try:
            if (answer := execution.transcript.answer_to(data["question"])) is None:
                raise LookupError("the task's history lacks it")
            self._answer, self._answered_id = answer, data["question"]
            if self._schema is None:
                return Content(answer.parts)
            secret = execution.records.get(_secret_value_key(data["question"]))
            if record := secret or base64.b64decode(data.get("value", "")):
                return inputs.load(self._schema, record)
            return _validate(self._schema, answer)
        except Exception as error:
            if execution.records.get(payloads.ASKED_SECRET + data["question"]):
                execution.ask_secret_again(data["question"])
            execution.hold("input unreadable", "The answer to a question no longer fits", error)
        return await journal.stopped()

    async def _work(self, question: Invocation) -> None:
        execution, operation = self._execution, question.operation
        data = operation.data
        if "question" not in data:
            if question.step and not self._relayed:
                raise RuntimeError(_IN_A_STEP)
            data["question"] = new_id()
            operation.details["question"] = redact(Content(self._parts).text)[:_LONGEST_QUOTE]
            execution.save(operation)
        parts = list(self._parts)
        if self._schema:
            schema = self._schema.model_json_schema()
            parts.append(questions.schema_part(schema, operation.public_id))
        requests = questions.parts_of_type(parts, questions.SCHEMA)
        request_ids = [questions.tag_of(part).get("id") for part in requests]
        objection: list[pb.Part] = []
        while True:
            await self._put(question, [*parts, *objection])
            if not (objection := self._objection(data, request_ids)):
                return
            data.setdefault("earlier", []).append(data["question"])
            data["question"] = new_id()
            execution.save(operation)

    async def _put(self, question: Invocation, parts: list[pb.Part]) -> None:
        """Put it once no other question is open, and wait for its answer."""
        execution, message_id = self._execution, question.operation.data["question"]
        writer, transcript = execution.writer, execution.transcript
        try:
            while transcript.place_of_answer(message_id) is None:
                if not (writer.question_id or writer.closed):
                    execution.need_room(sum(part.ByteSize() for part in parts))
                if not (writer.question_id or writer.closed):
                    status = writer.set_status(self._state, parts, message_id, self._extra)
                    transcript.add(status.message)
                await execution.wait_for_news(question)
        finally:
            if writer.question_id == message_id and not writer.closed:
                writer.withdraw_question()
                execution.announce()

    def _objection(self, data: dict[str, Any], request_ids: list[Any]) -> list[pb.Part]:
        """Why the latest answer cannot be used. If it can, and has a model, that is recorded."""
        transcript, message_id = self._execution.transcript, data["question"]
        answer = transcript.answer_to(message_id) or pb.Message()
        own_ids = {message_id, *data.get("earlier", ()), *request_ids}
        if transcript.may_be_late(message_id) or questions.ids_named_by(answer) - own_ids:
            return to_parts(_LATE)
        if self._schema is None:
            return []
        if (given := questions.input_in(answer.parts)) is None:
            return to_parts(_NO_DATA)
        try:
            record = inputs.dump(_validate(self._schema, answer))
            if self._state == AUTH_REQUIRED:
                self._execution.record(_secret_value_key(message_id), record)
            else:
                data["value"] = base64.b64encode(record).decode()
            return []
        except ValidationError as error:
            sent, found = values.to_python(given.data), error.errors()[:_MOST_ERRORS]
            errors = [(_place_of(each, sent), self._text_of(each)) for each in found]
        except Exception as error:  # A validator's own fault, on data that it did not expect.
            task_id = self._execution.writer.row.id
            log.error("Task %s could not check an answer:\n%s", task_id, traceback_of(error))
            errors = [([], "It could not be checked")]
        said = "; ".join(f"{'.'.join(at) or 'data'}: {text}" for at, text in errors)
        return [*to_parts(f"That answer was not used. {said}"), questions.errors_part(errors)]

    def _text_of(self, error: ErrorDetails) -> str:
        # Only a text with `ctx` is filled in, and so can quote a secret into the history.
        if self._state == AUTH_REQUIRED and "ctx" in error:
            return f"It is not valid ({error['type']})"
        return error["msg"][:_LONGEST_QUOTE]


def _secret_value_key(question_id: str) -> str:
    return f"{payloads.SECRET}value of {question_id}"


def _place_of(error: ErrorDetails, data: Any) -> list[str]:
    """Its path in the data. Pydantic's also has the names of a union's members."""
    place = []
    for number, step in enumerate(error["loc"], 1):
        steps = range(len(data)) if isinstance(data, list) else data
        if isinstance(data, dict | list) and step in steps:
            data = data[step]  # type: ignore[index]
        elif not (error["type"] == "missing" and number == len(error["loc"])):
            continue
        place.append(str(step)[:_LONGEST_QUOTE])
    return place


def _validate(schema: type[BaseModel], answer: pb.Message) -> BaseModel:
    part = questions.input_in(answer.parts) or pb.Part()
    return schema.model_validate_json(orjson.dumps(values.to_python(part.data)))
