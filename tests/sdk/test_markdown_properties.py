"""What holds for any Markdown, on seeded jumbles of its syntax."""

import itertools
import random
import re

import msgspec
import pytest

from chatspan.sdk.markdown import Node, literal, measure, parse, split, to_markdown, to_plain, to_spans

SYNTAX = [
    *[" ", " ", " ", "\n", "\n", "\n\n", "  \n", "\t", "\r\n", ". ", "\xa0", "\\", "&amp;", "&#32;", "\\\n"],
    *["*", "**", "***", "_", "__", "~", "~~", "||", "|", "`", "``", "[", "]", "](", ")", "![", "<", ">"],
    *["\n> ", "\n> > ", "\n- ", "\n  - ", "\n12. ", "\n    ", "\n# ", "\n#### ", "\n---\n", "\n===\n", "> "],
    *["\n```\n", "\n```py\n", "\n~~~\n", "\n> ```\n", "\n- [x] ", "\n<div>", "<b>", "\n[r]: ", "[r]", "# "],
    *["😀", "👨‍👩‍👧", "é", "漢。", "- ", "https://example.com/a_b"],
    *["**@**", "*@*", "`@`", "||@||", "~~@ @~~", "[@](https://example.com/@)", "[**@** `@`](@ '@')"],
    *["![@](https://example.com/@)", "\n@|@\n-|-\n@|@|@\n", "\n> @|@\n> -|-\n> @\n", "\n[@]: @\n"],
    *["<b c='@'>", "<b\nc='@'>", "](https://example.com/@)", "](@)"],
    *["@"] * 25,
]
RENDER = {"plain": to_plain, "markdown": to_markdown, "spans": lambda node: to_spans(node)[0]}
SEEDS = range(4)


def jumbles(seed, count):
    """Each text numbers its words, so a lost one is noticed."""
    rng = random.Random(seed)
    for _ in range(count):
        numbers = itertools.count()
        shape = "".join(rng.choices(SYNTAX, k=rng.choice([3, 8, 20, 80])))
        yield rng, re.sub("@", lambda _, numbers=numbers: f"Ж{next(numbers)}Я", shape)


def words(text):
    return set(re.findall(r"Ж\d+Я", text))


def squeezed(text):
    return "".join(text.split())


def check_spans(text, spans):
    assert text == text.rstrip()
    assert text == text.lstrip() or any(span.kind == "pre" and span.offset == 0 for span in spans)
    for span in spans:
        assert 0 <= span.offset < span.offset + span.length <= measure(text, "utf16")
    for outer, inner in itertools.combinations(spans, 2):
        assert outer.offset <= inner.offset
        if inner.offset < outer.offset + outer.length:
            assert inner.offset + inner.length <= outer.offset + outer.length
            assert outer.kind not in ("code", "pre", inner.kind)
            assert inner.kind not in ("code", "pre") or outer.kind == "blockquote"
            assert inner.kind != "blockquote"


@pytest.mark.parametrize("seed", SEEDS)
def test_every_word_survives_parsing_storing_and_rendering(seed):
    for rng, source in jumbles(seed, 700):
        node = parse(source, tables=rng.choice(["code", "list"]))
        assert msgspec.json.decode(msgspec.json.encode(node), type=Node) == node
        text, spans = to_spans(node)
        check_spans(text, spans)
        for rendering in to_plain(node), to_markdown(node), " ".join([text, *(s.url or "" for s in spans)]):
            assert words(rendering) == words(source), source


@pytest.mark.parametrize("seed", SEEDS)
def test_parts_are_valid_within_limits_and_hold_all_the_text(seed):
    for rng, source in jumbles(seed, 400):
        node = parse(source) if rng.random() < 0.9 else literal(source)
        limit, markup = rng.choice([16, 30, 120]), rng.choice(list(RENDER))
        unit, max_spans = rng.choice(["characters", "utf16", "bytes"]), rng.choice([1, 3, 100])
        parts = split(node, limit, unit=unit, markup=markup, max_spans=max_spans)
        for part in parts:
            rendering = RENDER[markup](part)
            assert rendering.strip() and measure(rendering, unit) <= limit, source
            check_spans(*to_spans(part))
            assert markup != "spans" or len(to_spans(part)[1]) <= max_spans
            if markup == "markdown":
                assert rendering.count("```") % 2 == 0, source
        shown = iter(squeezed("".join(part.text for part in parts)))
        assert all(char in shown for char in squeezed(node.text)), source
        assert words(
            squeezed("".join(map(to_plain, parts))).replace(">", "").replace("|", "").replace("~", "")
        ) >= words(source), source


