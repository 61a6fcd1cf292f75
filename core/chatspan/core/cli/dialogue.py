"""The questions of `chatspan init`. Each answer is checked as it is given."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from typing import Any, TypeVar

import click
from pydantic import SecretStr

from chatspan.core.admin.doctor import Check, attempt, check_account, check_model
from chatspan.core.app.adapters import build_channel
from chatspan.core.app.providers import load_provider
from chatspan.core.base.redaction import Secrets
from chatspan.core.config.file import ConfigFile
from chatspan.core.config.importing import import_entry_point
from chatspan.core.config.parsing import parse_provider
from chatspan.sdk import Channel, Finding, SettingsError
from chatspan.sdk.models import ModelError, ModelRequest, ProviderSettings

from .output import print_findings, say, with_progress

T = TypeVar("T")
NO_MODEL = "none"
MAX_LISTED = 40


class Dialogue:
    """Takes each answer from its flag, then from the environment, and asks only for the rest."""

    def __init__(self, source: ConfigFile, *, asks: bool, checks: bool) -> None:
        self.source = source
        self.asks = asks
        self.checks = checks
        self.variables = source.variables()
        self.secrets = Secrets()
        self._last_url: str | None = None
        self._has_asked = False

    def ask(self, question: str, flag: str, **how: Any) -> str:
        if not self.asks:
            raise SettingsError(f"{question}: pass {flag}, or run this in a terminal to be asked.")
        self._has_asked = True
        return str(click.prompt(question, **how)).strip()

    def until_right(self, step: Callable[[bool], T]) -> T:
        """`step` is told whether this is its first try, the only one to use flags and the environment."""
        first = True
        while True:
            self._has_asked = False
            try:
                return step(first)
            except SettingsError as error:
                if not (self.asks and (first or self._has_asked)):  # no answer can mend it
                    raise SettingsError(f"{self.secrets.scrub(str(error))}\nNothing was written.") from None
                say(f"{self.secrets.scrub(str(error))}\nTry again, or leave with Ctrl-C.")
                first = False

    def passes(self, check: Check, what: str) -> list[Finding]:
        """It has worked if anything is `ok`. What else it finds can be fixed afterwards."""
        if not self.checks:
            return []
        findings = with_progress(f"Checking {what}", attempt(check, self.secrets))
        print_findings(findings)
        if findings and all(finding.level != "ok" for finding in findings):
            raise SettingsError(f"The check of {what} has failed.")
        return findings

    def platform(self, given: str | None) -> str:
        choices = click.Choice(sorted(entry_points(group="chatspan.channels").names), case_sensitive=False)
        kind = (given or self.ask("Platform", "--channel", type=choices)).strip().lower()
        _adapter(kind)  # no later answer could mend an unknown one
        return kind

    def account(
        self, kind: str, given: Mapping[str, Any], first: bool
    ) -> tuple[Channel, dict[str, Any], list[Finding]]:
        table = dict(given)
        for key, field in _adapter(kind).settings_model().model_fields.items():
            if not field.is_required():
                continue
            known = first and (table.get(key) or self.variables.get(variable_for(kind, key)))
            flag = "--token" if key == "token" else f"--set {key}=..."
            if not known and self.asks and field.description:
                say(field.description)
            table[key] = known or self.ask(f"{kind} {key}", flag, hide_input=field.annotation is SecretStr)
        self.secrets.learn(table)
        channel = build_channel(kind, table, self.source.base_dir)
        self.secrets.learn(channel.settings)
        return channel, table, self.passes(partial(check_account, channel), f"the {kind} account")

    def model(
        self, url: str | None, key: str | None, name: str | None, first: bool
    ) -> tuple[dict[str, str], str] | None:
        """The provider's table and the model's name, unless the bot is to echo."""
        usual = self.variables.get("OPENAI_BASE_URL") or str(parse_provider("default", {}).base_url)
        if name == NO_MODEL or not (self.asks or url or key or name):
            return None
        if self.asks and not (first and (url or key)):
            question = f'Model server (OpenAI-compatible), or "{NO_MODEL}"'
            url = self._last_url = self.ask(question, "", default=self._last_url or url or usual)
        if url == NO_MODEL:
            return None
        table = {"base_url": (url or usual).strip().rstrip("/")}
        if not first:
            key = name = None
        elif not key and table["base_url"] == usual.rstrip("/"):  # it must not be shown to another server
            key = self.variables.get("OPENAI_API_KEY")
        if not key and self.asks:
            key = self.ask("API key (empty for none)", "", hide_input=True, default="", show_default=False)
        elif not (key or url or "OPENAI_BASE_URL" in self.variables):
            raise SettingsError("--model needs a server: pass --api-key or --base-url.")
        if key:
            table["api_key"] = key
        self.secrets.learn(table)
        settings = parse_provider("default", table)
        name = name or self._choose_model(settings)
        self.passes(
            partial(check_model, load_provider, "default", settings, ModelRequest(name, "", (), ())), "the model"
        )
        return table, name

    def _choose_model(self, settings: ProviderSettings) -> str:
        models = sorted(with_progress("Listing the models", _list_models(settings))) if self.checks else []
        for number, model in enumerate(models[:MAX_LISTED], 1):
            say(f"  {number:>2}. {model}")
        if len(models) > MAX_LISTED:
            say(f"  ...and {len(models) - MAX_LISTED} more, which you can choose by name.")
        only = models[0] if len(models) == 1 else None
        answer = only if only and not self.asks else self.ask("Model", "--model", default=only)
        return {str(number): model for number, model in enumerate(models, 1)}.get(answer, answer)


async def _list_models(settings: ProviderSettings) -> list[str]:
    provider = load_provider("default", settings.model_copy(update={"retries": 0, "timeout_seconds": 30}))
    try:
        return await provider.list_models()
    except ModelError as error:
        if error.status == 404:
            return []  # not every server has a list
        raise SettingsError(str(error)) from None
    finally:
        await provider.close()


def _adapter(kind: str) -> type[Channel]:
    adapter: type[Channel] = import_entry_point("chatspan.channels", kind, "--channel")
    return adapter


def variable_for(kind: str, key: str) -> str:
    return re.sub(r"\W", "_", f"{kind}_{'bot_token' if key == 'token' else key}").upper()
