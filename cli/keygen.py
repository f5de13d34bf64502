"""`a2ad keygen`."""

import json
import os
import secrets
import tomllib
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from a2ad.core import keys
from a2ad.core.errors import SetupError, Unauthenticated
from a2ad.service.auth.api_keys import line_for

_for_owner_only = partial(os.open, mode=0o600)


class Kind(StrEnum):
    SIGNING = "signing"
    API = "api"


class Algorithm(StrEnum):
    ES256 = "ES256"
    RS256 = "RS256"
    EDDSA = "EdDSA"
    HS256 = "HS256"


def keygen(
    kind: Annotated[Kind, typer.Argument(help="What to make.", show_default=False)],
    name: Annotated[str, typer.Argument(help="A signing key's new file, or an API key's caller.")],
    algorithm: Annotated[
        Algorithm | None,
        typer.Option(case_sensitive=False, help="Of a signing key.", show_default="ES256"),
    ] = None,
    scope: Annotated[list[str] | None, typer.Option(help="A scope for an API key.")] = None,
    file: Annotated[
        Path | None, typer.Option(help="Add an API key's hashed line here, and print only the key.")
    ] = None,
) -> None:
    """Make a key for --signing-keys and print its public half, or one for --api-keys.

    a2ad keygen signing card.jwk > card.pub.json

    a2ad keygen api alice --file keys.toml
    """
    if kind is Kind.SIGNING:
        if scope or file:
            raise SetupError("--scope and --file are for API keys")
        _make_signing_key(Path(name).expanduser(), algorithm or Algorithm.ES256)
    elif algorithm:
        raise SetupError("--algorithm is for signing keys")
    else:
        _make_api_key(name, scope or [], file)


def _make_signing_key(path: Path, algorithm: str) -> None:
    key = keys.generate(algorithm)
    try:
        with open(path, "x", opener=_for_owner_only) as out:
            print(json.dumps(key.as_dict(private=True), indent=2), file=out)
    except OSError as error:
        raise SetupError(f"cannot create {path}: {error.strerror}") from None
    advice = "It has no public half: whoever verifies needs this same file."
    if (public := keys.public_set([key]))["keys"]:
        print(json.dumps(public, indent=2))
        advice = "Give callers the public key, for --trust."
    typer.echo(f"Serve with --signing-keys {path}, and keep that file secret. {advice}", err=True)


def _make_api_key(caller: str, scopes: list[str], path: Path | None) -> None:
    # The prefix lets secret scanners find one, and keeps it from reading as a flag.
    secret = f"a2ad_{secrets.token_urlsafe(32)}"
    try:
        line = line_for(caller, secret, scopes)
    except Unauthenticated as error:
        raise SetupError(str(error)) from None
    if path:
        _append(path.expanduser(), caller, line)
        print(secret)
    else:
        print(f"The key, for its caller:\n{secret}\n\nIts line for the --api-keys file:\n{line}")


def _append(path: Path, caller: str, line: str) -> None:
    try:
        with open(path, "a+", encoding="utf-8", opener=_for_owner_only) as out:
            out.seek(0)
            before = out.read().removeprefix("\ufeff")
            if caller in tomllib.loads(before):
                raise SetupError(f"{path} already has {caller}: leave out --file, and edit it")
            added = f"{line}\n" if before[-1:] in ("", "\n") else f"\n{line}\n"
            if caller not in tomllib.loads(before + added):
                raise SetupError(f"{path} ends in a [table]: leave out --file, and edit it")
            out.write(added)
    except OSError as error:
        raise SetupError(f"cannot add to {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not TOML in UTF-8: {error}") from None
