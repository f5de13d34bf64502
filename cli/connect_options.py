"""What the commands that call an agent share: connection flags and exit codes."""

import asyncio
import os
import shlex
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeAlias

import typer

from a2ad.client import Client, ClientCredentials, State, TokenSource, connect
from a2ad.client.connecting import Connection
from a2ad.core.errors import A2AError, SetupError, Unauthenticated

from .shared_flags import Command, with_flags
from .terminal import safe_line

Url: TypeAlias = Annotated[
    str,
    typer.Argument(
        help="The agent's URL, its card's URL or .json file, or grpc://host:port.",
        show_default=False,
    ),
]
TaskId: TypeAlias = Annotated[str, typer.Argument(help="The task's id.", show_default=False)]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print the protocol's JSON.")]
Wait: TypeAlias = Callable[[Coroutine[Any, Any, Any]], Any]


class Exit(IntEnum):
    OK = 0
    ERROR = 1
    FAILED = 3
    ASKS = 4
    CANCELED = 5
    UNFINISHED = 6
    INTERRUPTED = 130


_EXITS = {
    State.COMPLETED: Exit.OK,
    State.FAILED: Exit.FAILED,
    State.REJECTED: Exit.FAILED,
    State.INPUT_REQUIRED: Exit.ASKS,
    State.AUTH_REQUIRED: Exit.ASKS,
    State.CANCELED: Exit.CANCELED,
}


def exit_for(state: State) -> NoReturn:
    raise typer.Exit(_EXITS.get(state, Exit.UNFINISHED))


def _route(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Connection", **options)


def _proof(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Credentials", **options)


_SECRETS = ("header", "token", "api_key", "client_secret", "token_field")


@dataclass(frozen=True, repr=False)
class ConnectOptions:
    """Each field is a flag."""

    binding: Annotated[str | None, _route("Use only grpc, jsonrpc or rest.")] = None
    interface_url: Annotated[str | None, _route("Where to call, in place of the card's URL.")] = (
        None
    )
    tenant: Annotated[str | None, _route("The tenant, in place of the card's.")] = None
    extension: Annotated[list[str] | None, _route("The URI of an extension to ask for.")] = None
    poll: Annotated[bool, _route("Poll instead of streaming.", "--poll")] = False
    retry_for: Annotated[float, _route("Seconds to keep trying a broken call.")] = 60
    ca: Annotated[Path | None, _route("Trust the authorities in this PEM file.")] = None
    trust: Annotated[list[Path] | None, _route("Demand a card signed by a key in this file.")] = (
        None
    )
    grpc_tls: Annotated[bool | None, _route("TLS on gRPC. Default: as for the card.")] = None
    header: Annotated[list[str] | None, _proof("'Name: value'.", "--header", "-H")] = None
    token: Annotated[str | None, _proof("A bearer token.", envvar="A2AD_CLIENT_TOKEN")] = None
    api_key: Annotated[str | None, _proof("An API key.", envvar="A2AD_CLIENT_API_KEY")] = None
    token_url: Annotated[str | None, _proof("Get tokens here, by OAuth2 client credentials.")] = (
        None
    )
    client_id: Annotated[str | None, _proof("The OAuth2 client.")] = None
    client_secret: Annotated[str | None, _proof("Its secret.", envvar="A2AD_CLIENT_SECRET")] = None
    scope: Annotated[list[str] | None, _proof("An OAuth2 scope to ask for.")] = None
    audience: Annotated[str | None, _proof("The OAuth2 audience to ask for.")] = None
    client_secret_post: Annotated[
        bool, _proof("Send the secret in the form, not in a header.", "--client-secret-post")
    ] = False
    token_field: Annotated[list[str] | None, _proof("'name=value', added to that form.")] = None
    cert: Annotated[Path | None, _proof("A client certificate, in PEM.")] = None
    key: Annotated[Path | None, _proof("Its private key, if in a file of its own.")] = None
    allow_cleartext: Annotated[
        bool, _proof("Send credentials without TLS beyond this machine.", "--allow-cleartext")
    ] = False

    def connection(self, url: str) -> Connection:
        return connect(
            Path(url) if _is_card_file(url) else url,
            interface_url=self.interface_url,
            binding=self.binding,
            tenant=self.tenant,
            token=self._token_source() or self.token,
            api_key=self.api_key,
            headers=dict(_split(each, ":", "--header") for each in self.header or []),
            ca=self.ca,
            cert=self.cert,
            key=self.key,
            grpc_tls=self.grpc_tls,
            allow_cleartext=self.allow_cleartext,
            trusted_keys=self.trust or None,
            extensions=self.extension or (),
            streaming=False if self.poll else None,
            retry_for=self.retry_for,
        )

    def _token_source(self) -> TokenSource | None:
        if not (self.token_url or self.client_id):
            return None
        if not (self.token_url and self.client_id and self.client_secret):
            raise typer.BadParameter("--token-url, --client-id and --client-secret go together")
        return ClientCredentials(
            self.token_url,
            self.client_id,
            self.client_secret,
            scopes=self.scope or (),
            audience=self.audience,
            auth_method="client_secret_post" if self.client_secret_post else "client_secret_basic",
            fields=dict(_split(each, "=", "--token-field") for each in self.token_field or []),
            ca=self.ca,
            allow_cleartext=self.allow_cleartext,
        )

    @contextmanager
    def client(self, url: str) -> Iterator[tuple[Client, Wait]]:
        """A client and a function that waits for its calls, so that prompts can come between."""

        async def open_client() -> Client:
            return await self.connection(url)

        with asyncio.Runner() as runner:
            client = runner.run(open_client())
            try:
                yield client, runner.run
            finally:
                runner.run(client.close())

    def command(self, *words: str) -> str:
        """A command line that reaches the agent in the same way. It never shows a secret."""
        line = ["a2ad", *words]
        for field in fields(self):
            value, flag = getattr(self, field.name), field.name.replace("_", "-")
            if value == field.default or field.name in _SECRETS:
                continue
            if isinstance(value, bool):
                line.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                for item in value if isinstance(value, list) else [value]:
                    line += [f"--{flag}", str(item)]
        has_secret = any(getattr(self, name) for name in _SECRETS)
        return safe_line(shlex.join(line)) + "  # with the same credentials" * has_secret


def _is_card_file(target: str) -> bool:
    """`host/card.json` is an address, unless there is such a file."""
    if "://" in target or not target.lower().endswith(".json"):
        return False
    return "/" not in target or target.startswith((".", "/")) or Path(target).is_file()


def _split(pair: str, separator: str, flag: str) -> tuple[str, str]:
    name, found, value = pair.partition(separator)
    if not found:
        raise typer.BadParameter(f"write it as 'name{separator}value'", param_hint=flag)
    return name, value


def calls_an_agent(command: Command) -> Command:
    """Replaces a command's ConnectOptions parameter with flags, and prints errors in one line."""

    @with_flags
    @wraps(command)
    def run(options: ConnectOptions, /, **values: Any) -> None:
        # gRPC would log each failed handshake beside the one line that says what went wrong.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        try:
            command(options, **values)
        except A2AError as error:
            hint = " (see --token and --api-key)" * isinstance(error, Unauthenticated)
            typer.echo(f"a2ad: {safe_line(error.message[:2000])}{hint}", err=True)
            raise typer.Exit(Exit.ERROR) from None
        except UnicodeEncodeError as error:
            raise SetupError(f"{error.object[:40]!a} is not valid UTF-8") from None
        except KeyboardInterrupt:
            raise typer.Exit(Exit.INTERRUPTED) from None

    return run
