"""A throwaway PostgreSQL on loopback, started from its installed binaries."""

import itertools
import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.ports import held_port

HOW_TO_INSTALL = "install PostgreSQL (`apt-get install postgresql`, `brew install postgresql`)"
USER = "a2ad"

_EMPTY_THE_STORE = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid();
    DO $$ DECLARE name regclass; BEGIN
        FOR name IN
            SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE nspname = 'a2ad' AND relkind = 'r' AND relname <> 'version'
                AND pg_relation_size(c.oid) > 0
        LOOP
            EXECUTE 'TRUNCATE ' || name || ' CASCADE';
        END LOOP;
    END $$
"""
# A migration is one transaction, so a second one in these catalogs has changed the schema.
_IS_ALTERED = """
    SELECT count(DISTINCT xmin::text) > 1 FROM (
        SELECT xmin FROM pg_proc WHERE pronamespace = to_regnamespace('a2ad')
        UNION ALL SELECT xmin FROM pg_constraint WHERE connamespace = to_regnamespace('a2ad')
        UNION ALL SELECT xmin FROM pg_trigger
    ) entries
"""


def find_binaries():
    """The folder with `initdb`, or None. Debian keeps it off the PATH."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in debian), key=lambda p: float(p.parent.name), default=None)


def need(found, how_to_get):
    """Skip a test whose tool is missing; in CI, where a skip would hide it, fail."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"Please {how_to_get}")


def unprivileged(*command):
    """PostgreSQL and PgBouncer refuse to run as root.

    Not `subprocess`'s own `user`: that makes it fork, which a process using grpcio may not survive.
    """
    if os.geteuid() != 0:
        return command
    nobody = pwd.getpwnam("nobody")
    account = (f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups")
    return ("setpriv", *account, *command)


def private_folder():
    """One that `unprivileged` processes own. They may not be able to enter pytest's."""
    folder = Path(tempfile.mkdtemp(prefix="a2ad-pg-"))
    if os.geteuid() == 0:
        shutil.chown(folder, "nobody")
    return folder


class Postgres:
    """`with Postgres() as server: url = server.new_database()`.

    Without `fsync` it still survives its own crash, though not the machine's.
    """

    def __init__(self, *, fsync=False, standby_of=None):
        """With `standby_of`, a server's URL, this one follows it until it is promoted."""
        self._binaries = find_binaries()
        if self._binaries is None:
            raise RuntimeError(f"Please {HOW_TO_INSTALL}")
        self._fsync = fsync
        self._numbers = itertools.count()
        self._primary = standby_of
        self.password = urlsplit(standby_of).password if standby_of else secrets.token_hex(12)
        self._recycled = None
        self._held = ExitStack()

    def __enter__(self):
        self.port = self._held.enter_context(held_port())
        self._folder = private_folder()
        self._data = self._folder / "data"
        if self._primary:
            self._run("pg_basebackup", "-D", self._data, "-d", self._primary, "-RNc", "fast")
        else:
            self._create()
        with (self._data / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\n"
                f"unix_socket_directories = ''\nfsync = {self._fsync}\n"
            )
        self.start()
        return self

    def _create(self):
        password_file = self._folder / "password"
        password_file.write_text(self.password)
        password_file.chmod(0o644)
        # Not SCRAM, whose slow hash would be a tenth of the server's work in short tests.
        self._run(
            *("initdb", "-D", self._data, "-U", USER, "--auth=md5", "--pwfile", password_file),
            *("--no-sync", "--encoding=UTF8", "--no-locale"),
        )

    def __exit__(self, *exception):
        if (self._data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)
        self._held.close()

    def start(self):
        self._run("pg_ctl", "start", "-D", self._data, "-l", self._folder / "log", "--wait")

    def stop(self, mode="fast"):
        """`immediate` is a crash: the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "-D", self._data, "-m", mode, "--wait")

    def promote(self):
        self._run("pg_ctl", "promote", "-D", self._data, "--wait")

    def configure(self, **settings):
        """The server takes these up shortly, and all sessions with it."""
        for name, value in settings.items():
            self.sql(self.url("postgres"), f"ALTER SYSTEM SET {name} = '{value}'")
        self._run("pg_ctl", "reload", "-D", self._data)

    def keep(self, name, content):
        """A file that only the server may read. Returns its path."""
        (path := self._data / name).write_bytes(content)
        path.chmod(0o600)
        shutil.chown(path, self._data.owner())
        return path

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def url(self, database, port=None):
        return f"postgresql://{USER}:{self.password}@127.0.0.1:{port or self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def recycled_database(self):
        """The URL of a store with no rows. It takes the place of the one that this last gave."""
        statements = f"{_EMPTY_THE_STORE}; {_IS_ALTERED}"
        if not self._recycled or self.sql(self._recycled, statements).endswith("t"):
            self._recycled = self.new_database()
        return self._recycled

    def sql(self, url, statement):
        """What `psql` prints: a line for each row, with `|` between columns."""
        return self._run("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statement, url).strip()

    def _run(self, program, *arguments):
        done = subprocess.run(
            unprivileged(self._binaries / program, *arguments),
            cwd=self._folder,
            env={"PATH": os.defpath, "LC_ALL": "C"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")
        return done.stdout


def _own_server():
    need(find_binaries(), HOW_TO_INSTALL)
    with Postgres() as server:
        yield server


postgres = pytest.fixture(_own_server, scope="session", name="postgres")
# For a test that stops the server.
private_postgres = pytest.fixture(_own_server, name="private_postgres")


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    return postgres.new_database()


@pytest.fixture
def postgres_store(postgres, request):
    """A store with no rows, without the cost of making a database and its schema.

    For a test that also asks for `postgres_url`, this is that empty database.
    """
    if "postgres_url" in request.fixturenames:
        return request.getfixturevalue("postgres_url")
    return postgres.recycled_database()
