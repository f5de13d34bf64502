"""A server that cannot start says why in one line, and changes nothing."""

import sqlite3
from contextlib import closing

import pytest

from a2ad import Agent, Server, Settings
from a2ad.core.errors import SetupError
from a2ad.service.api.loader import load_agents
from a2ad.service.settings import default_as_typed
from tests.support.processes import ROOT, a2ad

SHOUT = str(ROOT / "examples/shout.py")


@pytest.fixture
def agent():
    return load_agents([SHOUT])[0]


async def test_a_clash_with_a_running_server_exits_with_one_line(spawn, store, tmp_path):
    server = await spawn(SHOUT)
    assert f"Try: a2ad send {server.url} " in server.banner
    free = ["--port=0", "--grpc-port=0", f"--store={tmp_path}/other.db"]

    for flag, advice in [
        (f"--grpc-port={server.grpc_address.rpartition(':')[2]}", "another --grpc-port"),
        (f"--port={server.url.rpartition(':')[2]}", "another --port"),
        (f"--store={store}", "in use by another server"),
    ]:
        code, out, err = await a2ad("serve", SHOUT, *free, flag)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert advice in err
    assert not (tmp_path / "other.db").exists()


@pytest.mark.parametrize(
    ("source", "suffix", "problem"),
    [
        (None, "", "there is no Python file"),
        ("x = 1", "", "defines no agent"),
        ("x = (", "", r"SyntaxError: .* line 1\)"),
        ("\nimport no_such_module", "", r"No module named 'no_such_module' .* line 2\)"),
        ("from a2ad import Agent\na = Agent('A', '')", ":b", "no Agent called b; it has a"),
        ("from a2ad import Agent\na, b = Agent('A', ''), Agent('B', '')", "", "several agents"),
    ],
)
def test_a_bad_target_is_named(tmp_path, source, suffix, problem):
    file = tmp_path / "target.py"
    if source:
        file.write_text(source)
    with pytest.raises(SetupError, match=problem):
        load_agents([f"{file}{suffix}"])


def test_a_file_may_share_its_name_with_a_loaded_module_and_have_a_bom(tmp_path):
    file = tmp_path / "json.py"
    file.write_text(
        "from a2ad import Agent\r\nagent = Agent('Named', '')\r\n", encoding="utf-8-sig"
    )
    assert [agent.name for agent in load_agents([str(file), f"{file}:agent"])] == ["Named"]


async def test_a_foreign_or_newer_store_is_refused_untouched(agent, serve, tmp_path):
    folder = tmp_path / "stores"
    folder.mkdir()
    await (await serve(agent, store=folder / "newer.db")).stop()
    (folder / "newer.db.lock").unlink()
    with closing(sqlite3.connect(folder / "newer.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with closing(sqlite3.connect(folder / "other.db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE mine (x)")
    (folder / "notes.txt").write_text("not a database " * 100)
    (folder / "tiny.txt").write_text("x")
    before = {file: file.read_bytes() for file in folder.iterdir()}

    for file in before:
        with pytest.raises(
            SetupError, match="newer a2ad" if "newer" in file.name else "not an a2ad"
        ):
            await serve(agent, store=file)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize(
    "store", ["/no/such/folder/a2ad.db", ".", ":memory:", "mysql://u:secret@h/db"]
)
async def test_an_unusable_store_is_refused(agent, serve, store):
    with pytest.raises(SetupError, match="store") as refusal:
        await serve(agent)
    assert "secret" not in str(refusal.value)


async def test_the_store_is_private_and_synced(agent, stack, store, tmp_path):
    # Not `serve`, which makes the file itself.
    server = await stack.enter_async_context(Server(agent, store=store, port=0, grpc_port=0))
    sync = await server.store._db.write(lambda db: db.execute("PRAGMA synchronous").fetchone())
    assert sync == (2,)
    assert {
        file.stat().st_mode & 0o077 for file in tmp_path.glob("a2ad.db*") if file.suffix != ".lock"
    } == {0}


def test_an_agent_needs_a_skill_and_a_tenant_of_its_own(agent):
    with pytest.raises(SetupError, match="no skill"):
        Server(Agent("Empty", ""))
    with pytest.raises(SetupError, match="'shouter' is taken"):
        Server(agent, agent)


def test_settings_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("A2AD_RETENTION", "1d 12h")
    monkeypatch.setenv("A2AD_LOG_LEVEL", "DEBUG")
    settings = Settings.load(max_request_bytes="1MiB", grace="90", public_grpc_url="https://a.test")

    assert (settings.retention, settings.log_level, settings.grace) == (129600, "debug", 90)
    assert (settings.max_request_bytes, settings.public_grpc_url) == (2**20, "a.test:443")


@pytest.mark.parametrize(
    ("values", "variable", "problem"),
    [
        ({"prot": 1}, None, "did you mean port"),
        ({}, "A2AD_GRCP_PORT", "did you mean A2AD_GRPC_PORT"),
        ({}, "A2AD_PROT", "did you mean A2AD_PORT"),
        ({"port": 70000}, None, r"--port \(A2AD_PORT\): .* 65535"),
        ({"retention": "a week"}, None, "--retention .* such as 90s"),
        ({"public_url": "example.com"}, None, "--public-url .* whole URL"),
    ],
)
def test_a_mistyped_setting_says_what_to_do(monkeypatch, values, variable, problem):
    if variable:
        monkeypatch.setenv(variable, "1")
    with pytest.raises(SetupError, match=problem):
        Settings.load(**values)


def test_each_default_reads_back_as_it_is_shown():
    shown = {name: default_as_typed(field) for name, field in Settings.model_fields.items()}
    assert shown["dedupe_window"] == "24h"
    assert Settings.load(**{name: text for name, text in shown.items() if text}) == Settings.load()


async def test_an_old_sqlite_is_refused_by_name_before_anything_is_written(
    store, tmp_path, monkeypatch
):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    agent = Agent("Old", "Runs on an old host.")
    agent.skill(lambda run: "", id="nothing")
    with pytest.raises(SetupError, match=r"SQLite 3\.34\.1.* needs 3\.35\.5 .*postgresql://"):
        await Server(agent, store=store, port=0, grpc_port=0).start()
    assert not list(tmp_path.iterdir())
