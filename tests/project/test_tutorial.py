"""The tutorial, followed to the letter in one shell, with a2ad installed from its wheel."""

import asyncio
import os
import re
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT

import pytest

from tests.project.installing import UV, run
from tests.support.processes import ROOT
from tests.support.waiting import eventually

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DONE = "the command is done"


@pytest.fixture
async def shell(wheel, tmp_path, closed_port):
    """`await shell(command)` returns what it prints. A server is waited for, as a reader would."""
    venv, folder, port = tmp_path / "venv", tmp_path / "reader", closed_port
    run(UV, "venv", "-q", "--python", sys.executable, venv)
    run(UV, "pip", "install", "-q", "--python", venv, wheel, "pytest")
    folder.mkdir()
    env = {"PATH": f"{venv}/bin:/usr/bin:/bin", "A2AD_PORT": str(port), "A2AD_GRPC_PORT": "0"}
    bash = await asyncio.create_subprocess_exec(
        "bash", stdin=PIPE, stdout=PIPE, stderr=STDOUT, cwd=folder, env=env, process_group=0
    )

    async def shell(command):
        is_server = command.endswith("&")
        ending = "" if is_server else f" < /dev/null; echo {DONE}"
        bash.stdin.write(f"{command.replace(':8000', f':{port}')}{ending}\n".encode())
        return (await bash.stdout.readuntil(b"Try: " if is_server else DONE.encode())).decode()

    shell.folder = folder
    yield shell
    os.killpg(bash.pid, signal.SIGKILL)
    await bash.wait()


@pytest.mark.interop
async def test_the_tutorial_works_as_written(shell):
    for language, block in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if language == "python":
            (shell.folder / block.split()[1]).write_text(block)
            continue
        for command, *shown in map(str.splitlines, block.removeprefix("$ ").split("\n$ ")):
            if command.startswith("cat "):
                # An undo runs just after the cancel's reply.
                file = shell.folder / command.split()[1]
                await eventually(lambda: file.read_text().splitlines() == shown, 10)  # noqa: B023
            printed = await shell(command)
            for line in shown:
                assert line in printed, command
