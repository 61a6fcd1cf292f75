"""Comparing what a platform's chats show with what was written in them."""

from collections import Counter

from .script import MARK, marks_of

WRONGS = ("lost", "out of order", "shown twice without cause", "stray messages", "tool calls run twice")


def is_answered(platform, chat):
    """Its last message shows the end of the last reply."""
    written, shown = platform.written[chat], platform.messages(chat)
    return not written or (bool(shown) and _marks(shown[-1])[-1:] == marks_of(written[-1])[-1:])


def judge(platform):
    """Counts, and a line about each wrong."""
    counts, details = Counter(), []

    def wrong(kind, chat, what):
        counts[kind] += 1
        details.append(f"{platform.name}, chat {chat}: {kind}: {what}")

    for chat, written in platform.written.items():
        kept, later = [], set()
        for message in reversed(platform.messages(chat)):
            marks = _marks(message)
            if not marks:
                wrong("stray messages", chat, message.text[:80])
            elif later.isdisjoint(marks):
                kept[:0] = marks
                later.update(marks)
            elif cause := platform.in_doubt.get((platform.id_of(chat), message.id)):
                counts[f"shown twice: {cause}"] += 1
            else:
                wrong("shown twice without cause", chat, f"message {message.id}, {marks[0]} to {marks[-1]}")
        expected = [mark for tag in written for mark in marks_of(tag)]
        for tag in written:
            if not later.issuperset(marks_of(tag)):
                wrong("lost", chat, tag)
        if kept != [mark for mark in expected if mark in later]:
            wrong("out of order", chat, list(dict.fromkeys(tag for tag, _ in kept)))
        counts["messages"] += len(written)
        counts["parts shown"] += len(platform.messages(chat))
    return counts, details


def _marks(message):
    return [(tag, int(number)) for tag, number in MARK.findall(message.text.replace("\\", ""))]
