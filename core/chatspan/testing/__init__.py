"""Test tools for plugins, adapters and bots. Each is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .conformance import CHECKS, Driver, Extras, NotApplicable, run_check
    from .discord import FakeDiscord
    from .harness import Harness, MemoryChannel
    from .model import Failure, FakeModel, Held, ToolUse
    from .telegram import FakeTelegram

__all__ = [
    "CHECKS",
    "Driver",
    "Extras",
    "Failure",
    "FakeDiscord",
    "FakeModel",
    "FakeTelegram",
    "Harness",
    "Held",
    "MemoryChannel",
    "NotApplicable",
    "ToolUse",
    "run_check",
]

_HOMES = (
    ("conformance", ("CHECKS", "Driver", "Extras", "NotApplicable", "run_check")),
    ("discord", ("FakeDiscord",)),
    ("harness", ("Harness", "MemoryChannel")),
    ("model", ("Failure", "FakeModel", "Held", "ToolUse")),
    ("telegram", ("FakeTelegram",)),
)

if not TYPE_CHECKING:  # hidden, so that a misspelt name stays a type error

    def __getattr__(name: str) -> object:
        for module, names in _HOMES:
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
