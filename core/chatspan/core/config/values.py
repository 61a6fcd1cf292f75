"""The kinds of value that settings take, each with its check."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, ValidationError, WrapValidator

from chatspan.sdk._due_times import zone

P = TypeVar("P", str, Path)


def _explained(advice: str) -> WrapValidator:
    """In place of pydantic's message, which quotes the pattern."""

    def check(value: object, validate: Callable[[object], str]) -> str:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(check)


def _known_zone(name: str) -> str:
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
TimeOfDay = Annotated[
    str, Field(pattern=r"^([01]?\d|2[0-3]):[0-5]\d$"), _explained('write a time from "00:00" to "23:59", in quotes')
]
JobId = Annotated[str, Field(pattern=r"^[\w-]{1,64}$"), _explained("a job's id has up to 64 letters, digits, - and _")]
Location = Annotated[str, AfterValidator(_known_home)]
"""A file's path or a URL."""
BudgetMs = Annotated[StrictInt, Field(ge=1, le=600_000)]
Port = Annotated[int, Field(ge=0, le=65535)]
