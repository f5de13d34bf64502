"""Real `a2ad serve` processes."""

import asyncio
import os
import re
import signal
import sys
import uuid
from asyncio.subprocess import PIPE
from contextlib import ExitStack
from pathlib import Path

from tests.support.forks import fork_python
from tests.support.ports import held_port

ROOT = Path(__file__).parents[2]
A2AD = (sys.executable, "-m", "a2ad")


async def _start(*command, env=None, **options):
    """`A2AD` is forked, unless it has an `env`, which imports may read. Others start afresh."""
    if env is None and command[: len(A2AD)] == A2AD:
        return await fork_python(*command[1:], **options)
    return await asyncio.create_subprocess_exec(*command, env=env, **options)


class ServerProcess:
    """Takes free ports on its first start, and the same ones again on later starts."""

    def __init__(self, *arguments, store, folder, env=None, command=A2AD, ports=None):
        self._command = [*command, "serve", "--store", store, *map(str, arguments)]
        self._held = ExitStack()
        self._ports = ports or [
            f"--{flag}={self._held.enter_context(held_port())}" for flag in ("port", "grpc-port")
        ]
        self._folder = folder
        self._env = None if env is None else {**os.environ, **env}
        self._log = Path(folder) / f"server-{uuid.uuid4().hex[:8]}.log"
        self.process = None

    @property
    def log(self):
        return self._log.read_text()

    async def start(self):
        with self._log.open("ab") as log:
            self.process = await _start(
                *self._command,
                *self._ports,
                stdout=PIPE,
                stderr=log,
                cwd=self._folder,
                env=self._env,
            )
        await self.read_banner()

    async def read_banner(self):
        self.banner = ""
        while "\nTry: " not in self.banner:
            line = await self.process.stdout.readline()
            assert line, f"the server did not start:\n{self.log}"
            self.banner += line.decode()
        self.url = re.search(r"HTTP +(\S+)", self.banner)[1]
        self.grpc_address = re.search(r"gRPC +(\S+)", self.banner)[1]
        self._ports = [
            f"--port={self.url.rpartition(':')[2]}",
            f"--grpc-port={self.grpc_address.rpartition(':')[2]}",
        ]

    async def kill(self, number=signal.SIGKILL):
        """Send the signal and wait for the exit, whose code is returned."""
        if self.process.returncode is None:
            self.process.send_signal(number)
        return await self.process.wait()

    async def restart(self, number=signal.SIGKILL):
        await self.kill(number)
        await self.start()

    async def __aenter__(self):
        try:
            await self.start()
        except BaseException:
            await self.kill()
            self._held.close()
            raise
        return self

    async def __aexit__(self, *_):
        await self.kill()
        self._held.close()
        self.process.stdout._transport.close()  # A child of the server may still have the pipe.


async def run_command(*command, **options):
    """Returns the exit code, stdout and stderr."""
    return await outcome_of(await _start(*map(str, command), stdout=PIPE, stderr=PIPE, **options))


async def outcome_of(process):
    try:
        out, err = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode, out.decode(), err.decode()


async def a2ad(*arguments, **options):
    return await run_command(*A2AD, *arguments, **options)
