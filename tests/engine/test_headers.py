"""The caller's headers: which a skill gets, for how long, and where a credential must not show."""

import asyncio
import logging

import pytest
from a2a.helpers.proto_helpers import new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater

from a2ad import Agent, Caller, Failed, InputRequired, Run, step
from a2ad.core.errors import InternalError, SetupError
from a2ad.core.lifecycle import COMPLETED, FAILED
from a2ad.core.methods import JSONRPC
from a2ad.core.parts import Content
from a2ad.generated import a2a_pb2 as pb
from a2ad.service.api.headers import names_a_credential
from a2ad.service.telemetry.secrets import redact
from tests.support.legacy_wire import DIALECTS, open_dialect
from tests.support.waiting import eventually
from tests.support.wire import send_request, text_of

TOKEN = "hunter2-correct-horse"
WANTED = {"x-team": "blue", "authorization": f"Bearer {TOKEN}"}
SENT = WANTED | {"x-other": "not asked for"}


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "a2ad.db")


@pytest.fixture
def agent():
    return Agent("Subject", "Reads headers.", headers=["X-Team", "Authorization", "x-absent"])


def data_of(task):
    assert task.status.state == COMPLETED, task
    return Content(task.artifacts[-1].parts).data


async def send(wire, headers=SENT, **options):
    return (await wire.call("SendMessage", send_request(**options), headers)).task


async def stored(server, task):
    store = server.store
    return repr([await store.records(task.id), await store.operations(task.id)])


async def test_skills_and_routers_get_the_named_headers_on_every_binding(agent, serve):
    agent.router(lambda run: run.text if run.headers["X-TEAM"] == "blue" else "none")
    agent.skill(lambda run: dict(run.headers), id="plain")
    agent.skill(lambda run: dict(run.headers), id="direct", task=False)
    server = await serve(agent)
    for dialect in DIALECTS:
        async with open_dialect(server, dialect, headers=SENT) as wire:
            assert data_of(await wire.send("plain")) == WANTED
            assert Content((await wire.send("direct")).parts).data == WANTED


async def test_none_is_kept_by_default(serve, dial):
    agent = Agent("Subject", "Names no header.")

    @agent.skill
    async def ask(run):
        raise InputRequired(f"{len(run.headers)}")

    task = await send(await dial(server := await serve(agent)))
    assert text_of(task.status.message) == "0"
    assert await server.store.records(task.id) == {}


async def test_each_turn_of_a_plain_skill_has_its_own_messages(agent, boot):
    @agent.skill
    async def ask(run):
        raise InputRequired({"seen": dict(run.headers)})

    task = await send(await boot())
    wire = await boot()
    for headers in ({"authorization": "Bearer another"}, {}):
        task = await send(wire, headers, task=task)
        assert Content(task.status.message.parts).data == {"seen": headers}
        assert TOKEN not in await stored(wire.server, task)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_durable_skill_has_the_first_messages_through_a_crash_until_it_ends(
    agent, boot, store, kind, request
):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("use", lambda token: f"used {token}", run.headers["authorization"][7:])
        await run.ask("Go on?")
        return {"same": dict(run.headers) == WANTED}

    store = request.getfixturevalue("postgres_store") if kind == "postgres" else store
    task = await send(await boot(store=store))
    wire = await boot(store=store)
    assert TOKEN in await stored(wire.server, task)
    assert data_of(await send(wire, {"x-team": "red"}, task=task)) == {"same": True}
    assert await wire.server.store.records(task.id) == {}
    assert TOKEN not in await stored(wire.server, task)


async def test_a_queued_task_starts_with_them_after_a_restart(agent, boot):
    @agent.skill
    async def work(run):
        return await asyncio.Future() if run.text == "block" else dict(run.headers)

    wire = await boot(max_running=1)
    await wire.send("block", wait=False)
    task = await send(wire, wait=False)
    assert data_of(await (await boot()).at_rest(task)) == WANTED


