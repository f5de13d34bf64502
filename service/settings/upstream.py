"""Which other A2A agent to serve through this server."""

from typing import Self

from pydantic import BaseModel, Field, SecretStr, model_validator

from .types import Duration, check_options_need


class UpstreamSettings(BaseModel):
    upstream: str | None = Field(
        None, description="Serve the A2A agent at this URL, 1.0 or 0.3.", repr=False
    )
    upstream_timeout: Duration | None = Field(
        None, gt=0, description="Fail and cancel a task that the upstream works on for longer."
    )
    upstream_token: SecretStr | None = Field(None, description="A bearer token for the upstream.")
    upstream_api_key: SecretStr | None = Field(None, description="An API key for the upstream.")
    upstream_cleartext: bool = Field(
        False, description="Let credentials go to an upstream on another host without TLS."
    )

    @model_validator(mode="after")
    def _have_an_upstream(self) -> Self:
        check_options_need(self, UpstreamSettings, "upstream")
        return self
