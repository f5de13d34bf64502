import json

import pytest

from a2ad import Agent, AuthRequired, Extension, InputRequired, Run
from a2ad.core import keys
from tests.support.certificates import Authority
from tests.support.identity import IdentityProvider
from tests.support.legacy_wire import DIALECTS, open_dialect


@pytest.fixture
def agent():
    agent = Agent("Doorman", "Knows who calls.")

    @agent.skill(default=True)
    async def whoami(run: Run) -> str:
        """Name the caller and their scopes."""
        return " ".join([run.caller.id, *sorted(run.caller.scopes)])

    @agent.skill
    async def ask(run: Run) -> str:
        """Ask once."""
        if len(run.history) == 1:
            raise InputRequired("And?")
        return run.text

    @agent.skill
    async def unlock(run: Run) -> str:
        """Ask for a credential, and say how long it is."""
        if len(run.history) == 1:
            raise AuthRequired("Your password?")
        return str(len(run.text))

    return agent


@pytest.fixture
def guarded_agent(agent):
    """Needs a server that authenticates."""

    @agent.skill(scopes=["pay"])
    async def pay(run: Run) -> str:
        """Pay, after asking."""
        if len(run.history) == 1:
            raise InputRequired("Sure?")
        return "paid"

    @agent.skill(extended=True)
    async def backstage(run: Run) -> str:
        """Show what the skill can read of other tasks."""
        return str([t.proto for t in await run.referenced_tasks() + await run.earlier_tasks()])

    return agent


@pytest.fixture
def cafe():
    params = {"😀": 0.000001, "\ufb33": [1e21, 3, 2.0**53, 1e-7], "empty": {}, "none": None}
    agent = Agent("Café", "", extensions=[Extension("urn:test:menu", params=params)])
    agent.skill(id="order", description="Order.")(lambda run: "coming")
    agent.skill(id="tab", description="Members.", extended=True)(lambda run: "noted")
    return agent


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return request.param


@pytest.fixture
def dial(stack):
    return lambda *arguments, **options: stack.enter_async_context(
        open_dialect(*arguments, **options)
    )


@pytest.fixture
async def issuer():
    async with IdentityProvider() as issuer:
        yield issuer


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def key_file(tmp_path):
    def write(text='alice = "the secret of alice"\nbob = "the secret of bob"\n'):
        path = tmp_path / "keys.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def signing_key(tmp_path):
    """Writes a new private key, and returns its path."""

    def write(algorithm="ES256"):
        key = keys.generate(algorithm)
        path = tmp_path / f"key{key.kid}.jwk"
        path.write_text(json.dumps(key.as_dict(private=True)))
        return path

    return write