async def test_repeated_and_undecodable_values(serve, dial):
    agent = Agent("Subject", "Reads headers.", headers=["x-team", "cookie"])
    agent.skill(lambda run: ascii(dict(run.headers)), id="show")
    server = await serve(agent)
    reader, writer = await asyncio.open_connection("127.0.0.1", server.addresses.port)
    body = b'{"message":{"messageId":"1","role":"ROLE_USER","parts":[{"text":"a"}]}}'
    writer.write(
        b"POST /message:send HTTP/1.0\r\nA2A-Version: 1.0\r\nContent-Type: application/json\r\n"
        b"X-Team: a\r\nx-team: \xff\r\nCookie: b=1\r\nCookie: c=2\r\n"
        b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    assert rb"{'x-team': 'a,\\udcff', 'cookie': 'b=1; c=2'}" in await reader.read()
    writer.close()


@pytest.mark.parametrize("options", [{}, {"durable": True}, {"task": False}], ids=str)
async def test_a_credential_reaches_no_log_or_dead_letter(agent, boot, command, caplog, options):
    @agent.skill(**options)
    async def work(run):
        if run.text == "reason":
            raise Failed(f"{run.headers['authorization'].split()[1]} is refused")
        raise ValueError(f"{run.headers['authorization'][:20]}... is refused")

    caplog.set_level(logging.DEBUG, "a2ad")
    wire = await boot()
    if options == {"task": False}:
        with pytest.raises(InternalError, match="reference"):
            await send(wire)
        with pytest.raises(InternalError, match=r"^\[secret\] is refused"):
            await send(wire, content="reason")
    else:
        for content in ("reason", "exception"):
            task = await send(wire, content=content)
            assert task.status.state == FAILED
            seen = [await command(name, task.id) for name in ("dead-letters", "inspect")]
            assert "hunter2" not in f"{task} {seen} {await stored(wire.server, task)}"
    assert "ValueError" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_failed_task_goes_on_with_its_headers_unless_one_was_a_credential(
    agent, boot, command
):
    is_mended = False

    @agent.skill(durable=True)
    async def work(run):
        await run.step("check", lambda: 1 / is_mended)
        return dict(run.headers)

    wire = await boot()
    plain, secret = await send(wire, {"x-team": "blue"}), await send(wire)
    for line in (["resume", secret.id], ["dead-letters", plain.id, secret.id, "--rerun"]):
        with pytest.raises(SetupError, match="header authorization, which was erased"):
            await command(*line)
    is_mended = True
    plain.id = (await command("resume", plain.id)).split()[-1]
    assert data_of(await wire.at_rest(plain)) == {"x-team": "blue"}


bookings = []


async def release(_): ...


@step(undo=release)
async def book(run: Run) -> None:
    bookings.append(dict(run.headers))
    if len(bookings) == 1:
        await asyncio.Future()


async def test_what_an_ended_task_owes_keeps_them_until_it_is_done(agent, boot):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("book", book, run)

    bookings.clear()
    wire = await boot()
    task = await send(wire, wait=False)
    await eventually(lambda: bookings)
    await wire.cancel(task)
    server = (await boot()).server

    async def is_erased():
        return not await server.store.records(task.id)

    await eventually(is_erased)
    assert bookings == [WANTED, WANTED]


async def log_it(used: str) -> None:
    bookings.append(redact(f"giving back {used}"))


@step(undo=log_it)
async def use(token: str) -> str:
    return token


async def test_a_credential_is_blanked_in_what_an_undo_logs(agent, boot):
    @agent.skill(durable=True)
    async def work(run):
        await run.step("use", use, run.headers["authorization"].split()[1])
        raise Failed

    bookings.clear()
    await send(await boot())
    assert await eventually(lambda: bookings) == ["giving back [secret]"]


async def test_a_hosted_executor_gets_them_in_its_context(serve, dial):
    class Executor(AgentExecutor):
        async def execute(self, context, event_queue):
            seen.append(context.call_context.state["headers"])
            await event_queue.enqueue_event(new_text_message("done"))

        async def cancel(self, context, event_queue): ...

    seen, card = [], {"name": "Hosted", "description": "Reads headers.", "url": "http://unused"}
    server = await serve(Agent.from_executor(Executor(), card, headers=list(WANTED)))
    await send(await dial(server, JSONRPC))
    assert seen == [WANTED]


@pytest.mark.parametrize("is_aborted", [False, True])
async def test_so_does_its_cancel_between_two_turns(serve, dial, store, command, is_aborted):
    class Executor(AgentExecutor):
        async def execute(self, context, event_queue):
            await TaskUpdater(event_queue, context.task_id, context.context_id).requires_input()

        async def cancel(self, context, event_queue):
            seen.append(context.call_context.state["headers"])

    seen, card = [], {"name": "Hosted", "description": "Reads headers."}
    server = await serve(Agent.from_executor(Executor(), card, headers=list(WANTED)), store=store)
    task = await send(wire := await dial(server))
    if is_aborted:
        await command("abort", task.id, "--store", store)
    else:
        await wire.call("CancelTask", pb.CancelTaskRequest(id=task.id))
    assert await eventually(lambda: seen) == [WANTED]

    async def is_erased():
        return TOKEN not in str(await server.store.records(task.id))

    await eventually(is_erased)


async def test_declared_secrets_and_the_authenticators_header_are_credentials(serve, dial):
    agent = Agent("Subject", "Reads headers.", headers=["x-a", "x-pass"], secret_headers=["X-B"])
    agent.skill(lambda run: f"{run.headers} {run.headers['x-b']}", id="show")
    server = await serve(
        agent, authenticator=lambda call: Caller("alice"), authenticator_header="X-Pass"
    )
    task = await send(await dial(server), {"x-a": "1", "x-b": "2", "x-pass": "3"})
    assert text_of(task) == "Headers({'x-a': '1', 'x-b': '[secret]', 'x-pass': '[secret]'}) 2"


def test_names_that_show_a_credential():
    secret = "authorization proxy-authorization cookie x-api-key apikey x-auth x-amz-security-token"
    plain = "x-tenant-id accept-language idempotency-key x-author x-keyboard x-request-id"
    assert list(filter(names_a_credential, f"{secret} {plain}".split())) == secret.split()


@pytest.mark.parametrize("names", ["authorization", ["x-*"], ["x team"], [""], [None]])
def test_what_is_not_a_list_of_names_is_refused(names):
    with pytest.raises((TypeError, ValueError), match="headers takes"):
        Agent("Subject", "Reads headers.", headers=names)
