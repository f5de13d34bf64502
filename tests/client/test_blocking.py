import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from a2ad import connect, connect_blocking, testing
from a2ad.client import BlockingClient, Client, State, TaskFailed
from tests.client.sample_agent import agent
from tests.client.test_calls import counted, shown
from tests.support.processes import run_command


def test_it_has_every_call_of_the_async_client():
    assert {name for name in vars(Client) if name[0] != "_"} <= set(vars(BlockingClient))


def test_a_script_sends_streams_and_lists(url):
    with connect_blocking(url) as client:
        asked = client.send("Hi", skill="greet")
        assert client.send("Ada", task=asked).text.endswith("Hello, Ada")
        with client.stream("5", skill="count", context_id=asked.context_id) as stream:
            assert shown(stream) == stream.result().text == counted(5)
        listed = client.tasks(context_id=asked.context_id)
        assert [task.id for task in listed] == [stream.task.id, asked.id]
        with pytest.raises(TaskFailed):
            client.send("no", skill="fail")
        with ThreadPoolExecutor(4) as threads:
            assert [task.text for task in threads.map(client.send, "abcd")] == list("abcd")
    with pytest.raises(RuntimeError, match="closed"):
        client.send("Hi")


async def test_it_works_inside_a_running_loop_as_in_a_notebook(url):
    with connect_blocking(url, binding="rest") as client:
        assert client.send("Hi").text == "Hi"


async def test_an_agent_is_served_for_a_test_in_one_line(monkeypatch):
    monkeypatch.setenv("A2AD_DEDUPE", "false")
    async with testing.serve(agent) as client:
        assert client.dedupes("echo")
        assert (await client.send("Hi")).text == "Hi"


def test_and_for_a_test_that_is_not_async():
    with testing.serve_blocking(agent, settings={"dedupe": False}, binding="jsonrpc") as client:
        assert not client.dedupes("echo")
        assert client.cancel(client.send("Hi", skill="hang", wait=False)).state is State.CANCELED


INTERRUPTED_SCRIPT = """
import os, signal, sys, threading
from a2ad import connect_blocking

client = connect_blocking(sys.argv[1], binding=sys.argv[2])
try:
    with client.stream("Hi", skill="hang") as stream:
        for event in stream:
            if event.state == "WORKING":
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
except KeyboardInterrupt:
    print(client.cancel(stream.task).state)
"""


@pytest.mark.parametrize("binding", ["grpc", "jsonrpc"])
async def test_a_script_survives_ctrl_c_and_need_not_close(url, binding):
    outcome = await run_command(sys.executable, "-c", INTERRUPTED_SCRIPT, url, binding)
    assert outcome == (0, "CANCELED\n", "")


def test_a_connection_used_without_being_opened_says_how_to_open_it():
    connection = connect("http://127.0.0.1:1")
    with pytest.raises(AttributeError, match="async with connect"):
        connection.send("Hi")
    with pytest.raises(TypeError, match="connect_blocking"), connection:
        pass
