"""A hosted agent whose own card asks for credentials."""

import pytest

from a2ad import Agent, connect
from a2ad.core.errors import SetupError, Unauthenticated

SCHEMES = {"securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}}
REQUIRED = {"security": [{"bearer": []}]}


class Executor:
    async def execute(self, context, event_queue):
        raise AssertionError("nobody is let in")


def hosted(members):
    return Agent.from_executor(Executor(), {"name": "Vault", "description": "Keeps.", **members})


@pytest.mark.parametrize(
    "members", [SCHEMES, SCHEMES | REQUIRED, SCHEMES | {"skills": [{"id": "open"} | REQUIRED]}]
)
async def test_it_is_not_served_open(serve, members):
    with pytest.raises(SetupError, match="the card of Vault asks for credentials"):
        await serve(hosted(members))


@pytest.mark.parametrize(
    ("security", "settings"),
    [(REQUIRED, {"allow_anonymous": True}), ({"security": [{"bearer": []}, {}]}, {})],
)
async def test_unless_that_is_asked_for_and_then_its_card_says_so(serve, security, settings):
    card = (await serve(hosted(SCHEMES | security), **settings)).card()
    assert not (card.security_schemes or card.security_requirements)


async def test_the_servers_authentication_takes_over(serve, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(f'alice = "{"a" * 32}"\n')
    async with connect((await serve(hosted(SCHEMES | REQUIRED), api_keys=keys)).url) as client:
        with pytest.raises(Unauthenticated):
            await client.send("Open")
