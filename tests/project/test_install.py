"""The package as a user gets it, outside the checkout."""

import re
import subprocess
import sys
import zipfile
from importlib.metadata import version

import aiohttp
import pytest

from tests.project.installing import UV, run
from tests.support.environments import RELEASED_BEFORE
from tests.support.processes import ROOT
from tests.support.wire import BINDINGS, text_of


@pytest.mark.interop
def test_the_wheel_holds_one_package_with_all_the_source(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"a2ad"}
    for folder in ("generated", "core", "service", "client", "cli"):
        for file in (ROOT / folder).rglob("*.*"):
            assert "__pycache__" in file.parts or f"a2ad/{file.relative_to(ROOT)}" in names


@pytest.mark.interop
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_an_installed_a2ad_serves_a_users_file(wheel, spawn, dial, tmp_path, source):
    venv = tmp_path / "venv"
    run(UV, "venv", "-q", "--python", sys.executable, venv)
    requirement = f"git+file://{ROOT}" if source == "git" else wheel
    run(UV, "pip", "install", "-q", "--python", venv, requirement)
    (tmp_path / "mine.py").write_text((ROOT / "examples/shout.py").read_text())

    server = await spawn("mine.py", command=[venv / "bin/a2ad"])

    for binding in BINDINGS:
        assert text_of(await (await dial(server, binding)).send("hi")) == "HI"
    said = subprocess.check_output([venv / "bin/a2ad", "send", server.url, "hi"], text=True)
    assert "HI" in said
    async with (
        aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session,
        session.get(re.search(r"Console: (\S+)", server.banner)[1]) as console,
    ):
        assert "Shouter" in await console.text()


@pytest.mark.interop
def test_the_oldest_dependencies_that_are_allowed_work(wheel, tmp_path):
    venv = tmp_path / "venv"
    run(UV, "venv", "-q", "--python", sys.executable, venv)
    install = [UV, "pip", "install", "-q", "--exclude-newer", RELEASED_BEFORE, "--python", venv]
    oldest = ["-r", ROOT / "pyproject.toml", "--extra=postgres", "--resolution=lowest-direct"]
    run(*install, wheel, *oldest)
    # Constrained, so that the tests' own needs cannot bring a newer version in.
    installed = tmp_path / "installed.txt"
    installed.write_bytes(subprocess.check_output([UV, "pip", "freeze", "--python", venv]))
    tools = ["a2a-sdk[signing]>=1", "hypothesis", "psutil", "pytest-asyncio", "pytest-timeout"]
    tools += ["pytest-grpc", "pytest-xdist", "starlette", "trustme", "uvicorn"]
    run(*install, "-c", installed, *tools)
    run(UV, "pip", "install", "-q", "--python", venv, f"pyjwt=={version('pyjwt')}")

    # Between them these reach the bindings, the client, schemas, TLS, JWTs, signing and webhooks.
    files = [
        "scenarios/test_sending.py",
        "client/test_discovery.py",
        "core/test_signing.py",
        "auth/test_certificates.py",
        "auth/test_tokens.py",
        "push/test_secrets.py",
        "cli/test_calling.py",
    ]
    # Old libraries use what their newer dependencies have deprecated.
    run(venv / "bin/pytest", "-q", "-Wdefault", *(ROOT / "tests" / file for file in files))
