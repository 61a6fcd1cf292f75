"""Reading `chatspan.toml`, its `.env` and the environment into a `Config`."""

import io
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatspan.sdk import SettingsError, validate_settings

from .config import Config
from .redaction import Secrets

DEFAULT_FILE = Path("chatspan.toml")
MAX_FILE_BYTES = 1 << 20
_VARIABLE = re.compile(r"\$(\$?)\{\s*([A-Za-z_]\w*)\s*\}")
_BOT_TOKEN = re.compile(r"([A-Z]+)_BOT_TOKEN")


@dataclass(frozen=True)
class ConfigFile:
    """With no `path`, the settings come from the environment and a `.env` in `base_dir`."""

    path: Path | None
    base_dir: Path

    @classmethod
    def find(cls, given: Path | str | None = None) -> "ConfigFile":
        """The file that was named, or else `chatspan.toml` here if there is one."""
        path = Path(given or DEFAULT_FILE).expanduser().absolute()
        return cls(path if given or path.exists() else None, path.parent)

    def read(self, secrets: Secrets | None = None) -> Config:
        """`secrets` learns the values of variables that are named like secrets."""
        variables = self.variables()
        if self.path is None:
            return validate_settings(Config, _from_environment(variables))
        try:
            tables = tomllib.loads(read_text(self.path))
            return validate_settings(Config, _filled_in(tables, variables, secrets or Secrets(), ""))
        except tomllib.TOMLDecodeError as error:
            raise self.blame(
                f'it is not valid TOML: {error}. Text goes in straight quotes, as key = "value".'
            ) from None
        except RecursionError:
            raise self.blame("its tables or lists are nested too deeply.") from None
        except SettingsError as error:
            raise self.blame(str(error)) from None

    def blame(self, problems: str) -> SettingsError:
        prefix = f"{self.path.name}: " if self.path else ""
        return SettingsError("\n".join(prefix + line.removeprefix(prefix) for line in problems.splitlines()))

    def variables(self, *, environment: bool = True) -> dict[str, str]:
        """The environment, over the `.env`. An empty value counts as unset."""
        found: list[tuple[str, str | None]] = []
        if (dotenv := self.base_dir / ".env").is_file():
            from dotenv.parser import parse_stream

            for binding in parse_stream(io.StringIO(read_text(dotenv))):
                if binding.error:
                    raise SettingsError(
                        f".env: line {binding.original.line} is not NAME=value. Check its quotes."
                    )
                found.append((binding.key or "", binding.value))
        if environment:
            found += os.environ.items()
        return {name: value.strip() for name, value in found if value and value.strip()}


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{path.name}: it is larger than 1 MiB, which no settings file is.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{path.name}: {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SettingsError(f"{path.name}: it is not UTF-8 text. Save it again with that encoding.")
    return text


def _filled_in(value: Any, variables: Mapping[str, str], secrets: Secrets, key: str) -> Any:
    """Replace `${NAME}` within strings, so that a value can never change the file's structure."""
    if isinstance(value, dict):
        return {
            name: _filled_in(inner, variables, secrets, f"{key}.{name}".lstrip("."))
            for name, inner in value.items()
        }
    if isinstance(value, list):
        return [_filled_in(inner, variables, secrets, key) for inner in value]

    def look_up(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if name not in variables:
            raise SettingsError(
                f"{key}: the variable {name} is not set. Set it, or add {name}=... to the .env beside this file."
            )
        secrets.learn(variables[name], name)
        return variables[name]

    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


def _from_environment(variables: Mapping[str, str]) -> dict[str, Any]:
    """`NAME_BOT_TOKEN` turns on the installed adapter of that name."""
    tokens = {
        match[1].lower(): value for name, value in variables.items() if (match := _BOT_TOKEN.fullmatch(name))
    }
    channels: dict[str, Any] = {}
    if tokens:
        from importlib.metadata import entry_points

        installed = entry_points(group="chatspan.channels").names
        channels = {name: {"token": token} for name, token in tokens.items() if name in installed}
    settings: dict[str, Any] = {"channels": channels}
    if model := variables.get("CHATSPAN_MODEL"):
        given = {"base_url": variables.get("OPENAI_BASE_URL"), "api_key": variables.get("OPENAI_API_KEY")}
        if not any(given.values()):
            raise SettingsError(
                "CHATSPAN_MODEL is set, but no server is. Set OPENAI_API_KEY or OPENAI_BASE_URL."
            )
        settings["providers"] = {"default": {key: value for key, value in given.items() if value}}
        settings["agents"] = {"default": {"model": model}}
    return settings
