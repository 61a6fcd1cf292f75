"""Laying a reply's text, files and buttons out as parts within a channel's limits, and simplifying a refused part."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from chatspan.sdk import markdown
from chatspan.sdk._part import File, Key, Limits, Part

T = TypeVar("T")

_NO_TEXT = "…"
"""Stands above buttons that have no text of their own."""
_ALBUMS = {"image": "visual", "video": "visual", "audio": "audio", "document": "document"}
"""Files share an album only with those of the same group. A kind that is missing here is always sent alone."""


def cut(tree: markdown.Node, limits: Limits) -> list[Part]:
    pieces = markdown.split(tree, limits.text, unit=limits.unit, markup=limits.markup, max_spans=limits.spans)
    return [Part(text=markdown.to_plain(piece), tree=piece) for piece in pieces]


def with_extras(
    parts: list[Part], notes: list[str], attached: list[File], keys: list[Key], limits: Limits
) -> list[Part]:
    """The text comes first, then the lines about what was left out, then the files, and the buttons last."""
    if notes:
        parts = parts + cut(markdown.literal("\n".join(notes)), limits)
    if attached:
        parts = _with_files(parts, attached, limits, may_caption=not keys)
    if keys:
        parts = _with_keys(parts, keys, limits)
    return parts


def not_attached(name: str) -> str:
    return f"[{name} could not be attached]"


def _with_files(parts: list[Part], files: Sequence[File], limits: Limits, *, may_caption: bool) -> list[Part]:
    """The text, then the files in albums. A short text becomes the first album's caption."""
    albums: list[list[File]] = []
    for file in files:
        if albums and _fits(albums[-1], file, limits):
            albums[-1].append(file)
        else:
            albums.append([file])
    file_parts = [_only_files(album) for album in albums]
    if may_caption and len(parts) == 1 and files[0].kind in _ALBUMS and _is_caption(parts[0], limits):
        return [parts[0].replace(files=file_parts[0].files), *file_parts[1:]]
    return parts + file_parts


def _fits(album: list[File], file: File, limits: Limits) -> bool:
    return (
        len(album) < limits.album
        and _ALBUMS.get(album[0].kind, "alone") == _ALBUMS.get(file.kind)
        and sum(len(other.data or b"") for other in (*album, file)) <= limits.upload_bytes
    )


def _is_caption(part: Part, limits: Limits) -> bool:
    shown = markdown.to_markdown(part.tree) if limits.markup == "markdown" else part.text
    return markdown.measure(shown, limits.unit) <= limits.caption


def _with_keys(parts: list[Part], keys: Sequence[Key], limits: Limits) -> list[Part]:
    """Put the buttons under the last part, and those that do not fit under further ones."""
    parts = list(parts)
    for page in _in_groups(keys, limits.buttons):
        if not parts or parts[-1].files or parts[-1].keys:
            parts.append(Part(text=_NO_TEXT, tree=markdown.literal(_NO_TEXT)))
        parts[-1] = parts[-1].replace(keys=_in_groups(page, limits.buttons_per_row))
    return parts


def _in_groups(items: Sequence[T], size: int) -> tuple[tuple[T, ...], ...]:
    return tuple(tuple(items[start : start + size]) for start in range(0, len(items), size))


def without_markup(part: Part, limits: Limits) -> list[Part]:
    """What to send in place of a part whose formatting was refused. Empty if it has none to leave out."""
    plain = markdown.literal(part.text)
    if part.tree == plain:
        return []
    new = cut(plain, limits)
    if part.files:  # the caption is sent apart, since it may have grown
        new.insert(0, _only_files(part.files))
    new[-1] = new[-1].replace(keys=part.keys)
    return _in_place_of(part, new)


def without_extras(part: Part, limits: Limits, keys_as_text: Callable[[Sequence[Key]], list[str]]) -> list[Part]:
    """What to send in place of a refused part: one step towards text alone. Empty if it has neither files nor buttons.

    The platform does not say which file or button it refused, so each step gives up as little as it can.
    """
    if len(part.files) > 1:
        rest = [_only_files([file]) for file in part.files[1:]]
        return _in_place_of(part, [part.replace(files=part.files[:1]), *rest])
    if part.files:
        file = part.files[0]
        bare = part.replace(files=())
        notes = [file.url or not_attached(file.filename)]
    elif part.keys:
        # A link is the likelier cause, so the buttons that can be pressed get another try without the links.
        keys = [key for row in part.keys for key in row]
        written = [key for key in keys if key.url] or keys
        rows = (tuple(key for key in row if key not in written) for row in part.keys)
        bare = part.replace(keys=tuple(filter(None, rows)))
        notes = keys_as_text(written)
    else:
        return []
    new = cut(markdown.literal("\n".join(notes)), limits)
    if bare.keys or bare.text not in ("", _NO_TEXT):
        new.insert(0, bare)
    return _in_place_of(part, new)


def _in_place_of(old: Part, new: list[Part]) -> list[Part]:
    new[0] = new[0].replace(quote_id=old.quote_id)
    return [part.replace(silent=old.silent) for part in new]


def _only_files(files: Sequence[File]) -> Part:
    return Part(text="", tree=markdown.literal(""), files=tuple(files))
