"""What to send in place of a part that the platform has refused, so that one bad thing in it costs only itself."""

from chatspan.sdk import Limits, Part, markdown

from . import buttons, files
from .parts import cut


def without_markup(part: Part, limits: Limits) -> list[Part]:
    """Empty if the part has no formatting to leave out."""
    plain = markdown.literal(part.text)
    if part.tree == plain:
        return []
    new = cut(plain, limits)
    if part.files:  # the caption is sent apart, since it may have grown
        new.insert(0, Part(text="", tree=markdown.literal(""), files=part.files))
    new[-1] = new[-1].replace(keys=part.keys)
    return _in_place_of(part, new)


def without_extras(part: Part, limits: Limits) -> list[Part]:
    """One step towards text alone. Empty if the part has neither files nor buttons.

    The platform does not say which file or button it refused, so each step gives up as little as it can.
    """
    if len(part.files) > 1:
        rest = [Part(text="", tree=markdown.literal(""), files=(file,)) for file in part.files[1:]]
        return _in_place_of(part, [part.replace(files=part.files[:1]), *rest])
    if part.files:
        file = part.files[0]
        bare = part.replace(files=())
        notes = [file.url or files.not_attached(file.filename)]
    elif part.keys:
        # A link is the likelier cause, so the buttons that can be pressed get another try without the links.
        keys = [key for row in part.keys for key in row]
        written = [key for key in keys if key.url] or keys
        rows = (tuple(key for key in row if key not in written) for row in part.keys)
        bare = part.replace(keys=tuple(filter(None, rows)))
        notes = buttons.as_text(written)
    else:
        return []
    says_something = bare.keys or bare.text not in ("", buttons.NO_TEXT)
    return _in_place_of(part, [bare] * bool(says_something) + cut(markdown.literal("\n".join(notes)), limits))


def _in_place_of(old: Part, new: list[Part]) -> list[Part]:
    new[0] = new[0].replace(quote_id=old.quote_id)
    return [part.replace(silent=old.silent) for part in new]
