"""`--raw-stream`: each event of the model's stream, as a line of JSON. It holds whole conversations."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from chatspan.sdk import Context, SettingsError


class RawStreamFile:
    def __init__(self, path: Path, scrub: Callable[[str], str]) -> None:
        self._scrub = scrub
        try:
            self._file = open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        except OSError as error:
            raise SettingsError(f"--raw-stream-path: {path} cannot be written: {error.strerror}") from None

    def writer(self, ctx: Context, call: Mapping[str, Any]) -> Callable[[str], None]:
        facts = {
            "session_key": ctx.session_key,
            "run_id": ctx.run_id,
            "call_id": call["call_id"],
            "model": call["model"],
        }

        def write(data: str) -> None:
            self._file.write(msgspec.json.encode({"at": time.time(), **facts, "data": self._scrub(data)}) + b"\n")

        return write

    def close(self) -> None:
        self._file.close()
