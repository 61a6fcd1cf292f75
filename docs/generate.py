"""Writes the pages that come from the code. Run it after changing a setting, a hook or an event."""

import inspect
import json
import types
import typing
from pathlib import Path

import msgspec
import tomlkit
from pydantic import BaseModel, SecretStr

from chatspan.core.cli.schema import settings_schema
from chatspan.core.config.extensions import find_provider
from chatspan.core.config.importing import import_entry_point
from chatspan.core.config.parsing import config_model
from chatspan.sdk import ChannelSettings, Id, hooks

DOCS = Path(__file__).parent
ADAPTERS = ("telegram", "discord", "webhook", "terminal")
CONFIG = config_model(tool_sources=["mcp"], agent_tools=["exec"])
MARK = "<!-- The rest of this page is written by docs/generate.py. -->"
PLAIN = {str: "text", int: "whole number", float: "number", bool: "true or false", Path: "path", SecretStr: "secret"}
EVERY_ACCOUNT = (
    "The keys that every account takes. The table's name is the account's id, and also its adapter unless `type` "
    "names an installed one or `path` names its file."
)
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most"}


def table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def about(kind):
    return " ".join(inspect.cleandoc(vars(kind).get("__doc__") or "").split())


def parts_of(annotation):
    """Its origin and arguments, without `Annotated` and `None`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return parts_of(arguments[0])
    if origin in (typing.Union, types.UnionType):
        arguments = [each for each in arguments if each is not type(None)]
        return parts_of(arguments[0]) if len(arguments) == 1 else (typing.Union, arguments)
    return origin or annotation, arguments


def is_model(kind):
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def in_words(annotation):
    origin, arguments = parts_of(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{json.dumps(each)}`" for each in arguments)
    if origin is typing.Union:
        return " or ".join(map(in_words, arguments))
    if origin in (tuple, list):
        return "list of ids" if arguments[0] == Id else "list"
    if origin is dict:
        return "table"
    return "table" if is_model(origin) else PLAIN.get(origin, origin.__name__)


def setting_row(key, field):
    limits = [
        f"{words} {round(getattr(m, name), 3):,}"
        for m in field.metadata
        for name, words in BOUNDS.items()
        if hasattr(m, name)
    ]
    value = None if field.default_factory else field.default
    if field.is_required():
        default = "required"
    elif value in (None, (), {}):
        default = ""
    else:
        default = f"`{tomlkit.item(str(value) if isinstance(value, Path) else value).as_string()}`"
    return [f"`{key}`", ", ".join([in_words(field.annotation), *limits]), default, field.description or ""]


def settings_sections(model, path, title=None, beyond=None):
    """The model's table, and then those of the models within it. `beyond` has keys that were listed already."""
    fields = {
        key: field
        for key, field in model.model_fields.items()
        if not (beyond and key in beyond.model_fields and beyond.model_fields[key].default == field.default)
    }
    rows = [setting_row(key, field) for key, field in fields.items()]
    summary = EVERY_ACCOUNT if model is ChannelSettings else about(model)
    pieces = [f"## {title or f'`[{path}]`'}\n", summary and f"{summary}\n"]
    yield "\n".join(filter(None, [*pieces, table(["Key", "Type", "Default", "Meaning"], rows)]))
    for key, field in fields.items():
        inner, (origin, arguments) = f"{path}.{key}".lstrip("."), parts_of(field.annotation)
        if inner == "channels":
            yield from account_sections()
        elif inner == "providers":
            yield from settings_sections(find_provider("chat", "api").settings_model(), "providers.*")
        elif is_model(origin):
            yield from settings_sections(origin, inner)
        elif origin is dict and is_model(arguments[1]):
            yield from settings_sections(arguments[1], f"{inner}.*")
        elif origin in (tuple, list) and is_model(arguments[0]):
            yield from settings_sections(arguments[0], inner, f"`[[{inner}]]`")


def account_sections():
    yield from settings_sections(ChannelSettings, "channels.*")
    for name in ADAPTERS:
        model = import_entry_point("chatspan.channels", name, name).settings_model()
        yield from settings_sections(model, f"channels.{name}", beyond=ChannelSettings)


def in_python(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return in_python(arguments[0])
    if origin is typing.Literal:
        return " | ".join(map(json.dumps, arguments))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(in_python, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(in_python, arguments))}]"
    return {type(None): "None", ...: "..."}.get(annotation) or annotation.__name__


def records_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from records_in(inner)


def link(kind):
    return f"[`{kind.__name__}`](#{kind.__name__.lower()})" if kind is not dict else "`dict[str, str]`"


def hook_row(hook):
    results = [f"changed {' or '.join(f'`{name}`' for name in hook.changeable)}"] * bool(hook.changeable)
    traits = {
        "guard": hook.guard,
        "reads the conversation": hook.conversation,
        "adds to prompts": hook.injects,
        "holds previews": hook.holds_stream,
        "background": hook.background,
    }
    notes = [hook.kind, f"{hook.budget_ms // 1000} s", *(name for name, holds in traits.items() if holds)]
    returns = ", ".join([*results, *map(link, hook.verdicts)])
    return [f"`{hook.name}`", hook.summary, link(hook.event), returns, ", ".join(notes)]


def record_section(record):
    rows = []
    for field in msgspec.structs.fields(record):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        shown = "" if field.required else f"`{default!r}`".replace("'", '"')
        rows.append([f"`{field.name}`", f"`{in_python(field.type)}`", shown])
    pieces = [f"### {record.__name__}\n", about(record) and f"{about(record)}\n"]
    return "\n".join(filter(None, [*pieces, table(["Field", "Type", "Default"], rows)]))


def hook_sections():
    catalog = hooks.CATALOG.values()
    yield "## The hooks\n"
    yield table(["Hook", "What it is for", "Event", "May return", "Kind, budget, traits"], map(hook_row, catalog))
    yield "## Events, results and what they hold\n\nEach is imported from `chatspan.sdk`.\n"
    records = [kind for hook in catalog for each in (hook.event, *hook.verdicts) for kind in records_in(each)]
    for record in records:  # it grows meanwhile
        inner = (kind for field in msgspec.structs.fields(record) for kind in records_in(field.type))
        records += [kind for kind in inner if kind not in records]
    yield from map(record_section, sorted(set(records), key=lambda record: record.__name__))


def below_mark(name, sections):
    head = (DOCS / name).read_text(encoding="utf-8").partition(MARK)[0]
    return "\n".join([f"{head}{MARK}\n", *sections])


def pages():
    """What each generated file should hold."""
    return {
        "settings.md": below_mark("settings.md", settings_sections(CONFIG, "", "The top level")),
        "hooks.md": below_mark("hooks.md", hook_sections()),
        "chatspan.schema.json": json.dumps(settings_schema(CONFIG, sorted(ADAPTERS), ["chat"]), indent=2) + "\n",
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text, encoding="utf-8")
