"""`chatspan init`: from a token to a bot that is ready to run. Nothing is written until all is checked."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import tomlkit
from pydantic import SecretStr

from chatspan.core.admin.doctor import without_owner
from chatspan.core.config.file import DEFAULT_FILE, ConfigFile
from chatspan.core.inbound.pairing import issue_owner_code
from chatspan.core.store import store_at
from chatspan.sdk import Channel, Finding, SettingsError

from .dialogue import NO_MODEL, Dialogue, variable_for
from .output import say, with_progress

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


def _keep_secret(source: ConfigFile, new: dict[str, str], wanted: str, value: str) -> str:
    """Add it to the new variables, and say how the settings refer to it. Someone else's variable stays as it is."""
    value = value.strip()
    name = wanted
    number = 1
    while source.variables().get(name, value) != value:
        number += 1
        name = f"{wanted}_{number}"
    if source.variables(environment=False).get(name) != value:
        new[name] = value
    return f"${{{name}}}"


def _dotenv_line(name: str, value: str) -> str:
    escaped = value.replace("\\", "\\\\").replace("'", "\\'")
    return f"{name}='{escaped}'\n"


def _save(source: ConfigFile, path: Path, settings: str, variables: Mapping[str, str]) -> None:
    """The `.env` is only added to, and is private before a secret enters it."""
    try:
        text = settings.encode()
        lines = "".join(_dotenv_line(*each) for each in variables.items()).encode()
        source.base_dir.mkdir(parents=True, exist_ok=True)
        if variables:
            dotenv = source.base_dir / ".env"
            dotenv.touch(0o600)
            dotenv.chmod(0o600)
            with dotenv.open("ab") as file:
                file.write(b"\n" + lines if file.tell() else lines)
        if path.exists():
            spare = Path(f"{path}.bak")
            while spare.exists():
                spare = Path(f"{spare}.bak")
            say(f"The old settings are now {path.rename(spare)}.")
        path.write_bytes(text)
    except UnicodeEncodeError:
        raise SettingsError("An answer or a variable is not UTF-8 text. Nothing was written.") from None
    except OSError as error:
        raise SettingsError(f"{error.filename} cannot be written: {error.strerror}.") from None
    say(f"\nWrote {path}{', and its secrets to the .env beside it' if variables else ''}.")


async def _owner_code(source: ConfigFile, channel: Channel) -> str | None:
    async with store_at(source.store(), source.base_dir, serving=False) as store:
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
    dialogue = Dialogue(source, asks=sys.stdin.isatty() and not no_input, checks=not no_check)
    kind = dialogue.platform(kind)
    given = flags["given"] | {key: flags[key] for key in ("token", "api_url") if flags[key]}
    with dialogue.secrets.kept_from_logs():
        channel, account, findings = dialogue.until_right(partial(dialogue.account, kind, given))
        model_flags = flags["base_url"], flags["api_key"], flags["model"]
        chosen = dialogue.until_right(partial(dialogue.model, *model_flags))

    variables: dict[str, str] = {}
    for key, value in account.items():
        if isinstance(getattr(channel.settings, key, None), SecretStr):
            account[key] = _keep_secret(source, variables, variable_for(kind, key), value)
    settings = _HEAD + _table(f"channels.{tomlkit.key(kind).as_string()}", account, _ACCOUNT_NOTES)
    if chosen:
        provider, name = chosen
        if "api_key" in provider:
            provider["api_key"] = _keep_secret(source, variables, "MODEL_API_KEY", provider["api_key"])
        settings += _table("providers.default", provider, {})
        settings += _table("agents.default", {"model": name}, _AGENT_NOTES)
    _save(source, source.path, settings, variables)

    option = f" --config {shlex.quote(path)}" if path else ""
    say(f"\nStart the bot:\n  chatspan run{option}")
    _say_how_to_reach_it(findings, with_progress("Creating the store", _owner_code(source, channel)))


def _say_how_to_reach_it(findings: Sequence[Finding], code: str | None) -> None:
    owner_link = next((each.owner_link for each in findings if each.owner_link), None)
    if code and owner_link:
        say(f"Then open this one-time link within a day, to become its owner:\n  {owner_link}{code}")
        return
    for link in filter(None, (finding.link for finding in findings)):
        say(f"Invite it, or open its chat:\n  {link}")
    if code:
        say(f"To become its owner, send it this one-time code within a day, in a direct message:\n  {code}")
