"""From one URL, each official client finds the example agent, streams, answers and cancels."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import environments
from tests.support.processes import ROOT, run_command

pytestmark = pytest.mark.interop

SCRIPTS = Path(__file__).parent / "stock_clients"
TEXT = "Tides rise twice a day. Cats nap. The Moon drives the Tides \N{WATER WAVE}."
SUMMARY = "- Tides rise twice a day.\n- The Moon drives the Tides \N{WATER WAVE}.\n"
OLD_STATES = ["input-required", "completed", "canceled", "canceled"]
STATES = [f"TASK_STATE_{state.upper().replace('-', '_')}" for state in OLD_STATES]


@pytest.fixture(params=["alone", "as a tenant"])
async def url(request, spawn):
    writer = ROOT / "examples" / "writer.py"
    if request.param == "alone":
        return (await spawn(writer)).url
    server = await spawn(ROOT / "examples" / "shout.py", writer, "--prefix=/a2a")
    return f"{server.url.removesuffix('/a2a')}/a2a/writer/"


async def check(command, states, missing):
    code, out, err = await run_command(*command, TEXT)
    assert code == 0, err
    report = json.loads(out)
    assert report["question"].startswith("How long")
    assert report["streamed"] == report["stored"] == SUMMARY
    assert report["states"] == states
    assert missing in str(report["missing"])


async def test_python_1(url, binding):
    await check([sys.executable, SCRIPTS / "sdk_1.py", url, binding], STATES, "TaskNotFound")


async def test_python_0_3(url):
    python = environments.legacy_sdk_python()
    await check([python, SCRIPTS / "sdk_0_3.py", url], OLD_STATES, "-32001")


async def test_javascript_1(url, binding):
    node = environments.node_command(environments.js_sdk_folder(), SCRIPTS / "sdk_1.mjs")
    await check([*node, url, binding], STATES, "TaskNotFound")


async def test_javascript_0_3(url):
    folder = environments.node_environment("sdk-js-0.3", "@a2a-js/sdk@0.3")
    node = environments.node_command(folder, SCRIPTS / "sdk_0_3.mjs")
    await check([*node, url], OLD_STATES, "-32001")
