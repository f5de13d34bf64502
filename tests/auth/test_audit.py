import asyncio
import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from a2ad.core.errors import A2AError, SetupError, Unavailable
from a2ad.core.lifecycle import AUTH_REQUIRED
from a2ad.core.methods import JSONRPC, LEGACY_VERSION
from a2ad.service.auth import audit
from tests.support.identity import bearer
from tests.support.processes import ROOT
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from tests.support.wire import text_of

SECRET = "the secret of alice"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_changes_and_refusals_are_recorded_without_content(
    serve, dial, dialect, agent, key_file, tmp_path
):
    path = tmp_path / "audit.log"
    server = await serve(agent, api_keys=key_file(), audit_log=path)
    alice = await dial(server, dialect, headers=bearer(SECRET))
    task = await alice.send("private words", skill="ask")
    await alice.get(task)
    await alice.cancel(task)
    for headers, skill in [(bearer("private guess"), None), ({}, "private words")]:
        alice.headers |= {**bearer(SECRET), **headers}
        with pytest.raises(A2AError):
            await alice.send(skill=skill)
    await server.stop()

    written = lines(path)
    assert [(e["method"], e["outcome"], e["caller"], e["task_id"]) for e in written] == [
        ("SendMessage", "OK", "key:alice", task.id),
        ("CancelTask", "OK", "key:alice", task.id),
        ("", "UNAUTHENTICATED", None, ""),
        ("SendMessage", "INVALID_PARAMS", "key:alice", ""),
    ]
    assert {e["binding"] for e in written} == {JSONRPC if dialect == LEGACY_VERSION else dialect}
    assert (written[2]["address"], written[2]["cause"]) == ("127.0.0.1", "The API key is not valid")
    assert "private" not in path.read_text()
    assert SECRET not in path.read_text()


async def test_no_line_is_lost_in_a_burst_or_a_rotation(serve, dial, agent, tmp_path):
    path, rotated = tmp_path / "audit.log", tmp_path / "audit.log.1"
    server = await serve(agent, audit_log=path)
    wire = await dial(server)
    tasks = await asyncio.gather(*(wire.send() for _ in range(200)))
    path.rename(rotated)
    tasks += await asyncio.gather(*(wire.send() for _ in range(200)))
    await server.stop()
    recorded = [line["task_id"] for line in lines(rotated) + lines(path)]
    assert sorted(recorded) == sorted(task.id for task in tasks)


async def test_a_line_is_written_before_its_reply(serve, dial, binding, agent, tmp_path):
    wire = await dial(await serve(agent, audit_log=(path := tmp_path / "audit.log")), binding)
    for _ in range(5):
        task = await wire.send()
        assert lines(path)[-1]["task_id"] == task.id


async def test_a_slow_reader_holds_up_no_call_and_misses_no_line(serve, dial, agent, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        wire = await dial(await serve(agent, audit_log=path))
        tasks = await asyncio.gather(*(wire.send() for _ in range(50)))
        read = bytearray()
        await eventually(lambda: read.extend(pipe.read() or b"") or read.count(b"\n") == 50)
    assert {json.loads(line)["task_id"] for line in read.splitlines()} == {t.id for t in tasks}


async def test_it_takes_a_link_to_a_pipe_as_dev_stdout_is_in_a_container(serve, dial, agent):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe, os.fdopen(writing, "wb"):
        task = await (await dial(await serve(agent, audit_log=f"/dev/fd/{writing}"))).send()
        assert json.loads(pipe.readline())["task_id"] == task.id


async def test_work_stops_while_it_cannot_be_recorded(serve, dial, agent, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "_MOST_WAITING", 3)
    path = tmp_path / "logs" / "audit.log"
    with pytest.raises(SetupError, match="--audit-log"):
        await serve(agent, audit_log=path)
    path.parent.mkdir()
    server = await serve(agent, audit_log=path)
    wire, done = await dial(server), []
    path.parent.rename(tmp_path / "away")

    async def sends():
        with suppress(Unavailable):
            done.append((await wire.send()).id)
            return True

    while await sends():
        pass
    path.parent.mkdir()
    await eventually(sends)
    await server.stop()
    assert [line["task_id"] for line in lines(path) if line["outcome"] == "OK"] == done


def test_a_terminal_is_spared(tmp_path):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "a2ad", "serve", ROOT / "examples/shout.py"]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": terminal, "text": True}
    with subprocess.Popen([*command, "--port=0", "--grpc-port=0"], **options) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Try: ")).split()[3]
            subprocess.run([*command[:3], "send", url, "hi"], check=True, capture_output=True)
        finally:
            server.send_signal(signal.SIGTERM)
    shown = os.read(keyboard, 2**16).decode()
    os.close(keyboard)
    os.close(terminal)
    assert "a2ad-audit.log" in shown
    assert "outcome" not in shown
    assert [line["outcome"] for line in lines(tmp_path / "a2ad-audit.log")] == ["OK"]


async def test_an_answer_to_auth_required_reaches_only_the_skill(
    serve, dial, dialect, agent, tmp_path, caplog
):
    caplog.set_level("DEBUG", "a2ad")
    path = tmp_path / "audit.log"
    server = await serve(agent, audit_log=path, push_allow="127.0.0.1")
    wire = await dial(server, dialect)
    async with Receiver() as hook:
        webhook = {"task_push_notification_config": {"url": hook.url}}
        task = await wire.send(skill="unlock", configuration=webhook)
        assert task.status.state == AUTH_REQUIRED
        shown = [event async for event in wire.stream("hunter2", task=task)]
        pushed = await hook.until_state(task)
    shown += [await wire.get(task), [event async for event in wire.resume(task, 0)]]
    assert text_of(shown[-2]) == "7"
    shown += [await (await dial(server)).list(), [call.body for call in pushed]]
    await server.stop()
    assert "hunter2" not in str(shown) + path.read_text() + caplog.text
