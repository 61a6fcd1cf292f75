"""The tables `[mcp.*]`."""

from typing import Self

from pydantic import Field, model_validator

from chatspan.sdk import BaseUrl, Id, Secret, Settings


class McpSettings(Settings):
    """An MCP server, started by `command` or reached at `url`."""

    command: tuple[str, ...] = Field(default=(), description="The program and its arguments.")
    env: dict[str, Secret] = Field(default={}, description="Its environment, beyond a minimal one.")
    url: BaseUrl | None = Field(default=None, description="A streamable HTTP endpoint.")
    headers: dict[str, Secret] = Field(default={}, description="Headers for `url`.")
    owner_only: bool | None = Field(
        default=None, description="Offer its tools only to owners. Unset, it is true unless there are `roles`."
    )
    roles: tuple[Id, ...] = Field(default=(), description="Offer its tools only to owners and holders of these roles.")
    agents: tuple[str, ...] = Field(default=(), description="Offer its tools only to these agents.")

    @property
    def is_for_owners(self) -> bool:
        """A server acts with the operator's credentials, so nobody else gets its tools unless the settings say so."""
        return not self.roles if self.owner_only is None else self.owner_only

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either `command` or `url`")
        return self
