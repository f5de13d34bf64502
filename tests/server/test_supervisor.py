"""`--reload` and `--workers`."""

import os
import signal
import socket
from contextlib import suppress

import pytest

from a2ad import Settings
from a2ad.cli.supervisor import Supervisor
from a2ad.core import errors
from tests.support.waiting import eventually
from tests.support.wire import open_wire, text_of

SOURCE = """
import os
from a2ad import Agent
agent = Agent("Changing", "Says what it was written to say.")
agent.skill(lambda run: {}, id="say")
"""


def refuses_connections(server):
    host, _, port = server.grpc_address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) != 0


async def test_reload_serves_each_saved_version_and_outlives_a_broken_one(spawn, dial, tmp_path):
    file = tmp_path / "changing.py"
    file.write_text(SOURCE.format("'first'"))
    server = await spawn(file, "--reload")
    task = await (await dial(server)).send()

    file.write_text(SOURCE.format("'broken"))
    await eventually(lambda: "SyntaxError" in server.log and "Waiting for a change" in server.log)
    file.write_text(SOURCE.format("'the second'"))
    await server.read_banner()

    wire = await dial(server)
    assert (text_of(await wire.send()), text_of(await wire.get(task))) == ("the second", "first")
    assert await server.kill(signal.SIGINT) == 0


@pytest.mark.parametrize("binding", ["GRPC", "JSONRPC"])
async def test_workers_share_the_ports_and_are_replaced(spawn, tmp_path, postgres_url, binding):
    file = tmp_path / "changing.py"
    file.write_text(SOURCE.format("os._exit(3) if run.text == 'exit' else str(os.getpid())"))
    any_ports = ["--port=0", "--grpc-port=0"]
    server = await spawn(file, "--workers=2", store=postgres_url, ports=any_ports)
    pids = set()

    async def answered_by(count):
        with suppress(errors.Unavailable, OSError):
            async with open_wire(server, binding) as wire:
                pids.add(int(text_of(await wire.send())))
        return len(pids) == count

    await eventually(lambda: answered_by(2))
    if binding == "GRPC":
        os.kill(min(pids), signal.SIGKILL)
    else:
        with suppress(errors.Unavailable, OSError):
            async with open_wire(server, binding) as wire:
                await wire.send("exit")
    await eventually(lambda: answered_by(3))

    await server.kill()
    await eventually(lambda: refuses_connections(server))


@pytest.mark.parametrize(("code", "expected"), [(4, 4), (0, 1)])
async def test_a_worker_that_exits_before_it_ever_serves_ends_the_command(code, expected):
    supervisor = Supervisor(Settings.load(port=0, grpc_port=0))
    supervisor._workers[0]._command = ["sh", "-c", f"exit {code}"]
    await supervisor.run()
    assert supervisor.exit_code == expected
