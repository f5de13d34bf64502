"""The commands that call an agent, run as real processes."""

import asyncio
import json
import os
import pty
import re
import shlex
import signal
import sys
from asyncio.subprocess import DEVNULL

import pytest
from aiohttp import web
from joserfc.jwk import ECKey

from tests.client import conftest as client_fixtures
from tests.client.sample_agent import agent as sample_agent
from tests.client.sample_servers import SAMPLE_AGENT
from tests.client.scripted import chunk, events, result, status, task
from tests.support import processes

url, scripted = client_fixtures.url, client_fixtures.scripted

ESCAPES = "\x1b]0;title\x07\x9b2J[/red]"


@pytest.fixture
def a2ad(tmp_path):
    def run(*arguments, **options):
        return processes.a2ad(*arguments, **{"cwd": tmp_path, "stdin": DEVNULL, **options})

    return run


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, *arguments, **options):
        self._arguments, self._options, self.screen = arguments, options, ""

    async def __aenter__(self):
        self._fd, inner = pty.openpty()
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "a2ad", *self._arguments),
            **{"stdin": inner, "stdout": inner, "stderr": inner, **self._options},
        )
        os.close(inner)
        return self

    async def __aexit__(self, *_):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()
        os.close(self._fd)

    async def shows(self, pattern):
        while not (found := re.search(pattern, self.screen)):
            self.screen += (await asyncio.to_thread(os.read, self._fd, 4096)).decode()
        return found

    def type(self, line):
        os.write(self._fd, f"{line}\n".encode())


async def test_text_data_and_files_are_sent_printed_and_saved(a2ad, url, tmp_path):
    (tmp_path / "in.png").write_bytes(b"\x89PNG")
    (tmp_path / "in.json").write_text('{"n": 3}', encoding="utf-16")
    (tmp_path / "text").write_bytes("\ufeffCafé\r\n".encode())
    with (tmp_path / "text").open() as stdin:
        flags = ("-s", "echo", "--file", "in.png", "--data", "@in.json")
        code, out, err = await a2ad("send", url, "-", *flags, stdin=stdin)
    assert (code, out) == (0, 'Café\n{\n  "n": 3\n}\n'), err
    assert (tmp_path / "a2ad-files" / "in.png").read_bytes() == b"\x89PNG"


async def test_a_script_is_told_how_to_answer(a2ad, url):
    code, out, err = await a2ad("send", url, "Hi", "--skill", "greet", "--binding", "rest")
    assert (code, out) == (4, "One moment\n")
    assert "Your name?" in err
    answer = shlex.split(re.search("To answer: a2ad (.*)", err)[1].replace("ANSWER", "Ada"))
    assert "rest" in answer
    code, out, _ = await a2ad(*answer, "--json")
    assert (code, json.loads(out)["artifacts"][1]["parts"][0]["text"]) == (0, "Hello, Ada")


async def test_a_person_is_asked_even_when_the_message_was_piped_in(url, tmp_path):
    (tmp_path / "text").write_text("Hi")
    with (tmp_path / "text").open() as stdin:
        async with Terminal("send", url, "-s", "greet", stdin=stdin) as terminal:
            await terminal.shows(r"(?s)One moment.*Your name\?.*> ")
            terminal.type("Ada")
            await terminal.shows("Hello, Ada")
            assert await terminal.process.wait() == 0
    assert terminal.screen.count("One moment") == 1


async def test_ctrl_c_says_how_to_rejoin_a_task_that_goes_on(a2ad, url):
    async with Terminal("send", url, "Hi", "-s", "hang", "-H", "X-Key: hush") as terminal:
        task_id = (await terminal.shows(r"task ([\w-]{36})"))[1]
        terminal.process.send_signal(signal.SIGINT)
        await terminal.shows(f"a2ad watch {url} {task_id}")
        assert await terminal.process.wait() == 130
    assert "hush" not in terminal.screen
    (code, _, err), (_, table, _) = await asyncio.gather(
        a2ad("get", url, task_id), a2ad("list", url, "--state", "Working")
    )
    assert (code, "working" in err) == (6, True)
    assert re.search(f"{task_id} +working", table)
    assert await a2ad("cancel", url, task_id) == (0, f"{task_id} canceled\n", "")
    assert (await a2ad("watch", url, task_id))[0] == 5


async def test_the_exit_code_tells_the_outcome(a2ad, url):
    failed, late, accepted = await asyncio.gather(
        a2ad("send", url, "no", "ink", "-s", "fail"),
        a2ad("send", url, "Hi", "-s", "hang", "--timeout", "0.1"),
        a2ad("send", url, "Hi", "-s", "hang", "--no-wait"),
    )
    assert (failed[0], late[0], accepted[0]) == (3, 6, 0)
    assert "failed: no ink" in failed[2]
    assert re.fullmatch(r"[\w-]{36}\n", accepted[1])


