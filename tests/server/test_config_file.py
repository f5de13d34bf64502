"""`a2ad.toml`: its settings, its agents and their limits, and what is refused."""

import asyncio
import json
import os
import pty
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2ad import Agent, Run, Server, Settings
from a2ad.cli.store_access import StoreOptions
from a2ad.core.errors import SetupError
from a2ad.core.lifecycle import COMPLETED, SUBMITTED
from a2ad.service.settings.config_file import AgentTable
from tests.support.json_strategies import made_of, quick
from tests.support.processes import ROOT, a2ad
from tests.support.sealing import new_key
from tests.support.waiting import eventually
from tests.support.wire import text_of

SHOUT = ROOT / "examples/shout.py"


@pytest.fixture
def config(tmp_path):
    """Writes the file, in a folder that is not the working directory and has `shout.py`."""
    (folder := tmp_path / "etc").mkdir()
    shutil.copy(SHOUT, folder)

    def write(text, encoding="utf-8"):
        (folder / "a2ad.toml").write_bytes(text.encode(encoding))
        return folder / "a2ad.toml"

    return write


def test_flags_beat_variables_and_those_beat_the_file(config, monkeypatch):
    path = config(
        'threads = 1\nmax_parts = 1\nmax_queued = 1\nretention = "2d"\ndedupe = false\n'
        'tls_key = "key.pem"\nallow = []\n'
    )
    for name, value in {"CONFIG": str(path), "THREADS": "2", "MAX_PARTS": "2"}.items():
        monkeypatch.setenv(f"A2AD_{name}", value)
    settings = Settings.load(threads=3, tls_cert="chain.pem")
    assert (settings.threads, settings.max_parts, settings.max_queued) == (3, 2, 1)
    assert (settings.retention, settings.dedupe, settings.allow) == (2 * 86400, False, [])
    assert (str(settings.tls_cert), settings.tls_key) == ("chain.pem", path.parent / "key.pem")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_are_relative_to_the_file_however_it_was_saved(config, encoding, monkeypatch):
    text = r"""
        store = 'data\tasks.db'  # café
        api_keys = "/run/keys.toml"
        signing_keys = ["a.jwk", "b.jwk,~/c.jwk"]
        authenticator = "desk.py:by_session"
        audit_log = "off"
        jwt_issuer = "https://login.test"
        jwt_audience = "a"
        jwt_keys = "jwks.json"
        allow = "cert:CN=a,O=b,key:c"
    """
    path = config(text.replace("\n", "\r\n"), encoding)
    monkeypatch.chdir(path.parents[1])
    monkeypatch.setenv("HOME", "/home/ada")
    settings, folder = Settings.load(config="etc/a2ad.toml"), path.parent
    assert settings.store == f"{folder}/data/tasks.db"
    assert list(map(str, settings.signing_keys)) == [
        f"{folder}/a.jwk",
        f"{folder}/b.jwk",
        "/home/ada/c.jwk",
    ]
    assert settings.authenticator == f"{folder}/desk.py:by_session"
    assert f"{folder}/jwks.json" in settings.jwt_keys
    assert (str(settings.api_keys), str(settings.audit_log)) == ("/run/keys.toml", "off")
    assert settings.allow == ["cert:CN=a,O=b", "key:c"]
    url = "postgresql://db.test/a2ad"
    assert Settings.load(config=config(f'store = "{url}"')).store == url


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        ("port = ", "is not TOML: .*line 1|is not TOML: .*end of document"),
        (r'store = "C:\data"', "forward slashes"),
        ("grpc_prot = 1", r"there is no key grpc_prot; did you mean grpc_port\?"),
        ("API-KEYS = 'k'", r"did you mean api_keys\?"),
        ("config = 'other.toml'", "there is no key config"),
        ("[agent.a]", r"there is no key agent; did you mean agents\?"),
        ("target = 'shout.py'", r"belongs under \[agents.NAME\]"),
        ("threads = 'many'", "threads: Input should be a valid integer"),
        ("port = true", "port: takes a value"),
        ("api_keys = 7", "api_keys: .*path"),
        ("prefix = ['a']", "prefix: .*string"),
        ("retention = 'soon'", "retention: "),
        ("allow = ['alice']", "allow: 'alice' names no caller"),
        ("allow = ['scope:*']", "must name one scope"),
        ("[[agents]]\ntarget = 'shout.py'", "agents: must be a table"),
        ("[agents]\na = 'shout.py'", "agents.a: must be a table"),
        ("[agents.a]\ntraget = 'shout.py'", r"no key agents.a.traget; did you mean target\?"),
        ("[agents.a]\nport = 1", "agents.a.port: is for the whole server"),
        ("[agents.a]\nmax_running = 0", "agents.a.max_running: .*greater than"),
        ("[agents.a]\nallow = ['keys:al']", r"agents.a.allow: .*did you mean key:al\?"),
        ("[agents.a]\nallow = 5", "agents.a.allow: .*list"),
        ("[agents.a]\ntarget = 'shout.py'\nmcp = 'x'", "agents.a: give only one of"),
        ("[agents.a]\nallow = []", "agents.a: give it one of target, "),
        ("[agents.a]\ntarget = 'shoot.py'", r"agents.a: .*shoot.py; did you mean shout.py\?"),
        (
            "[agents.a]\ntarget = 'shout.py:agnet'",
            "agents.a: .*agnet; it has agent",
        ),
        ("[agents.'a b']\ntarget = 'shout.py'", "agents.a b: tenant 'a b' must be"),
        ("[agents.a]\nupstream = 'grpc://127.0.0.1:1'", "agents.a: .*its HTTP address"),
        ("[scopes]\nolga = ['a']", "scopes: 'olga' names no caller"),
        ("[scopes]\nanonymous = ['a']", "can hold no scope"),
        ("[scopes]\n'key:olga' = 1", "scopes.key:olga: must be a list"),
    ],
)
async def test_a_mistake_stops_the_start_and_is_named(serve, config, text, problem):
    path = config(text)
    with pytest.raises(SetupError, match=problem) as caught:
        await serve(config=path)
    assert str(caught.value).startswith(str(path))


