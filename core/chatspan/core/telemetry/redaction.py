"""Keeping tokens and keys out of logs, errors and rows."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any
from urllib.parse import quote, unquote

from pydantic import BaseModel, SecretStr

MASK = "***"
_SHORTEST = 6  # masking a shorter value would garble ordinary words
# Not every key is a secret: masking a `project_key` would garble the results of tools.
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|credentials?|(^|api|access|auth|private|secret|signing)[_-]?key)$", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&\s]+)")


class Secrets:
    """The secret values of one gateway."""

    def __init__(self) -> None:
        self._values: list[str] = []

    def learn(self, value: object, name: str = "") -> None:
        """Find the secrets in some settings: by their type, by their key's name, and in URLs."""
        if isinstance(value, SecretStr):
            text = value.get_secret_value()
            self.learn(text, "secret")
            self.learn(text.removeprefix("Bearer "), "secret")
        elif isinstance(value, BaseModel | Mapping):
            for key, inner in dict(value).items():
                self.learn(inner, str(key))
        elif isinstance(value, list | tuple):
            for inner in value:
                self.learn(inner, name)
        elif isinstance(value, str):
            named = [(name, value.strip()), *_URL_PARAMETER.findall(value)]
            found = [text for key, text in named if _SECRET_NAME.search(key)] + _URL_PASSWORD.findall(value)
            forms = {form for text in found for form in (text, quote(text, safe=""), unquote(text))}
            if new := {form for form in forms if len(form) >= _SHORTEST}:
                self._values = sorted(new.union(self._values), key=len, reverse=True)

    def scrub(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return text

    def scrub_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.scrub(key): self.scrub_json(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.scrub_json(inner) for inner in value]
        return self.scrub(value) if isinstance(value, str) else value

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
            active = False  # another gateway's factory may be wrapped around this one
            if logging.getLogRecordFactory() is make_record:
                logging.setLogRecordFactory(previous)

    def _scrub_record(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception:
            message = f"{record.msg} {record.args}"
        if (clean := self.scrub(message)) != message:
            record.msg, record.args = clean, None
        if record.exc_info:
            record.exc_text, record.exc_info = logging.Formatter().formatException(record.exc_info), None
        if record.exc_text:
            record.exc_text = self.scrub(record.exc_text)