@pytest.mark.parametrize("seed", SEEDS)
def test_every_prefix_of_a_stream_renders(seed):
    for _, source in jumbles(seed, 25):
        for end in range(len(source)):
            node = parse(source[:end], partial=True)
            check_spans(*to_spans(node))
            assert bool(to_markdown(node).strip()) == bool(to_plain(node).strip())


@pytest.mark.parametrize("markup", RENDER)
def test_earlier_parts_stay_put_while_a_stream_grows(markup):
    rng = random.Random(1)
    pieces = ["word ", "**bold text** ", "end. ", "😀 ", "\n", "\n\n", "`a_b` ", "\n```py\nx = 1\ny = 2\n```\n"]
    source = "".join(rng.choices(pieces, weights=[9, 2, 2, 1, 1, 1, 1, 1], k=250))
    final = split(parse(source), 120, markup=markup)
    assert len(final) > 8
    for end in range(0, len(source), 3):
        settled = split(parse(source[:end], partial=True), 120, markup=markup)[:-1]
        assert settled == final[: len(settled)], source[:end]


def sparse_table(columns, rows, prefix=""):
    lines = ["|@" * columns + "|", "|-" * columns + "|", *["|@|"] * rows]
    return "".join(f"{prefix}{line}\n" for line in lines)


# Each shape passes a limit of the parser: on filled-in cells, nesting, the length of a label or of a number,
# and the total size of the targets of references.
OVERSIZED = [
    lambda n: sparse_table(n, n),
    lambda n: sparse_table(n, n, "> "),
    lambda n: "- @\n\n" + sparse_table(n, n, "  "),
    lambda n: "@|@\n-|-\n" + "@|" * n,
    lambda n: "[@](https://example.com/" + "(@" * n + ")" * (n + 1),
    lambda n: "[@ " * n + "](https://example.com/@)" * n,
    lambda n: "![@ " * n + "](@)" * n,
    lambda n: "> " * n + "@\n" + "- " * n + "@",
    lambda n: "*@ **@ " * n + "@** @*" * n,
    lambda n: "[" + "@ " * n + "]: https://example.com/@",
    lambda n: "[r]: https://example.com/" + "@" * 40 + "\n\n" + "[@][r] " * n,
    lambda n: "`" * n + " @ " + "`" * n,
    lambda n: "```" + "@" * n + "\n@\n```",
    lambda n: "9" * n + ". @\n" + "#" * n + " @",
]


@pytest.mark.parametrize("seed", range(len(OVERSIZED)))
def test_no_size_or_depth_makes_a_word_go_missing(seed):
    rng, numbers = random.Random(seed), itertools.count()
    shapes = [OVERSIZED[seed](rng.randint(600, 700)), rng.choice(OVERSIZED)(rng.choice([2, 33, 101])), "**@** @"]
    source = re.sub("@", lambda _: f"Ж{next(numbers)}Я", "\n\n".join(shapes))
    node = parse(source, tables=rng.choice(["code", "list"]), partial=rng.random() < 0.3)
    text, spans = to_spans(node)
    for rendering in to_plain(node), to_markdown(node), " ".join([text, *(span.url or "" for span in spans)]):
        assert words(rendering) == words(source)
    parts = split(node, 2000, unit="utf16", markup=rng.choice(list(RENDER)), max_spans=100)
    assert words(squeezed("".join(map(to_plain, parts))).replace(">", "")) == words(source)


def test_a_table_too_sparse_to_lay_out_stays_as_typed_and_a_large_full_one_is_laid_out():
    sparse = sparse_table(600, 600).replace("@", "a")
    assert to_spans(parse(sparse + "\n**after**"))[0] == sparse + "\nafter"
    full = "a|b|c\n-|-|-\n" + "d|e|f\ng|h\n" * 3000
    assert [mark.kind for mark in parse(full).marks] == ["pre"]
