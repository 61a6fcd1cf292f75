"""`chatspan init`: from a token to a bot that is ready to run. Nothing is written until all is checked."""

import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import click
import tomlkit

from chatspan.core.admin.doctor import Check, attempt, check_account, check_model, without_owner
from chatspan.core.agent.models.provider import Provider
from chatspan.core.agent.models.request import ModelError, ModelRequest
from chatspan.core.config import ProviderSettings
from chatspan.core.inbound.pairing import issue_owner_code
from chatspan.core.loading.adapters import build_channel
from chatspan.core.loading.config_file import DEFAULT_FILE, ConfigFile
from chatspan.core.plugins.importing import import_entry_point
from chatspan.core.store import store_at
from chatspan.core.telemetry.redaction import Secrets
from chatspan.sdk import Channel, Finding, SettingsError, validate_settings

from .doctor import show, wait_for
from .output import say

T = TypeVar("T")
NO_MODEL = "none"
MAX_LISTED = 40
_FILE = click.Path(dir_okay=False)

_HEAD = """\
# chatspan's settings. Check them with `chatspan doctor`; `chatspan schema` describes every key.
# A value such as "${NAME}" comes from the environment, or from the .env beside this file.
"""
_ACCOUNT_NOTES = {
    "owners": ('["42"]', "more owners, by id; /whoami shows yours"),
    "dm_policy": ('"pairing"', 'strangers need your approval; or "allowlist", "open"'),
    "allow_chats": ("[]", "admitted groups; or send /allow in one"),
    "require_mention": ("true", "in groups, answer only when addressed"),
}
_AGENT_NOTES = {
    "system_prompt": ('"You are a helpful assistant."', "the model's standing orders"),
    "queue": ('"collect"', 'for messages that arrive mid-turn; or "followup", "steer", "interrupt"'),
    "tools": ('["read_file", "write_file"]', "built-in tools are off until they are listed"),
}


class _Dialogue:
    """Takes each answer from its flag, then from the environment, and asks only for the rest."""

    def __init__(self, source: ConfigFile, *, asks: bool, checks: bool) -> None:
        self.source, self.asks, self.checks = source, asks, checks
        self.variables, self.secrets = source.variables(), Secrets()
        self.new_variables: dict[str, str] = {}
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
        show(findings := wait_for(attempt(check, self.secrets), f"Checking {what}"))
        if findings and all(finding.level != "ok" for finding in findings):
            raise SettingsError(f"The check of {what} has failed.")
        return findings

    def account(
        self, kind: str, given: Mapping[str, Any], first: bool
    ) -> tuple[Channel, dict[str, Any], list[Finding]]:
        table = dict(given)
        fields = _adapter(kind).settings_model().model_fields
        for key in (key for key, field in fields.items() if field.is_required()):
            known = first and (table.get(key) or self.variables.get(_variable(kind, key)))
            flag = "--token" if key == "token" else f"--set {key}=..."
            if not known and self.asks and fields[key].description:
                say(fields[key].description or "")
            table[key] = known or self.ask(f"{kind} {key}", flag, hide_input=_is_secret(kind, key))
        self.secrets.learn(table)
        channel = build_channel(kind, table, self.source.base_dir)
        self.secrets.learn(channel.settings)
        return channel, table, self.passes(partial(check_account, channel), f"the {kind} account")

    def model(
        self, url: str | None, key: str | None, name: str | None, first: bool
    ) -> tuple[dict[str, str], str] | None:
        usual = self.variables.get("OPENAI_BASE_URL") or ProviderSettings().base_url
        usual_key = self.variables.get("OPENAI_API_KEY")
        if name == NO_MODEL or not (self.asks or url or key or name):
            return None
        if self.asks and not (first and (url or key)):
            question = f'Model server (OpenAI-compatible), or "{NO_MODEL}"'
            url = self._last_url = self.ask(question, "", default=self._last_url or url or usual)
        if url == NO_MODEL:
            return None
        table = {"base_url": (url or usual).strip().rstrip("/")}
        # The environment's key is for the environment's server, and must not be shown to another.
        key = (key or (usual_key if table["base_url"] == usual.rstrip("/") else None)) if first else None
        if not key and self.asks:
            key = self.ask("API key (empty for none)", "", hide_input=True, default="", show_default=False)
        elif not (key or url or "OPENAI_BASE_URL" in self.variables):
            raise SettingsError("--model needs a server: pass --api-key or --base-url.")
        table |= {"api_key": key} if key else {}
        self.secrets.learn(table)
        settings = validate_settings(ProviderSettings, table, "providers.default")
        name = name if first and name else self._choose_model(settings)
        self.passes(partial(check_model, "default", settings, ModelRequest(name, "", (), ())), "the model")
        return table, name

    def keep_secret(self, wanted: str, value: str) -> str:
        """How the settings refer to it. A variable that holds another value is someone else's, and stays."""
        name, number, value = wanted, 1, value.strip()
        while self.variables.get(name, value) != value:
            name = f"{wanted}_{(number := number + 1)}"
        if self.source.variables(environment=False).get(name) != value:
            self.new_variables[name] = value
        return f"${{{name}}}"

    def _choose_model(self, settings: ProviderSettings) -> str:
        models = sorted(wait_for(_list_models(settings), "Listing the models")) if self.checks else []
        for number, model in enumerate(models[:MAX_LISTED], 1):
            say(f"  {number:>2}. {model}")
        if len(models) > MAX_LISTED:
            say(f"  ...and {len(models) - MAX_LISTED} more, which you can choose by name.")
        only = models[0] if len(models) == 1 else None
        answer = only if only and not self.asks else self.ask("Model", "--model", default=only)
        return {str(number): model for number, model in enumerate(models, 1)}.get(answer, answer)


