"""The sample agent in a process of its own, for many tests to share."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

SAMPLE_AGENT = Path(__file__).with_name("sample_agent.py")


def a2ad_command(agent=SAMPLE_AGENT):
    ports = ["--port=0", "--grpc-port=0"]
    return [sys.executable, "-m", "a2ad", "serve", agent, *ports, "--push-allow=127.0.0.1"]


@contextmanager
def running(command, folder):
    """Gives the URL on the first line that the server prints."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()
