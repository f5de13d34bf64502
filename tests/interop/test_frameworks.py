"""Real frameworks with scripted models, a published MCP server, and a client from the proto."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from a2ad import connect
from a2ad.core.lifecycle import COMPLETED
from tests.support.environments import ROOT, node_command, node_environment, python_environment
from tests.support.hosts import a2ad_beside
from tests.support.processes import run_command
from tests.support.wire import BINDINGS, folded, text_of

pytestmark = pytest.mark.interop

FRAMEWORKS = Path(__file__).with_name("frameworks")
OFFLINE = {"OTEL_SDK_DISABLED": "true", "LANGSMITH_TRACING": "false", "ADK_MODEL": "scripted"}


@pytest.fixture
def host(spawn):
    return lambda framework, file: spawn(file, command=a2ad_beside(framework), env=OFFLINE)


@pytest.mark.parametrize("framework", ["adk", "strands"])
async def test_an_agent_answers_over_all_three_bindings(host, dial, framework):
    server = await host(framework, FRAMEWORKS / f"{framework}_scripted.py")
    for binding in BINDINGS:
        wire = await dial(server, binding)
        first = await wire.send("Roll a die")
        assert (first.status.state, text_of(first)) == (COMPLETED, "Roll 1 is 1"), server.log
        second = folded([e async for e in wire.stream("Again", context_id=first.context_id)])
        assert (second.status.state, text_of(second)) == (COMPLETED, "Roll 2 is 1")
    async with connect(server.url) as client:
        assert client.card.name == "dice"
        assert "roll_die" in [skill.name for skill in client.card.skills]


async def test_a_microsoft_agent_framework_reply_is_kept(host, dial):
    server = await host("microsoft", FRAMEWORKS / "microsoft_scripted.py")
    task = await (await dial(server)).send("hello")
    assert (task.status.state, text_of(task)) == (COMPLETED, "HELLO"), server.log


async def test_a_strands_interrupt_is_a_question(host):
    server = await host("strands", FRAMEWORKS / "strands_scripted.py")
    async with connect(server.url) as client:
        task = await client.send("Refund")
        assert "Refund it?" in task.question
        [asked] = task.proto.status.message.parts[1].data.struct_value["interrupts"]
        answer = {"interruptResponse": {"interruptId": asked["interruptId"], "response": "fine"}}
        assert (await client.send(answer, task=task)).text == "Roll 1 is fine"


async def test_a_langgraph_interrupt_is_a_question_that_outlasts_a_kill(host):
    server = await host("langgraph", ROOT / "examples" / "langgraph_refunds.py")
    async with connect(server.url) as client:
        task = await client.send("Order 7")
        assert task.question == "Refund Order 7? Say yes or no."
        await server.restart()
        assert (await client.send("Yes", task=task)).text == "Order 7 is refunded."


async def test_a_published_mcp_server_is_called_through_grpcurl(spawn):
    assert shutil.which("grpcurl"), "grpcurl is missing: get it from Homebrew or conda-forge"
    python = python_environment("mcp-time", "mcp-server-time==2026.10.19")
    server = await spawn("--mcp", shlex.join([str(python), "-m", "mcp_server_time"]))
    arguments = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    message = {
        "messageId": "m1",
        "role": "ROLE_USER",
        "metadata": {"skillId": "convert_time"},
        "parts": [{"data": arguments}],
    }
    request = ("-d", json.dumps({"message": message}))
    method = "lf.a2a.v1.A2AService/SendMessage"
    code, out, err = await run_command(
        "grpcurl", "-plaintext", *request, server.grpc_address, method
    )
    assert code == 0, err
    task = json.loads(out)["task"]
    assert task["status"]["state"] == "TASK_STATE_COMPLETED"
    assert "T21:00:00+09:00" in task["artifacts"][0]["parts"][0]["text"]


async def test_a_node_client_made_from_the_proto_alone(spawn):
    packages = ("@grpc/grpc-js@1", "@grpc/proto-loader@0.8", "google-proto-files@4")
    command = node_command(
        node_environment("node-proto", *packages), ROOT / "examples" / "node_client.mjs"
    )
    server = await spawn(ROOT / "examples" / "writer.py")
    text = "Tides rise daily. Tides follow the Moon. Cats sleep."
    code, out, err = await run_command(
        *command, "proto/a2a.proto", server.grpc_address, text, "1", cwd=ROOT
    )
    assert (code, out) == (0, "- Tides rise daily.\n"), err
    assert "How long should the summary be?" in err