async def test_a_pipe_never_gets_output_that_was_started_over(a2ad, scripted):
    script = (chunk("draft"), chunk("fi", append=False), chunk("nal"), status("COMPLETED"))
    agent = await scripted(events(*script), events(*script))
    assert (await a2ad("send", agent.url, "Hi"))[:2] == (0, "final\n")
    async with Terminal("send", agent.url, "Hi") as terminal:
        await terminal.shows("(?s)draft.*starts its output over.*final")


async def test_an_agent_controls_neither_the_terminal_nor_the_disk(a2ad, scripted, tmp_path):
    note = {"state": "TASK_STATE_FAILED", "message": {"parts": [{"text": ESCAPES}]}}
    file = {"raw": "eA==", "filename": f"../../{ESCAPES}/../kept"}
    hostile = task("FAILED", {"text": ESCAPES}, {"data": ESCAPES}, file, id=ESCAPES, status=note)
    agent = await scripted(*map(result, ({"task": hostile}, hostile, {"tasks": [hostile]})))
    agent.card |= {"name": ESCAPES, "description": ESCAPES, "skills": [{"id": ESCAPES}]}
    (tmp_path / "kept").write_text("mine")
    for name, *rest in (("send", "Hi", "-o", "."), ("get", "t"), ("list",), ("card",)):
        _, out, err = await a2ad(name, agent.url, *rest)
        assert r"\x1b]0;title\x07\x9b2J[/red]" in out
        assert not set(out + err) & set("\x1b\x07\x9b")
    assert [(tmp_path / name).read_text() for name in ("kept", "kept-2")] == ["mine", "x"]


async def test_a_mistake_is_one_line(a2ad, url, closed_port):
    mistakes = {
        ("send", f"http://127.0.0.1:{closed_port}", "Hi"): "connection refused",
        ("card", f"{url}/nothing"): "found no Agent Card",
        ("send", url, "--data", "{n: 3}"): "is not JSON",
        ("send", url, "--file", "absent"): "cannot read 'absent'",
        ("get", url, "absent"): "task",
    }
    outcomes = await asyncio.gather(*(a2ad(*command) for command in mistakes))
    for (code, out, err), problem in zip(outcomes, mistakes.values(), strict=True):
        assert (code, out) == (1, "")
        assert re.fullmatch(f"(?i)a2ad: .*{problem}.*\n", err)


async def test_a_local_agents_card_is_shown_without_serving_it(a2ad, tmp_path):
    code, out, _ = await a2ad("card", SAMPLE_AGENT, "--json")
    assert (code, json.loads(out)["skills"][0]["id"]) == (0, "echo")
    assert list(tmp_path.iterdir()) == []


async def test_a_token_is_fetched_as_the_flags_say(a2ad, scripted, url):
    issuer = await scripted(web.json_response({"access_token": "token"}))
    grant = ["--token-url", issuer.url, "--client-id=app", "--client-secret=s"]
    more = ["--client-secret-post", "--token-field", "resource=a=b"]
    assert (await a2ad("list", url, *grant, *more))[0] == 0
    form = {"client_id": "app", "client_secret": "s", "resource": "a=b"}
    assert issuer.calls == [{"grant_type": "client_credentials", **form}]


async def test_a_signed_card_is_verified_and_credentials_are_sent(a2ad, serve, tmp_path):
    for name in ("own", "other"):
        (tmp_path / name).write_bytes(ECKey.generate_key("P-256").as_pem(private=True))
    (tmp_path / "keys").write_text('alice = "a-secret-of-some-length"')
    server = await serve(sample_agent, signing_keys=[tmp_path / "own"], api_keys=tmp_path / "keys")
    with_key = os.environ | {"A2AD_CLIENT_API_KEY": "a-secret-of-some-length"}
    good, bad, sent = await asyncio.gather(
        a2ad("card", server.url, "--trust", "own"),
        a2ad("card", server.url, "--trust", "other"),
        a2ad("send", server.url, "Hi", "--trust", "own", env=with_key),
    )
    assert re.search("Signature +verified", good[1])
    assert (bad[:2], sent[:2]) == ((1, ""), (0, "Hi\n"))


@pytest.mark.parametrize("arguments", [["--help"], ["send", "--help"]])
async def test_help_does_not_load_the_server(a2ad, arguments):
    code, _, imports = await a2ad(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert (code, "typer" in imports) == (0, True)
    assert not re.search(r"a2ad\.service|\bgrpc\b|cryptography", imports)
