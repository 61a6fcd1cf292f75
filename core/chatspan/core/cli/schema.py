"""`chatspan schema`."""

from collections.abc import Iterable
from typing import Any

import click
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from chatspan.core.config import Config
from chatspan.core.config.extensions import AGENT_TOOLS, PROVIDERS, TOOL_SOURCES, find_provider, installed_names
from chatspan.core.config.importing import import_entry_point
from chatspan.core.config.parsing import config_model
from chatspan.sdk import ChannelSettings
from chatspan.sdk.models import ProviderSettings

from .output import print_json

_VARIABLE = {"type": "string", "pattern": r"\$\{"}


def settings_schema(config: type[Config], adapters: Iterable[str], apis: Iterable[str]) -> dict[str, Any]:
    """The JSON Schema of `chatspan.toml`. An account is judged by its adapter, if that is one of these."""
    models = {name: import_entry_point("chatspan.channels", name, name).settings_model() for name in adapters}
    providers = {api: find_provider(api, api).settings_model() for api in apis}
    inputs = [(model, "validation") for model in (config, ChannelSettings, *models.values(), *providers.values())]
    refs, whole = models_json_schema(inputs, schema_generator=_AsTyped)  # type: ignore[arg-type]
    tables = whole["$defs"]
    root = tables.pop("Config")
    by_name = {}
    by_type = []
    for name, model in models.items():
        ref = refs[model, "validation"]
        tables[ref["$ref"].rpartition("/")[2]]["properties"]["type"] = {"type": "string"}
        is_own = {"not": {"required": ["path"]}}
        by_type.append({"if": is_own | {"required": ["type"], "properties": {"type": {"const": name}}}, "then": ref})
        by_name[name] = {"if": is_own | {"properties": {"type": {"const": name}}}, "then": ref}
    any_account = {"type": "object", "allOf": by_type or [{}]}
    root["properties"]["channels"] |= {"properties": by_name, "patternProperties": {"": any_account}}
    by_api = []
    for api, provider_model in providers.items():
        chosen: dict[str, Any] = {"properties": {"api": {"const": api}}}
        if api != ProviderSettings.model_fields["api"].default:
            chosen["required"] = ["api"]
        by_api.append({"if": chosen, "then": refs[provider_model, "validation"]})
    root["properties"]["providers"]["additionalProperties"] = {"type": "object", "allOf": by_api or [{}]}
    return {"$schema": GenerateJsonSchema.schema_dialect, **root, "title": "chatspan.toml", "$defs": tables}


class _AsTyped(GenerateJsonSchema):
    """Describes the file as it is typed, before ids become text and variables are filled in."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        inner = super().function_before_schema(schema)
        if schema["function"]["function"].__name__ == "_as_id":
            return {"type": ["string", "integer"]}
        return {"anyOf": [inner, {"type": "string"}]} if inner.get("type") == "array" else inner

    def model_field_schema(self, schema: Any) -> dict[str, Any]:
        field = super().model_field_schema(schema)
        if field.get("type") in ("integer", "number", "boolean") or "enum" in field:
            kept = {"default": field.pop("default")} if "default" in field else {}
            return {"anyOf": [field, _VARIABLE], **kept}
        return field

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@click.command()
def schema() -> None:
    """Print the JSON Schema of chatspan.toml, with the keys of every installed adapter, provider and tool."""
    config = config_model(installed_names(TOOL_SOURCES), installed_names(AGENT_TOOLS))
    adapters = sorted(installed_names("chatspan.channels"))
    print_json(settings_schema(config, adapters, sorted(installed_names(PROVIDERS))))
