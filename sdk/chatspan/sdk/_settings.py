"""Settings that every account has, and the base for all other settings."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError

from ._errors import SettingsError

M = TypeVar("M", bound=BaseModel)


def _as_id(value: object) -> object:
    if isinstance(value, float):
        raise ValueError("an id with a decimal point or exponent has lost digits; write it in quotes")
    if isinstance(value, str):
        return value.strip()
    return str(value) if type(value) is int else value


def _trimmed(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _as_base_url(value: object) -> object:
    if isinstance(value, str):
        value = value.strip().rstrip("/")
        if not value.lower().startswith(("http://", "https://", "ws://", "wss://")):
            raise ValueError("a URL starts with its scheme, such as https://")
        try:
            parts = urlsplit(value)
            host = parts.hostname
            _ = parts.port  # Reading the port is what checks it.
        except ValueError:  # Its message may quote a password.
            host = None
        if not host:
            raise ValueError("its host or port is malformed; a URL reads like https://host:8080/path")
    return value


Id = Annotated[str, BeforeValidator(_as_id), Field(min_length=1)]
"""A platform's id, typed as a string or a whole number."""
Secret = Annotated[SecretStr, BeforeValidator(_trimmed)]
"""A token or key. The gateway scrubs its value from logs and errors."""
BaseUrl = Annotated[str, BeforeValidator(_as_base_url)]
"""A URL without its last slash."""


class Settings(BaseModel):
    """A frozen table of settings. An unknown key is an error, and an error never shows a value."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)


class Rule(Settings):
    """What differs in one server, category, chat or thread. An unset key falls through to the wider place."""

    allow: bool | None = Field(default=None, description="Admit this place, or shut it although a wider one is open.")
    allow_senders: tuple[Id, ...] | None = Field(default=None, description="Admit only these senders here.")
    allow_roles: tuple[Id, ...] | None = Field(default=None, description="Admit only holders of these roles here.")
    require_mention: bool | None = Field(default=None, description="Overrides the account's `require_mention`.")
    members_may_reset: bool | None = Field(default=None, description="Overrides the account's `members_may_reset`.")


class ChannelSettings(Settings):
    """The keys that every account takes. Subclass it to add an adapter's own."""

    owners: tuple[Id, ...] = Field(default=(), description="Senders who may use owner commands and approve tools.")
    dm_policy: Literal["pairing", "allowlist", "open"] = Field(
        default="pairing", description="Who may write directly: paired and listed senders, only listed ones, or all."
    )
    allow_senders: tuple[Id, ...] = Field(default=(), description="Senders who may write directly.")
    group_policy: Literal["allowlist", "open"] = Field(
        default="allowlist", description="Which groups are admitted: the listed ones, or all."
    )
    allow_chats: tuple[Id, ...] = Field(
        default=(), description="Groups, channels, categories or servers that are admitted, with their members."
    )
    rules: dict[Id, Rule] = Field(
        default={}, description='Rules by the id of a server, category or chat, or by "chat/thread".'
    )
    require_mention: bool = Field(default=True, description="In groups, answer only what is addressed to the bot.")
    members_may_reset: bool = Field(
        default=False, description="In a shared chat, let everyone use /new and /reset, not only owners and its admins."
    )
    overhear: int = Field(
        default=20, ge=0, le=200, description="How many recent unaddressed group messages the agent is given."
    )
    allow_bots: bool = Field(default=False, description="Treat other bots like any other sender.")
    max_bot_turns: int = Field(default=5, ge=1, description="Turns in a row that bots may start in one chat.")
    messages_per_minute: int | None = Field(
        default=None, ge=0, description="Per sender, owners aside. 30 when a policy is open, else none; 0 is none."
    )
    tokens_per_day: int = Field(default=0, ge=0, description="Model tokens per sender and UTC day; 0 is no limit.")
    streaming: bool = Field(default=True, description="Show a reply while it is being written.")
    typing: bool = Field(default=True, description="Show that the bot is at work.")
    rate_limit: bool = Field(default=True, description="Pace sends under the platform's limits.")
    tables: Literal["code", "list"] = Field(default="code", description="How a Markdown table is shown.")
    resend_unknown: bool = Field(
        default=True, description="Repeat a send that may have arrived. Off, it becomes a dead letter instead."
    )
    max_download_mb: float = Field(default=20, gt=0, description="The largest attachment that is downloaded.")


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name most like this one, or else lists them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1, cutoff=0.5):
        return f'Did you mean "{close[0]}"?'
    return f"Known: {', '.join(names) or 'none'}."


def validate_settings(model: type[M], values: Mapping[str, Any], where: str = "") -> M:
    """Build the model, or raise a `SettingsError` with one line for each wrong key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = [_explain(details, model, where) for details in error.errors()]
        raise SettingsError("\n".join(lines)) from None


def _explain(details: Mapping[str, Any], model: type[BaseModel], where: str) -> str:
    """One of pydantic's errors, in the terms of a TOML file and without the value."""
    path = [str(step) for step in details["loc"]]
    key = ".".join(filter(None, [where, *path]))
    match details["type"]:
        case "extra_forbidden":
            problem = f"unknown key. {nearest(path[-1], _keys_at(model, path[:-1]))}"
        case "missing":
            problem = "is missing; add it."
        case "model_type" | "dict_type":
            problem = f"should be a table, headed [{key}]"
        case "tuple_type" if isinstance(details["input"], dict):
            problem = f"should be a list; a list of tables heads each one with [[{key}]]"
        case "tuple_type":
            problem = 'should be a list, such as ["one", "two"]'
        case _:
            problem = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key}: {problem}" if key else problem


def _keys_at(model: type[BaseModel], path: list[str]) -> Iterable[str]:
    """The keys of the table at this path. A step that is no field is a name or an index, and is passed over."""
    for step in path:
        if field := model.model_fields.get(step):
            model = _model_in(field.annotation) or model
    return model.model_fields


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """The first model within an annotation such as `dict[str, Rule]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