async def _list_models(settings: ProviderSettings) -> list[str]:
    provider = Provider("default", settings.model_copy(update={"retries": 0, "timeout_seconds": 30}))
    try:
        return await provider.list_models()
    except ModelError as error:
        if "HTTP 404" in str(error):
            return []  # not every server has a list
        raise SettingsError(str(error)) from None
    finally:
        await provider.close()


def _adapter(kind: str) -> type[Channel]:
    adapter: type[Channel] = import_entry_point("chatspan.channels", kind, "--channel")
    return adapter


def _is_secret(kind: str, key: str) -> bool:
    return "SecretStr" in str(_adapter(kind).settings_model().model_fields[key].annotation)


def _variable(kind: str, key: str) -> str:
    return re.sub(r"\W", "_", f"{kind}_{'bot_token' if key == 'token' else key}").upper()


def _table(name: str, values: Mapping[str, Any], notes: Mapping[str, tuple[str, str]]) -> str:
    hints = (f"# {key} = {value}  # {note}\n" for key, (value, note) in notes.items() if key not in values)
    return f"\n[{name}]\n{tomlkit.dumps(values)}{''.join(hints)}"


def _parse_settings(ctx: click.Context, param: click.Parameter, pairs: Sequence[str]) -> dict[str, Any]:
    """A list is written as in TOML. Anything else may stay text, which the settings' model converts."""
    found = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        try:
            if not equals:
                raise ValueError
            found[key] = tomlkit.value(value).unwrap() if value.startswith("[") else value
        except ValueError:
            raise click.BadParameter('write it as key=value, or as key=["one", "two"]') from None
    return found


def _save(source: ConfigFile, path: Path, settings: str, variables: Mapping[str, str]) -> None:
    """The `.env` is only added to, and is private before a secret enters it."""
    try:
        source.base_dir.mkdir(parents=True, exist_ok=True)
        if variables:
            (dotenv := source.base_dir / ".env").touch(0o600)
            dotenv.chmod(0o600)
            quoted = {name: re.sub(r"['\\]", r"\\\g<0>", value) for name, value in variables.items()}
            with dotenv.open("a", encoding="utf-8") as file:
                file.write("\n" * bool(file.tell()) + "".join(f"{k}='{v}'\n" for k, v in quoted.items()))
        if path.exists():
            spare = Path(f"{path}.bak")
            while spare.exists():
                spare = Path(f"{spare}.bak")
            say(f"The old settings are now {path.rename(spare)}.")
        path.write_text(settings, encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"{error.filename} cannot be written: {error.strerror}.") from None
    say(f"\nWrote {path}{', and its secrets to the .env beside it' if variables else ''}.")


