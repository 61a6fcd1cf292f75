"""Reading the small text files that an operator writes."""

from pathlib import Path

from ._errors import SettingsError

MAX_FILE_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark. Whatever is wrong raises `SettingsError`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{path.name}: it is larger than 1 MiB, which is the limit.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{path.name}: {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 can pass for UTF-8 with a NUL after each letter.
        raise SettingsError(f"{path.name}: it is not UTF-8 text. Save it again with that encoding.")
    return text