async def test_one_target_is_served_under_each_tables_name(serve, dial, config):
    server = await serve(
        config=config("[agents.a]\ntarget='shout.py'\n[agents.b]\ntarget='shout.py'")
    )
    a, b = [await dial(server, tenant=tenant) for tenant in "ab"]
    assert text_of(await a.send("hi")) == "HI"
    assert [len((await wire.list()).tasks) for wire in (a, b)] == [1, 0]


async def test_each_upstream_has_its_own_name_and_key(serve, dial, config, tmp_path):
    agent = Agent("Remote", "Names its caller.")
    agent.skill(lambda run: run.caller.id, id="whoami")
    (keys := tmp_path / "keys.toml").write_text('a = "the long secret a"\nb = "the long secret b"')
    remote = await serve(agent, api_keys=keys, store=tmp_path / "remote.db")
    table = '[agents.{0}]\nupstream = "{1}"\nupstream_api_key = "the long secret {0}"\n'
    server = await serve(config=config("".join(table.format(name, remote.url) for name in "ab")))
    for tenant in "ab":
        assert server.card(tenant).name == "Remote"
        assert text_of(await (await dial(server, tenant=tenant)).send()) == f"key:{tenant}"


@pytest.mark.interop
async def test_the_command_serves_the_files_agents(spawn, dial, config, tmp_path):
    mcp = shlex.join([sys.executable, "tools.py"])
    path = config(
        f"""
        api_keys = "keys.toml"
        [agents.loud]
        target = "shout.py"
        [agents.louder]
        target = "shout:agent"
        allow = ["key:bob"]
        [agents.tools]
        mcp = "{mcp}"
        """
    )
    shutil.copy(ROOT / "tests/adapters/sample_mcp.py", path.parent / "tools.py")
    (path.parent / "keys.toml").write_text('alice = "the secret of alice"')
    server = await spawn("--config", path, ROOT / "examples/writer.py")
    served = [line.rpartition("/")[2] for line in server.banner.splitlines() if "Serving" in line]
    assert served == ["writer", "loud", "louder", "tools"]
    wire = await dial(server, tenant="loud", headers={"x-api-key": "the secret of alice"})
    assert text_of(await wire.send("hi")) == "HI"

    code, _, error = await a2ad("serve", "--config", config("prot = 1"), cwd=tmp_path)
    assert (code != 0, "did you mean port?" in error, "Traceback" in error) == (True, True, False)


