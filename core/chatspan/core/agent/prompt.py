"""The one place where text is put together for a model.

Tags tell the model who said what. Every text that goes between or beside them is escaped here, whether a user, a
plugin, a tool or the model itself wrote it, so that none can pass for a tag.
"""

import html
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from chatspan.sdk import Chat, InboundEvent, Sender

MAX_QUOTE_CHARS = 2000
MAX_OVERHEARD_CHARS = 500
_MAX_ATTRIBUTE_CHARS = 500
_NAMES = "message|quote|forward|attachment|sender|chat|overheard"
_OUR_TAGS = re.compile(rf"<(?=\s*+/?\s*+(?:{_NAMES})\b)", re.IGNORECASE)
_CLAIM = re.compile(
    r"""<\s*+(?:
        (?:message|quote)\b(?:[^<>"]|"[^"<]{0,600}+"){0,1200}?\bid\s*+=\s*+[^\s{]
        | forward\s++from\b | attachment\s++kind\b | (?:sender|chat)\s++[\w-]++\. | overheard\b
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_TAG_START = re.compile(rf'<(\s*+/?\s*+(?:{_NAMES})\b(?: id="[^"]*+")?)', re.IGNORECASE)
_AUTHORED = re.compile(r'<(?:message|quote|forward)\b(?: id="([^"]*)")?')
_AROUND_THE_WORDS = re.compile(
    rf"<(overheard|quote|attachment)\b[^>]*(?<!/)>.*?</\1>|</?(?:{_NAMES})\b[^>]*>", re.DOTALL
)


def escape(text: str) -> str:
    """Only our own tags are escaped, so that code and other markup reach the model as they were typed."""
    return _OUR_TAGS.sub("&lt;", text) if "<" in text else text


def escape_output(text: str) -> str:
    """Escape a tool's result or the bot's own words, if they claim to be someone's message.

    Such text stands outside all tags, so it has none to close. It is often a file that the model must be able to
    patch, and a `<Message>` component or a `<message name="...">` element in it has to stay as it is.
    """
    return escape(text) if "<" in text and _CLAIM.search(text) else text


def escape_new_tags(before: str, after: str) -> str:
    """A guard that cleans a prompt, say of invisible characters, may turn a user's lookalike into a real tag.

    A new tag cannot be told from its genuine twin, so both are escaped. A guard that only edits tags adds none.
    """
    old, new = Counter(_TAG_START.findall(before)), Counter(_TAG_START.findall(after))
    if new.total() <= old.total():
        return after
    return _TAG_START.sub(lambda found: f"&lt;{found[1]}" if new[found[1]] > old[found[1]] else found[0], after)


def tag(name: str, attributes: dict[str, object], inside: str | None = None) -> str:
    """`inside` must have been through `escape`."""
    listed = "".join(f' {key}="{_attribute(value)}"' for key, value in attributes.items() if value is not None)
    return f"<{name}{listed}/>" if inside is None else f"<{name}{listed}>{inside}</{name}>"


@dataclass(eq=False, slots=True)
class Piece:
    """Words in a prompt that are not the asker's own: a quote, an overheard line, an injection or added context."""

    text: str
    """Already escaped."""
    row_id: int | None = None
    """The stored line or injection that it is."""


@dataclass(eq=False, slots=True)
class OwnMessage:
    """One of the messages that a turn answers, or the text of a task."""

    row_id: int
    source: InboundEvent | str
    quote: Piece | None = None
    attachments: Sequence[str] = ()
    """A tag for each."""

    def render(self, left_out: Collection[object]) -> str:
        """In a direct chat with nothing around it, a message is just its text."""
        event = self.source
        if isinstance(event, str):
            return escape(event)
        text = escape(event.content)
        if event.forwarded_from:
            text = tag("forward", {"from": event.forwarded_from}, text)
        lines = [text, *self.attachments]
        if self.quote and self.quote not in left_out:
            lines.insert(0, self.quote.text)
        for name, holder in (("chat", event.chat), ("sender", event.sender)):
            if holder.for_model and (fields := _fields(holder)):
                lines.insert(0, tag(name, fields))
        body = "\n".join(filter(None, lines))
        return body if event.chat.kind == "direct" else tag("message", _who(event.sender), body)


class Rendered(NamedTuple):
    """A prompt as text. The history keeps only `body`, since added context lasts for one run."""

    before: str
    body: str
    after: str

    @property
    def whole(self) -> str:
        return self.before + self.body + self.after

    def body_of(self, rewritten: str) -> str | None:
        """What the body has become in a guard's version of the whole, if that can be told."""
        before, body, after = self
        if rewritten.startswith(before) and rewritten[len(before) :].endswith(after):
            return rewritten[len(before) : len(rewritten) - len(after)]
        # The context has changed. The blank lines around the body keep a short one from matching by chance.
        padded = ("" if before else "\n\n") + rewritten + ("" if after else "\n\n")
        return body if f"\n\n{body}\n\n" in padded and padded.count(body) == self.whole.count(body) else None


@dataclass(slots=True)
class Prompt:
    """A turn's prompt, in the pieces that can be left out one by one."""

    messages: list[OwnMessage]
    overheard: Sequence[Piece] = ()
    before: Sequence[Piece] = ()
    after: Sequence[Piece] = ()
    left_out: set[OwnMessage | Piece] = field(default_factory=set)

    def own(self) -> list[OwnMessage]:
        return [message for message in self.messages if message not in self.left_out]

    def others(self) -> list[Piece]:
        """The pieces that are not the asker's own words, with those that matter most to the question first."""
        quotes = [message.quote for message in self.own() if message.quote]
        pieces = (*quotes, *self.before, *self.after, *self.overheard)
        return [piece for piece in pieces if piece not in self.left_out]

    def render(self, without: Collection[OwnMessage | Piece] = ()) -> Rendered:
        left_out = self.left_out.union(without) if without else self.left_out
        body = "\n\n".join([message.render(left_out) for message in self.messages if message not in left_out])
        if not (self.overheard or self.before or self.after):
            return Rendered("", body, "")
        if lines := [line.text for line in self.overheard if line not in left_out]:
            heard = tag("overheard", {"note": "said in this chat meanwhile, not to you"}, "\n".join(["", *lines, ""]))
            body = f"{heard}\n{body}"
        before = "".join(f"{piece.text}\n\n" for piece in self.before if piece not in left_out)
        after = "".join(f"\n\n{piece.text}" for piece in self.after if piece not in left_out)
        return Rendered(before, body, after)


def quote_in(event: InboundEvent) -> Piece | None:
    quoted = event.reply_to
    if not (quoted and quoted.body):
        return None
    author = _who(quoted.sender) if quoted.sender else {}
    return Piece(tag("quote", author, escape(quoted.body[:MAX_QUOTE_CHARS])))


def overheard_line(event: InboundEvent) -> str:
    files = "".join(tag("attachment", {"kind": attachment.kind}) for attachment in event.attachments[:10])
    return tag("message", _who(event.sender), escape(event.content[:MAX_OVERHEARD_CHARS]) + files)


def authors_in(rendered: str) -> Iterator[str | None]:
    """The id of everyone whose words a prompt holds in a tag, or `None` where the author is unknown."""
    for found in _AUTHORED.finditer(rendered):
        yield found[1] and html.unescape(found[1])


def own_words(body: str) -> str:
    """What the asker wrote, without the tags and the others' words around it."""
    return _AROUND_THE_WORDS.sub("", body).strip()


def without_overheard(body: str) -> str:
    if not body.startswith("<overheard "):
        return body
    return body.partition("</overheard>\n")[2] or body


def _who(sender: Sender) -> dict[str, object]:
    return {"id": sender.id, "name": sender.name or sender.username}


def _fields(holder: Sender | Chat) -> dict[str, object]:
    paths = (path.partition(".") for path in holder.for_model)
    return {f"{key}.{name}": holder.extensions[key].get(name) for key, _, name in paths if key in holder.extensions}


def _attribute(value: object) -> str:
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return html.escape(" ".join(text[:_MAX_ATTRIBUTE_CHARS].split()))
