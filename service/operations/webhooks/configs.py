"""A webhook's config: what makes one valid, and its form in the store."""

import re
from typing import NamedTuple

import orjson
from yarl import URL

from a2ad.core.errors import InternalError, invalid
from a2ad.core.push_targets import read_url
from a2ad.generated import a2a_pb2 as pb

from ...api.call import Caller
from ...settings import Settings
from ...store.sealing.keys import PushKeys, read_secrets

# Common servers refuse a longer request line or header.
_MAX_LENGTH = 8000
_SCHEME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,64}")


class Config(NamedTuple):
    """All but the ids, which the store keeps in the clear."""

    url: str
    token: str
    scheme: str
    credentials: str
    version: str
    """The protocol version that it was registered in, and that its receiver is sent."""

    @property
    def wants_jwt(self) -> bool:
        return self.scheme.lower() == "bearer" and not self.credentials

    def to_proto(self, task_id: str, config_id: str, tenant: str) -> pb.TaskPushNotificationConfig:
        return pb.TaskPushNotificationConfig(
            tenant=tenant,
            id=config_id,
            task_id=task_id,
            url=self.url,
            token=self.token,
            authentication=pb.AuthenticationInfo(scheme=self.scheme, credentials=self.credentials)
            if self.scheme
            else None,
        )

    def __repr__(self) -> str:
        return "<Config>"


class Owner(NamedTuple):
    """Who registered a config, and with which agent. It is called only while they have access."""

    caller: Caller
    tenant: str


class Registration(NamedTuple):
    config: Config
    owner: Owner | None
    """None if it was stored before configs had one."""


def read_config(
    given: pb.TaskPushNotificationConfig, version: str, prefix: str
) -> tuple[Config, URL]:
    """Raises InvalidParams, which names the field and never quotes it."""
    scheme, credentials = given.authentication.scheme, given.authentication.credentials
    texts = (given.url, given.token, scheme, credentials)
    names = ("url", "token", "authentication.scheme", "authentication.credentials")
    for name, text in zip(names, texts, strict=True):
        if len(text) > _MAX_LENGTH:
            raise invalid(prefix + name, f"is longer than the limit of {_MAX_LENGTH} characters")
        if name != "url" and not (text.isascii() and text.isprintable() and text == text.strip()):
            raise invalid(
                prefix + name,
                "goes in an HTTP header, so it must be printable ASCII, "
                "with no line break and no space at either end",
            )
    config = Config(given.url.strip(), given.token, scheme, credentials, version)
    if (scheme or credentials) and not _SCHEME.fullmatch(scheme):
        raise invalid(f"{prefix}authentication.scheme", "must be one word, such as Bearer or Basic")
    if scheme and not credentials and not config.wants_jwt:
        raise invalid(f"{prefix}authentication.credentials", "is required with this scheme")
    try:
        return config, read_url(config.url)
    except ValueError as problem:
        raise invalid(f"{prefix}url", str(problem)) from None


class Unreadable(InternalError):
    def __init__(self) -> None:
        super().__init__(
            "The config is encrypted with a key that the server's --push-encryption-keys lack"
        )


class Vault:
    """A sealed store encrypts configs as it does all content, so they then need nothing more."""

    def __init__(self, settings: Settings) -> None:
        secrets = read_secrets(settings.push_encryption_keys, "--push-encryption-keys")
        self._writing = PushKeys([] if settings.encryption_keys else secrets)
        self._reading = PushKeys(secrets + read_secrets(settings.encryption_keys))

    def seal(self, config: Config, owner: Owner) -> bytes:
        caller = owner.caller
        about = {"caller": caller.id, "scopes": sorted(caller.scopes), "tenant": owner.tenant}
        return self._writing.seal("\n".join(config).encode() + b"\n" + orjson.dumps(about))

    def open(self, stored: bytes) -> Registration:
        if (plain := self._reading.open(stored)) is None:
            raise Unreadable
        lines, owner = plain.decode().split("\n"), None
        if len(lines) > len(Config._fields):
            about = orjson.loads(lines.pop())
            owner = Owner(Caller(about["caller"], frozenset(about["scopes"])), about["tenant"])
        return Registration(Config._make(lines), owner)
