import random

from chatspan.sdk.markdown import escape, parse

PIECES = [*"*_`~|[]()<>&\\#-+=:!.; \n\r\ta1é", "https://a.b/c_d", "&amp;", "    ", "**", "```", "\n\n", "word"]


def test_escaped_text_is_shown_as_typed():
    chance = random.Random(1)
    for _ in range(5000):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 12))).strip()
        shown = parse(escape(text))
        assert (shown.text.split(), shown.marks) == (text.split(), ()), text


def test_plain_words_are_left_for_hooks_to_read():
    assert escape("key sk-a_b, at a@b.example") == "key sk-a_b, at a@b.example"
