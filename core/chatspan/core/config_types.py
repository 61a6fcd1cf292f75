"""The kinds of value that settings take, each with its check."""

from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

P = TypeVar("P", str, Path)


def _known_zone(name: str) -> str:
    from .schedule.times import zone

    return zone(name).key


def _known_home(path: P) -> P:
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError('its "~" names no home folder; write "~/" for your own, or the whole path') from None
    return path


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _known_program_home(command: tuple[str, ...]) -> tuple[str, ...]:
    return (_known_home(command[0]), *command[1:])


Command = Annotated[
    tuple[str, ...], BeforeValidator(_as_list), Field(min_length=1), AfterValidator(_known_program_home)
]
Folder = Annotated[Path, AfterValidator(_known_home)]
TimeZone = Annotated[str, AfterValidator(_known_zone)]
TimeOfDay = Annotated[str, Field(pattern=r"^([01]?\d|2[0-3]):[0-5]\d$")]
Location = Annotated[str, AfterValidator(_known_home)]
"""A file's path or a URL."""
BudgetMs = Annotated[StrictInt, Field(ge=1, le=600_000)]
Port = Annotated[int, Field(ge=0, le=65535)]
