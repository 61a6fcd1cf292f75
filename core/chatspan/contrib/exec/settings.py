"""The table `[agents.*.exec]`."""

from typing import Literal

from pydantic import Field

from chatspan.sdk import Settings


class ExecSettings(Settings):
    """Where and how the `exec` tool runs commands."""

    host: Literal["gateway", "sandbox", "node"] = Field(
        default="gateway", description="On this machine, in bubblewrap, or on another machine through ssh."
    )
    node: str | None = Field(default=None, description='The ssh destination of `host = "node"`, such as "bot@build".')
    ssh_options: tuple[str, ...] = Field(default=(), description="More arguments for ssh.")
    owner_only: bool = Field(default=True, description="Offer the tool only to owners.")
    approval: bool = Field(default=True, description="Ask an approver before each command.")
    timeout_seconds: float = Field(default=120, gt=0, description="The longest that a command may run.")
    background_seconds: float = Field(
        default=3600, ge=0, le=604_800, description="The same for a background command; 0 allows none."
    )
    max_output_bytes: int = Field(default=30_000, ge=100, description="Output past this is left out.")
