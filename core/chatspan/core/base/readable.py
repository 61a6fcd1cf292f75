"""Values as an operator reads them, in a terminal or on a page."""

import re
import time

# Control characters, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(text: str) -> str:
    """Spell out whatever a terminal would act on."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    """Such as "4.2 s" or "17 min"."""
    if 0 < seconds < 0.0001:
        return f"{seconds * 1000:.2f} ms"
    for unit, size, up_to in (("ms", 0.001, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < up_to:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{seconds / 86_400:.0f} d"


def ago(moment: float | None) -> str:
    """Such as "3 min ago" or "in 12 s"."""
    if moment is None:
        return "never"
    passed = time.time() - moment
    if abs(passed) < 1:
        return "just now"
    return (f"{duration(passed)} ago" if passed > 0 else f"in {duration(-passed)}").replace(".0 ", " ")


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def visible(text: str) -> str:
    """Spell out every invisible character, for text that someone is about to approve."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
