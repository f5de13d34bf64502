import asyncio
import gc
import os
import signal
from contextlib import AsyncExitStack

import pytest
import typer
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from a2ad.cli.main import function_of
from a2ad.service.store.postgres import lease, pool
from tests.support.ports import held_port
from tests.support.processes import ServerProcess
from tests.support.servers import local_server
from tests.support.wire import BINDINGS, open_wire

# Otherwise grpcio remarks on every subprocess that a test starts.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

# A shell ignores SIGINT for background jobs, and the tests' subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.postgres"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are loaded, so the examples would
# change with each edit and with the tests that ran before. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants

# Otherwise a stall of a few seconds, just as a node joins, would keep it from starting.
lease.LEAST_STATEMENT_SECONDS = pool.STATEMENT_SECONDS

# As in `a2ad serve`: what imports make lives for good, and the rest needs few collections.
gc.set_threshold(20_000)


def pytest_itemcollected(item):
    if item.get_closest_marker("interop"):
        # These run others' code, whose warnings are shown but are not ours to fix.
        ours = r"error::DeprecationWarning:(a2ad|tests)\."
        item.add_marker(pytest.mark.filterwarnings("default", ours))
    elif "postgres" in _parameters_of(item) and item.path.parent.name != "store":
        item.add_marker(pytest.mark.postgres)


def _parameters_of(item):
    return item.callspec.id.split("-") if hasattr(item, "callspec") else []


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack
    # A task that is collected later would log its unread exception in another test's `caplog`.
    asyncio.get_running_loop().set_exception_handler(
        lambda loop, context: loop.is_closed() or loop.default_exception_handler(context)
    )


@pytest.fixture
def closed_port():
    with held_port() as port:
        yield port


@pytest.fixture
def store(tmp_path):
    """Where this test's servers keep their tasks. Scenarios override it to run on both stores."""
    return str(tmp_path / "a2ad.db")


@pytest.fixture
def serve(stack, store):
    """`server = await serve(agent, **settings)`: in this process, stopped when the test ends."""
    return lambda *agents, **settings: stack.enter_async_context(
        local_server(*agents, **{"store": store, **settings})
    )


@pytest.fixture
def spawn(stack, store, tmp_path):
    """`server = await spawn("file.py", *flags)`: a real `a2ad serve`, killed when the test ends."""
    return lambda *arguments, **options: stack.enter_async_context(
        ServerProcess(*arguments, **{"store": store, "folder": tmp_path, **options})
    )


@pytest.fixture
def command(store, capsys):
    """`await command("purge", ...)` runs it on the test's store, and returns what it prints.

    It has connections of its own to the store, but saves the time that a process takes.
    """

    async def run(name, *arguments):
        app = typer.Typer()
        app.command()(function_of(name))
        capsys.readouterr()
        line = ["--store", store, *map(str, arguments)]
        await asyncio.to_thread(app, line, standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.fixture(params=BINDINGS)
def binding(request):
    return request.param


@pytest.fixture
def dial(stack):
    """`wire = await dial(server, binding)`: a plain caller, with no retries and no resuming."""
    return lambda *arguments, **options: stack.enter_async_context(open_wire(*arguments, **options))