@pytest.mark.parametrize("kind", ["plain", "threaded", "durable"])
async def test_max_running_holds_back_its_own_agent_only(serve, dial, config, kind):
    running, most, gate = set(), [], asyncio.Event()
    loop = asyncio.get_running_loop()

    async def work(name):
        running.add(name)
        most.append(len(running))
        await gate.wait()
        running.remove(name)
        return "done"

    async def plain(run: Run) -> str:
        return await work(run.text)

    def threaded(run: Run) -> str:
        return asyncio.run_coroutine_threadsafe(work(run.text), loop).result()

    async def durable(run: Run) -> str:
        await run.step("before", work, run.text)
        await run.sleep(0.01)  # It gives its place up, and needs one again.
        return await run.step("after", work, run.text)

    limited, free = Agent("Limited", "Slow."), Agent("Free", "Quick.")
    skills = {"plain": plain, "threaded": threaded, "durable": durable}
    limited.skill(skills[kind], durable=kind == "durable")
    free.skill(lambda run: "at once", id="reply")
    server = await serve(limited, free, config=config("[agents.limited]\nmax_running = 2"))
    wire = await dial(server, tenant="limited")
    tasks = [await wire.send(str(n), wait=False) for n in range(6)]
    await eventually(lambda: len(running) == 2)
    assert text_of(await (await dial(server, tenant="free")).send()) == "at once"
    assert [(await wire.get(task)).status.state for task in tasks[2:]] == [SUBMITTED] * 4
    gate.set()
    assert [(await wire.at_rest(task)).status.state for task in tasks] == [COMPLETED] * 6
    assert max(most) == 2


@pytest.mark.interop
async def test_a_closed_terminal_still_stops_the_server(tmp_path):
    ours, theirs = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "a2ad", "serve", SHOUT, "--port=0", "--grpc-port=0"),
        stdout=asyncio.subprocess.PIPE,
        stderr=theirs,
        cwd=tmp_path,
    )
    try:
        await process.stdout.readuntil(b"Try: ")
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        assert await asyncio.wait_for(process.wait(), 60) == 0
    finally:
        os.close(theirs)
        if process.returncode is None:
            process.kill()


TEXTS = made_of(*"a1.,:=/~*[ \\\0\n", "key:", "http://", "::", "MiB", "9" * 5000).map(json.dumps)
SCALARS = TEXTS | st.sampled_from(["0", "-1", "1.5", "nan", "inf", "true", "00:00:00", "9" * 5000])
VALUES = SCALARS | st.sampled_from(["[{}]", "[[{}]]", "{{a = {}}}"]).flatmap(
    lambda form: SCALARS.map(form.format)
)
KEYS = (
    st.sampled_from([*Settings.model_fields, "agents", "scopes", "agents.a"])
    | st.sampled_from([f"agents.a.{name}" for name in AgentTable.model_fields])
    | TEXTS.map("scopes.{}".format)
)


@quick(40)
@given(KEYS, VALUES)
def test_any_line_is_read_or_refused_with_the_files_name(config, key, value):
    path = config(f"{key} = {value}")
    try:
        assert Settings.load(config=path).file.path == path
    except SetupError as error:
        assert str(path) in str(error) or "--" in str(error)


def test_operators_flags_and_variables_beat_the_file(config, monkeypatch):
    path = config('store = "x.db"\nencryption_keys = ["a.key"]\njwt_issuer = "needs-a-flag"')
    assert StoreOptions(None, None, path).locate() == (
        f"{path.parent}/x.db",
        [path.parent / "a.key"],
    )
    monkeypatch.setenv("A2AD_ENCRYPTION_KEYS", "new key,old key")
    assert StoreOptions("y.db", None, path).locate() == ("y.db", [Path("new key"), Path("old key")])
    assert StoreOptions(None, ["b.key"], None).locate() == ("a2ad.db", [Path("b.key")])
    with pytest.raises(SetupError, match=r"a2ad.toml: store"):
        StoreOptions(None, None, config("store = 5")).locate()


@pytest.mark.interop
async def test_operators_commands_find_the_store_in_the_file(config, dial):
    path = config('store = "tasks.db"\nencryption_keys = "store.key"\naudit_log = "off"')
    new_key(path.parent / "store.key")
    agent = Agent("Echo", "Repeats.")
    agent.skill(lambda run: run.text, id="echo")
    async with Server(agent, config=path, port=0, grpc_port=0) as server:
        task = await (await dial(server)).send("a sealed word")
        assert task.id in (await a2ad("tasks", "--config", path))[1]
        shown = await a2ad("inspect", task.id, env=os.environ | {"A2AD_CONFIG": str(path)})
        assert "a sealed word" in shown[1], shown[2]
        assert (await a2ad("backup", path.parent / "copy.db", "--config", path))[0] == 0
