"""Untrusted text, made safe to read in a terminal, a log or an approval."""

import re

# Control characters, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(text: str) -> str:
    """Spell out whatever a terminal would act on."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def visible(text: str) -> str:
    """Spell out every invisible character, for text that someone is about to approve."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
