"""Keeping tokens and keys out of replies, logs, errors and rows."""

import base64
import json
import logging
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from types import MappingProxyType
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

from pydantic import BaseModel, SecretStr

from chatspan.sdk import SettingsError

MASK = "***"
_SHORTEST = 6
"""Masking a shorter value would garble even a log."""
_LONGER_THAN_A_WORD = 12
_SHORTEST_WITH_DIGITS = 8
_MAX_REVEALED = 256
_SHORTEST_BEGINNING = 4
_MARKUP = "\\*_~`|"
_HAS_MARKUP = re.compile(f"[{re.escape(_MARKUP)}]").search
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
# Not every key is a secret: masking a `project_key` would garble the results of tools.
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|credentials?|(^|api|access|auth|private|secret|signing)[_-]?key)$", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&\s]+)")


class Secrets:
    """The secret values of one gateway. It starts with the passwords of the proxies that the environment names.

    There are two strengths of masking. `scrub` masks every value, and is for what operators read. `scrub_text`
    leaves values that could be ordinary words, and is for the conversation.
    """

    def __init__(self) -> None:
        self._configured: set[str] = set()
        self._revealed: dict[str, None] = {}
        """What handlers gave to tools, oldest first. There can be one for each user, so only the latest are kept."""
        self._values: list[str] = []
        """Every form of every secret, longest first."""
        self._long_values: list[str] = []
        """Those of them that cannot be ordinary words."""
        self.masks_text = False
        """There is a value that `scrub_text` would mask."""
        for name, value in os.environ.items():
            if name.upper() in _PROXY_VARIABLES:
                self._learn_proxy(value)

    def learn(self, value: object, name: str = "") -> None:
        """Find the secrets in some settings: by their type, by their key's name, and in URLs."""
        if isinstance(value, SecretStr):
            text = value.get_secret_value()
            self.learn(text, "secret")
            self.learn(text.removeprefix("Bearer "), "secret")
        elif isinstance(value, BaseModel | Mapping):
            for key, inner in dict(value).items():
                self.learn(inner, str(key))
        elif isinstance(value, list | tuple | set | frozenset):
            for inner in value:
                self.learn(inner, name)
        elif isinstance(value, str):
            named = [(name, value.strip()), *_URL_PARAMETER.findall(value)]
            found = [text for key, text in named if _SECRET_NAME.search(key)] + _URL_PASSWORD.findall(value)
            if new := {form for text in found for form in _forms(text)} - self._configured:
                self._configured |= new
                self._sort()

    def learn_variable(self, name: str, value: str) -> None:
        """An environment variable is a secret if its name says so, whatever the type of the setting it fills."""
        is_count = value.isdigit() and "TOKENS" in name.upper()  # As in MAX_TOKENS.
        self.learn(value, "secret" if _SECRET_VARIABLE.search(name) and not is_count else name)

    def reveal(self, value: Any) -> Any:
        """A tool's parameters with each `SecretStr` replaced by its value, which is masked from here on."""
        if isinstance(value, dict):
            return {key: self.reveal(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.reveal(inner) for inner in value]
        if not isinstance(value, SecretStr):
            return value
        text = value.get_secret_value()
        is_new = text not in self._revealed
        self._revealed.pop(text, None)
        self._revealed[text] = None
        if len(self._revealed) > _MAX_REVEALED:
            del self._revealed[next(iter(self._revealed))]
        if is_new:
            self._sort()
        return text

    def _learn_proxy(self, url: str) -> None:
        """The URL may lack its scheme, and a password may hold characters that ought to have been escaped."""
        login = url.strip().split("://", 1)[-1].rpartition("@")[0]
        if password := login.partition(":")[2]:
            # An HTTP library's error may show the request's headers, and so the login as Proxy-Authorization has it.
            in_header = base64.b64encode(unquote_to_bytes(os.fsencode(login))).decode()
            self.learn([password, in_header], "password")

    def _sort(self) -> None:
        """Longest first, so that a secret which holds another is masked whole."""
        revealed = (form for text in self._revealed for form in _forms(text.strip().removeprefix("Bearer ")))
        self._values = sorted(self._configured.union(revealed), key=len, reverse=True)
        self._long_values = [value for value in self._values if _is_no_word(value)]
        self.masks_text = bool(self._long_values)

    def scrub(self, text: str) -> str:
        """For logs and errors, where masking an ordinary word does little harm."""
        for value in self._values:
            text = text.replace(value, MASK)
        return text

    def scrub_text(self, text: str) -> str:
        """For replies and history. It leaves values that could be words, and sees through escapes and emphasis."""
        for value in self._long_values:
            text = text.replace(value, MASK)
        if self._long_values and _HAS_MARKUP(text):
            for value in self._long_values:
                text = _with_markup(value).sub(MASK, text)
        return text

    def occurs_in(self, data: bytes) -> bool:
        """Windows programs save text as UTF-16. Without its last byte, one form is found in either byte order."""
        return any(
            value.encode(errors="replace") in data or value.encode("utf-16-le", "replace")[:-1] in data
            for value in self._long_values
        )

    def may_end_in_secret(self, text: str) -> bool:
        """Whether a text that is still growing ends with the beginning of a secret.

        Only letters and digits are compared, since markup may stand between them.
        """
        for value in self._long_values:
            tail = _NOT_ALPHANUMERIC.sub("", text[-2 * len(value) :])
            letters = _NOT_ALPHANUMERIC.sub("", value)
            start = tail.rfind(letters[:_SHORTEST_BEGINNING])
            while start >= 0 and letters:
                if letters.startswith(tail[start:]):
                    return True
                start = tail.rfind(letters[:_SHORTEST_BEGINNING], 0, start + _SHORTEST_BEGINNING - 1)
        return False

    def scrub_json(self, value: Any) -> Any:
        """`scrub_text` for each string. One that `reveal` gave is masked however short it is."""
        if isinstance(value, dict):
            return {self.scrub_json(key): self.scrub_json(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.scrub_json(inner) for inner in value]
        if isinstance(value, str):
            return MASK if value and value in self._revealed else self.scrub_text(value)
        return value

    def storable(self, problem: object) -> str:
        """Someone else's words, without secrets or the characters that a store refuses."""
        return self.scrub(str(problem))[:1000].replace("\0", "").encode(errors="replace").decode()

    def describe(self, error: BaseException) -> str:
        """An exception in one line that is safe to store."""
        return self.storable(f"{type(error).__name__}: {error}" if str(error) else type(error).__name__)

    def masked(self, value: object) -> Any:
        """A read-only copy of some settings, without their secrets."""
        if isinstance(value, BaseModel | Mapping):
            return MappingProxyType({key: self.masked(inner) for key, inner in dict(value).items()})
        if isinstance(value, list | tuple):
            return tuple(map(self.masked, value))
        if isinstance(value, SecretStr):
            return MASK
        return self.scrub(value) if isinstance(value, str) else value

    @contextmanager
    def kept_from_errors(self) -> Iterator[None]:
        """Around a step of the start. Its error is printed or goes to the host program, so no log filter masks it."""
        try:
            yield
        except Exception as error:
            whole = "".join(traceback.format_exception(error))
            if self.scrub(whole) == whole:
                raise
            message = str(error) if isinstance(error, SettingsError) else f"{type(error).__name__}: {error}"
            raise SettingsError(self.scrub(message)) from None

    @contextmanager
    def kept_from_logs(self) -> Iterator[None]:
        """Scrub each record as it is made, so that it holds for any library's logger and any handler."""
        previous = logging.getLogRecordFactory()
        active = True

        def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = previous(*args, **kwargs)
            if active:
                self._scrub_record(record)
            return record

        logging.setLogRecordFactory(make_record)
        try:
            yield
        finally:
            active = False  # Another gateway's factory may be wrapped around this one, which then cannot be removed.
            if logging.getLogRecordFactory() is make_record:
                logging.setLogRecordFactory(previous)

    def _scrub_record(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception:
            message = f"{record.msg} {record.args}"
        if (clean := self.scrub(message)) != message:
            record.msg = clean
            record.args = None
        if record.exc_info:
            # A handler would format the exception itself, unmasked, so it is given only the text.
            record.exc_text = logging.Formatter().formatException(record.exc_info)
            record.exc_info = None
        if record.exc_text:
            record.exc_text = self.scrub(record.exc_text)
        if record.stack_info:
            record.stack_info = self.scrub(record.stack_info)


def _forms(text: str) -> set[str]:
    """The value as it is, as URLs carry it, and as JSON and `repr` write it."""
    forms = {text, quote(text, safe="", errors="replace"), unquote(text), json.dumps(text)[1:-1], repr(text)[1:-1]}
    return {form for form in forms if len(form) >= _SHORTEST} if len(text) >= _SHORTEST else set()


def _is_no_word(value: str) -> bool:
    """Local servers take placeholders such as "ollama" or "not-needed" for a key, and people write those words."""
    if len(value) >= _LONGER_THAN_A_WORD:
        return True
    return len(value) >= _SHORTEST_WITH_DIGITS and any(map(str.isdigit, value)) and any(map(str.isalpha, value))


@lru_cache(maxsize=4096)
def _with_markup(value: str) -> re.Pattern[str]:
    """Matches the value with Markdown's escapes and emphasis marks between its characters."""
    rest = (f"[{re.escape(_MARKUP.replace(character, ''))}]*+{re.escape(character)}" for character in value[1:])
    return re.compile(re.escape(value[0]) + "".join(rest))
