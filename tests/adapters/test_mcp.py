import asyncio
import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest
import pytest_asyncio

from a2ad import File, connect
from a2ad.client import TaskFailed
from a2ad.core import values
from a2ad.core.errors import InvalidParams, SetupError
from a2ad.core.extensions import SCHEMAS
from tests.support.environments import python_environment
from tests.support.processes import ServerProcess
from tests.support.servers import local_server
from tests.support.waiting import eventually

SAMPLE = Path(__file__).with_name("sample_mcp.py")
COMMAND = shlex.join([sys.executable, str(SAMPLE)])

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    (folder / "events.log").touch()
    flags, env = ["--mcp", COMMAND, "--mcp-env=PASSED"], {"PASSED": "yes", "WITHHELD": "yes"}
    async with ServerProcess(*flags, store="a2ad.db", folder=folder, env=env) as server:
        server.folder = folder
        yield server


@pytest_asyncio.fixture(loop_scope="module")
async def client(server):
    async with connect(server.url) as client:
        yield client


async def hanging(client, label):
    """The stream of a call that has reached the tool."""
    stream = client.stream(label, skill="hang")
    while (await anext(stream)).text != "Waiting (1 of 4)":
        pass
    return stream


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_each_tool_is_a_skill_with_its_schemas(client):
    card = client.card
    assert (card.name, card.description, card.version) == ("Sample tools", "For tests.", "3.1")
    assert card.skills[0].description == "Add two numbers."
    [published] = [each.params for each in card.capabilities.extensions if each.uri == SCHEMAS]
    schemas = values.struct_to_python(published)["skills"]["add"]
    assert (schemas["input"]["required"], schemas["output"]["required"]) == (["a", "b"], ["total"])
    assert (await client.send({"a": 2, "b": 3}, skill="add")).data == {"total": 5}


async def test_text_is_the_sole_argument_or_all_of_them_as_json(client):
    assert (await client.send('{"a": 2, "b": 3}', skill="add")).data == {"total": 5}
    assert (await client.send("PASSED", skill="variable")).text == "yes"
    assert (await client.send({"name": "WITHHELD"}, skill="variable")).text == "unset"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ({"a": 2, "b": "x"}, r"parts\[0\].data.b is not valid"),
        ({"a": 2}, '"b" is a required'),
        ([1, 2], "must be an object"),
        ("two and three", "needs a data part .* a, b"),
    ],
)
async def test_bad_arguments_are_refused_before_a_task_is_made(client, content, problem):
    with pytest.raises(InvalidParams, match=problem):
        await client.send(content, skill="add", context_id="refused")
    assert [task async for task in client.tasks(context_id="refused")] == []


async def test_content_maps_to_parts(client):
    task = await client.send({}, skill="everything")
    assert task.text == "# A"
    assert [(file.data, file.media_type) for file in task.files[:2]] == [
        (b"\x89PNG", "image/png"),
        (b"\0\1", "application/octet-stream"),
    ]
    assert task.files[2] == File(None, "c.pdf", "application/pdf", "https://example.com/c.pdf")


async def test_a_tools_error_fails_the_task_with_its_text(client):
    with pytest.raises(TaskFailed, match="No such city"):
        await client.send({}, skill="refuse")


async def test_progress_is_status_and_cancel_is_passed_on(server, client):
    async with await hanging(client, "first") as stream:
        await client.cancel(stream.task)
    await eventually(lambda: "stopped first" in (server.folder / "events.log").read_text())


async def test_a_cancel_amid_progress_leaves_other_calls_alone(client):
    async with await hanging(client, "bystander") as bystander:
        async with client.stream({}, skill="chatter") as stream:
            while not (await anext(stream)).text:
                pass
            await client.cancel(stream.task)
        assert (await client.send({"a": 1, "b": 1}, skill="add")).data == {"total": 2}
        assert (await client.get(bystander.task)).state == "WORKING"
        await client.cancel(bystander.task)


async def test_a_crash_fails_only_the_calls_in_flight(server, client):
    first = int((await client.send({}, skill="pid")).text)
    stream = await hanging(client, "doomed")
    os.kill(first, signal.SIGKILL)
    with pytest.raises(TaskFailed, match="stopped during the call"):
        await stream.result()
    second = int((await client.send({}, skill="pid")).text)
    os.kill(second, signal.SIGKILL)
    await eventually(lambda: server.log.count("Connecting to the MCP server again") == 2)
    assert int((await client.send({}, skill="pid")).text) not in (first, second)


async def test_an_allow_list_picks_the_tools_and_the_command_ends_with_the_server(store):
    async with (
        local_server(mcp=COMMAND, mcp_tools="pid, add", store=store) as server,
        connect(server.url) as client,
    ):
        assert [skill.id for skill in client.card.skills] == ["add", "pid"]
        with pytest.raises(InvalidParams, match="no skill 'variable'"):
            await client.send("HOME", metadata={"skillId": "variable"})
        pid = int((await client.send({}, skill="pid")).text)
    assert not is_alive(pid)


@pytest.mark.parametrize("version", ["2.x", pytest.param("1.x", marks=pytest.mark.interop)])
async def test_a_server_at_a_url_may_restart(store, tmp_path, closed_port, version):
    command = (sys.executable, SAMPLE)
    if version == "1.x":
        command = (python_environment("mcp-1", "mcp<2"), SAMPLE.with_name("sample_mcp_legacy.py"))
    port, processes = closed_port, []

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    async def start():
        processes.append(await asyncio.create_subprocess_exec(*command, str(port), cwd=tmp_path))
        await eventually(is_listening)

    try:
        await start()
        async with (
            local_server(mcp=f"http://127.0.0.1:{port}/mcp", mcp_token="t0", store=store) as server,
            connect(server.url) as client,
        ):
            assert (await client.send({}, skill="token")).text == "Bearer t0"
            stream = await hanging(client, "doomed")
            processes[0].kill()
            with pytest.raises(TaskFailed, match="stopped during the call"):
                await stream.result()
            await processes[0].wait()  # Or its port may still be open.
            await start()
            assert (await client.send({}, skill="pid")).text == str(processes[1].pid)
    finally:
        for process in processes:
            if process.returncode is None:
                process.kill()
            await process.wait()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"mcp": "no-such-command-here"}, "did not start.*no-such-command-here"),
        ({"mcp": f"{sys.executable} -c pass"}, "did not start"),
        ({"mcp": "'unclosed"}, "not a command"),
        ({"mcp": COMMAND, "mcp_tools": "ad"}, "no tool ad; there are add, "),
        ({"mcp": COMMAND, "mcp_env": "KEY=hunter2"}, "takes names, and KEY is not set$"),
        ({"mcp": COMMAND, "mcp_token": "t"}, "is for a URL"),
        ({"mcp_tools": "add"}, "--mcp-tools needs --mcp"),
    ],
)
async def test_mistakes_in_the_set_up(store, settings, problem):
    with pytest.raises(SetupError, match=problem):
        async with local_server(store=store, **settings):
            pass