async def _owner_code(source: ConfigFile, channel: Channel) -> str | None:
    async with store_at(source.read().store, source.base_dir, serving=False) as store:
        needs_one = await without_owner(store, [channel])
        return await issue_owner_code(store, channel.account_id) if needs_one else None


@click.command()
@click.option("--channel", "kind", metavar="NAME", help="The platform: the name of an installed adapter.")
@click.option("--token", help="The bot's token. By default NAME_BOT_TOKEN, which no process list shows.")
@click.option("--api-url", help="The platform's API, if it is not the usual one.")
@click.option("--set", "given", multiple=True, callback=_parse_settings, help="An account's KEY=VALUE.")
@click.option("--base-url", help="An OpenAI-compatible server. By default OPENAI_BASE_URL, or OpenAI.")
@click.option("--api-key", help="Its key. For the default server, by default OPENAI_API_KEY.")
@click.option("--model", envvar="CHATSPAN_MODEL", help=f'The model, or "{NO_MODEL}" for a bot that echoes.')
@click.option("--config", "-c", "path", type=_FILE, envvar="CHATSPAN_CONFIG", help="The file to write.")
@click.option("--force", is_flag=True, help="Replace that file, keeping the old one as .bak.")
@click.option("--no-input", is_flag=True, help="Ask nothing, even in a terminal.")
@click.option("--no-check", is_flag=True, help="Connect to nothing.")
def init(kind: str | None, path: str | None, force: bool, no_input: bool, no_check: bool, **flags: Any) -> None:
    """Set up a bot: check its token and its model, and write chatspan.toml and a private .env."""
    source = ConfigFile.find(path or DEFAULT_FILE)
    assert source.path
    if source.path.exists() and not force:
        raise SettingsError(f"{source.path} exists already. Edit it, or pass --force to replace it.")
    dialogue = _Dialogue(source, asks=sys.stdin.isatty() and not no_input, checks=not no_check)
    choices = click.Choice(sorted(entry_points(group="chatspan.channels").names), case_sensitive=False)
    kind = (kind or dialogue.ask("Platform", "--channel", type=choices)).strip().lower()
    _adapter(kind)
    given = flags["given"] | {key: flags[key] for key in ("token", "api_url") if flags[key]}
    with dialogue.secrets.kept_from_logs():
        channel, account, findings = dialogue.until_right(partial(dialogue.account, kind, given))
        model_flags = flags["base_url"], flags["api_key"], flags["model"]
        chosen = dialogue.until_right(partial(dialogue.model, *model_flags))

    for key in [key for key in account if _is_secret(kind, key)]:
        account[key] = dialogue.keep_secret(_variable(kind, key), account[key])
    settings = _HEAD + _table(f"channels.{tomlkit.key(kind).as_string()}", account, _ACCOUNT_NOTES)
    if chosen:
        provider, name = chosen
        if "api_key" in provider:
            provider["api_key"] = dialogue.keep_secret("MODEL_API_KEY", provider["api_key"])
        settings += _table("providers.default", provider, {})
        settings += _table("agents.default", {"model": name}, _AGENT_NOTES)
    _save(source, source.path, settings, dialogue.new_variables)

    say(f"\nStart the bot:\n  chatspan run{f' --config {shlex.quote(path)}' if path else ''}")
    code = wait_for(_owner_code(source, channel), "Creating the store")
    owner_link = code and next((each.owner_link for each in findings if each.owner_link), None)
    if code and owner_link:
        say(f"Then open this one-time link within a day, to become its owner:\n  {owner_link}{code}")
        return
    for link in filter(None, (finding.link for finding in findings)):
        say(f"Invite it, or open its chat:\n  {link}")
    if code:
        say(f"To become its owner, send it this one-time code within a day, in a direct message:\n  {code}")
