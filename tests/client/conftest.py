import pytest

from a2ad import connect
from tests.client.sample_servers import a2ad_command, running
from tests.client.scripted import ScriptedAgent


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    with running(a2ad_command(), tmp_path_factory.mktemp("sample")) as url:
        yield url


@pytest.fixture
def scripted(stack):
    return lambda *replies, **options: stack.enter_async_context(ScriptedAgent(*replies, **options))


@pytest.fixture
def reach(stack):
    """`connect`, closed when the test ends."""
    return lambda url, **options: stack.enter_async_context(connect(url, **options))
