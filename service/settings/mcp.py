"""Which MCP server to serve as an agent."""

from typing import Self

from pydantic import BaseModel, Field, SecretStr, model_validator

from .types import CommaList, Duration, check_options_need


class MCPSettings(BaseModel):
    mcp: str | None = Field(
        None, description="Serve this MCP server's tools as skills: a command or a URL.", repr=False
    )
    mcp_tools: CommaList[str] = Field([], description="Serve only these tools. Default: all.")
    mcp_env: CommaList[str] = Field(
        [], description="Names of the environment variables to pass on to the MCP command."
    )
    mcp_token: SecretStr | None = Field(None, description="A bearer token for the MCP URL.")
    mcp_timeout: Duration | None = Field(
        None, gt=0, description="Fail and cancel a call of an MCP tool that takes longer."
    )

    @model_validator(mode="after")
    def _have_a_server(self) -> Self:
        check_options_need(self, MCPSettings, "mcp")
        return self
