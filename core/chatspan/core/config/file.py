"""Reading `chatspan.toml`, its `.env` and the environment into a `Config`."""

import io
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatspan.core.base.redaction import Secrets
from chatspan.sdk import SettingsError
from chatspan.sdk._text_files import read_text

from .models import Config
from .parsing import parse_config

DEFAULT_FILE = Path("chatspan.toml")
_VARIABLE = re.compile(r"\$(\$?)\{\s*([A-Za-z_]\w*)\s*\}")
"""`${NAME}`, or `$${NAME}` for that very text."""
_SHELL_VARIABLE = re.compile(r"^\$([A-Z][A-Z0-9_]*_(?:TOKEN|KEY|SECRET|URL))$|(?<!\$)\$\{([A-Z][A-Z0-9_]*):[-?=]")
"""What a shell would fill in and chatspan does not: `$NAME` and `${NAME:-default}`."""
_BOT_TOKEN = re.compile(r"([A-Z]+)_BOT_TOKEN")
_TOKEN_KEY = re.compile(r"^channels\.(\w+)\.token:", re.MULTILINE)
_CURLY_QUOTES = "“”„‘’«»"
_COMMON_MISTAKES = (
    (r"^\s*(```|~~~)", "Remove the ``` lines that came along when it was copied."),
    ("[\xa0\u2000-\u200b\u202f\u3000\ufeff]", "It holds an invisible or non-breaking space; type the line anew."),
    (f"[{_CURLY_QUOTES}]", 'It holds curly quotes; use straight ones, as in "value".'),
    (
        r'"[A-Za-z]:\\|"\.*\w*\\',
        "A backslash in double quotes is an escape; write the path with / or in 'single quotes'.",
    ),
    (r"=\s*(True|False|TRUE|FALSE|yes|no|on|off)\s*$", "Write true or false, in lower case."),
)
"""What is often wrong with a line that cannot be parsed, and the fix."""


@dataclass(frozen=True)
class ConfigFile:
    """Where the settings are read from. With no `path`, they come from the environment and a `.env` in `base_dir`."""

    path: Path | None
    base_dir: Path

    @classmethod
    def find(cls, given: Path | str | None = None) -> "ConfigFile":
        """The file that was named, or else `chatspan.toml` here if there is one."""
        path = Path(os.path.expanduser(given or DEFAULT_FILE)).absolute()
        return cls(path if given or path.exists() else None, path.parent)

    def store(self) -> str:
        """Read only the `store` key, so that a gateway can be looked at without its variables, or amid an edit."""
        return (self.read(only="store") if self.path else Config()).store

    def read(self, secrets: Secrets | None = None, *, only: str = "") -> Config:
        """Read the settings, or `only` one key. `secrets` learns the variables that are named like secrets."""
        variables = self.variables()
        secrets = secrets or Secrets()
        try:
            if self.path is None:
                return parse_config(_from_environment(variables))
            tables = {key: value for key, value in _parsed(read_text(self.path)).items() if only in ("", key)}
            return parse_config(_filled_in(tables, variables, secrets, ""))
        except RecursionError:
            raise self.blame("its tables or lists are nested too deeply.") from None
        except SettingsError as error:
            raise self.blame(secrets.scrub(str(error))) from None

    def blame(self, problems: str) -> SettingsError:
        """Name the file on each line, or without a file, the variable that stands for the key."""
        if self.path is None:
            problems = problems.replace("providers.default.base_url:", "OPENAI_BASE_URL:")
            return SettingsError(_TOKEN_KEY.sub(lambda found: f"{found[1].upper()}_BOT_TOKEN:", problems))
        prefix = f"{self.path.name}: "
        return SettingsError("\n".join(prefix + line.removeprefix(prefix) for line in problems.splitlines()))

    def variables(self, *, environment: bool = True) -> dict[str, str]:
        """The environment, over the `.env`. An empty value counts as unset."""
        found: list[tuple[str, str | None]] = []
        if (dotenv := self.base_dir / ".env").is_file():
            from dotenv.parser import parse_stream

            for binding in parse_stream(io.StringIO(read_text(dotenv))):
                if binding.error or (binding.value or "").startswith(tuple(_CURLY_QUOTES)):
                    text, line = binding.original
                    line += text.count("\n", 0, len(text) - len(text.lstrip()))  # It includes blank lines before it.
                    raise SettingsError(f".env: line {line} is not NAME=value. {_advice(text, 'Check its quotes.')}")
                found.append((binding.key or "", binding.value))
        if environment:
            found += os.environ.items()
        return {name: value.strip() for name, value in found if value and value.strip()}


def _parsed(text: str) -> dict[str, Any]:
    """An error names the line and its key, but does not show the line, which may hold a secret."""
    try:
        return tomllib.loads(text)
    except ValueError as error:
        position = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(position[1]) - 1] if position else text.rstrip().rpartition("\n")[2]
        key = re.match(r"\s*([a-z_.]+)\s*[=:]", line)
        repeated = re.search("overwrite|twice", str(error))
        usual = "It is given twice; keep one." if repeated else 'Text goes in straight quotes, as key = "value".'
        where = f"{key[1]}: " if key else ""
        raise SettingsError(f"{where}it is not valid TOML: {error}. {_advice(line, usual)}") from None


def _advice(line: str, usual: str) -> str:
    return next((advice for pattern, advice in _COMMON_MISTAKES if re.search(pattern, line)), usual)


def _filled_in(value: Any, variables: Mapping[str, str], secrets: Secrets, key: str) -> Any:
    """Replace `${NAME}` within strings, so that a value can never change the file's structure."""
    if isinstance(value, dict):
        return {
            name: _filled_in(inner, variables, secrets, f"{key}.{name}".lstrip(".")) for name, inner in value.items()
        }
    if isinstance(value, list):
        return [_filled_in(inner, variables, secrets, key) for inner in value]
    if isinstance(value, str) and (mistake := _SHELL_VARIABLE.search(value)):
        meant = mistake[1] or mistake[2]
        raise SettingsError(f"{key}: write the variable as ${{{meant}}}, in braces and with no default.")

    def look_up(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if name not in variables:
            raise SettingsError(
                f"{key}: the variable {name} is not set. Set it, or add {name}=... to the .env beside this file."
            )
        secrets.learn_variable(name, variables[name])
        return variables[name]

    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


def _from_environment(variables: Mapping[str, str]) -> dict[str, Any]:
    """`NAME_BOT_TOKEN` turns on the installed adapter of that name."""
    tokens = {match[1].lower(): value for name, value in variables.items() if (match := _BOT_TOKEN.fullmatch(name))}
    channels: dict[str, Any] = {}
    if tokens:
        from importlib.metadata import entry_points

        installed = entry_points(group="chatspan.channels").names
        channels = {name: {"token": token} for name, token in tokens.items() if name in installed}
    settings: dict[str, Any] = {"channels": channels}
    if model := variables.get("CHATSPAN_MODEL"):
        given = {"base_url": variables.get("OPENAI_BASE_URL"), "api_key": variables.get("OPENAI_API_KEY")}
        if not any(given.values()):
            raise SettingsError("CHATSPAN_MODEL is set, but no server is. Set OPENAI_API_KEY or OPENAI_BASE_URL.")
        settings["providers"] = {"default": {key: value for key, value in given.items() if value}}
        settings["agents"] = {"default": {"model": model}}
    return settings
