"""A source of tools, and what it is built with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._abilities import Finding
from .._annotations import settings_annotation
from ._tool import Tool


@dataclass(frozen=True, kw_only=True)
class AgentInfo:
    """The settings of an agent that concern its tools."""

    id: str = "default"
    tools: tuple[str, ...] = ()
    skills: tuple[str, ...] | None = None
    share_workspace: bool = False
    max_tool_result_chars: int = 32_000


@dataclass(frozen=True, kw_only=True)
class SourceContext:
    """What a tool source is told of the gateway."""

    name: str
    """The name of its entry point, or the id of its plugin."""
    key: str
    """Where its settings are in the file, such as "agents.default.exec". Begin a `SettingsError` with it."""
    settings: Any
    agents: Mapping[str, AgentInfo]
    """The agents that it serves, by id. A source named in an agent's `tools` is built for that one agent."""
    base_dir: Path
    """The folder of the settings file, which relative paths start from."""
    workspace_dir: Path
    skills_dir: Path
    private_paths: tuple[Path, ...]
    """The gateway's own folder and its store. They hold secrets and history, which a confined tool must not see."""
    scrub: Callable[[str], str]
    """Masks the gateway's secrets. Results, logs and `health` are masked anyway; use it before cutting a text."""


class ToolSource(ABC):
    """A list of tools that may change while the gateway runs.

    It is built anew at each start and reload. `__init__` does no I/O beyond reading local files, and raises
    `SettingsError` for whatever is wrong. Annotate `settings` with a type to claim a table in the settings file.
    """

    settings: Any
    label = "Tool source"
    """What stands before the name of a part in `chatspan status`."""

    def __init__(self, context: SourceContext) -> None:
        self.context = context
        self.settings = context.settings

    @classmethod
    def settings_type(cls) -> Any:
        """The type that `settings` is annotated with, or `None` if it takes no settings."""
        annotation = settings_annotation(cls)
        return None if annotation is Any else annotation

    @abstractmethod
    def tools(self, agent_id: str) -> Sequence[Tool]:
        """The tools that it has now. It is asked several times in each turn, so return a list that is ready."""

    def system_prompt(self, agent_id: str) -> str:
        """Text for the end of the agent's system prompt. It is read once, before `open`, so caches stay valid."""
        return ""

    async def open(self) -> None:
        """Connect. An exception stops the start or the reload. `close` may be called from another task."""
        return None

    async def close(self) -> None:
        """Let go of everything. It is also called when `open` has failed or was never reached."""
        return None

    def health(self) -> Mapping[str, str | None]:
        """What is wrong with each of its parts, by the part's name. `None` says that nothing is."""
        return {}

    async def check(self) -> Sequence[Finding]:
        """What `chatspan doctor` shows. It is called between `open` and `close`."""
        return [
            Finding("fault", f"{part}: {problem}") if problem else Finding("ok", f"{part} is connected.")
            for part, problem in self.health().items()
        ]

    def risks(self, agent_id: str, open_accounts: Sequence[str]) -> Iterable[Finding]:
        """Risky settings, for `chatspan doctor`. Through `open_accounts`, anyone can reach this agent."""
        return ()
