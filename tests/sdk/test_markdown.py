import re
from pathlib import Path

import msgspec
import pytest

from chatspan.sdk.markdown import Node, Span, literal, measure, parse, split, to_markdown, to_plain, to_spans

TABLE = "| Name | Qty | Note |\n|:--|--:|---|\n| 茶 | 2 | **hot** |\n| Coffee | 10 | a \\| b |\n| Milk | 1 | |"


def styled(node):
    text, spans = to_spans(node)
    units = text.encode("utf-16-le")
    return [(s.kind, units[2 * s.offset : 2 * (s.offset + s.length)].decode("utf-16-le")) for s in spans]


@pytest.mark.parametrize(
    "text",
    [
        "Hello, a-b (c). 1 + 1 = 2!",
        "one\ntwo\n\n\nthree\n  indented",
        "List<String> and vector<std::string> <br> <!-- note -->",
        "<div>\nblock\n</div>",
        "7. seven\n7. seven\n9) nine",
        "42.",
        "#",
        "***",
        "```\n```",
        "```oops",
        "[unused]: https://example.com 'title'\n\ntext",
        "2*3*4 and 2 * 3 * 4",
        "__init__.py and snake_case_name",
        "https://example.com/_a_/__b__/~c~",
        "about ~5~ or a || b || c",
        r"C:\Users\me \\host\share \(x\) \d+\.\d+",
        "handlers[name](event) and []()",
        ">= 5\n\n>>> print(1)",
        "<@123> <#1> <:_a_:1> <t:1:R> <me@example.com>",
    ],
)
def test_what_only_looks_like_markup_stays_as_typed(text):
    assert to_plain(parse(text)) == text


@pytest.mark.parametrize(
    ("source", "plain"),
    [
        ("**a** *b* _c_ `d` ~~e~~ ||f||", "a b c d ~~e~~ ||f||"),
        ("# Title #\ntext\n\nSub\n---\nmore", "Title\ntext\n\nSub\nmore"),
        ("- [x] done\n- [ ] open\n  * nested", "• [x] done\n• [ ] open\n  • nested"),
        ("> a\n>\n> > b\n\nc", "> a\n> \n> > b\n\nc"),
        ('[a](https://example.com "T")', 'a (https://example.com) "T"'),
        ("![cat](https://example.com/c.png) ![](c.png)", "cat (https://example.com/c.png) c.png"),
        ("<https://example.com>", "https://example.com"),
        ("```py title=a.py\n  x\n```", "title=a.py\n  x"),
        ("1. run\n   ```sh\n   ls\n   ```\n2. look", "1. run\nls\n2. look"),
        ("curl \\\n  -v\r\nnext", "curl \\\n  -v\nnext"),
        ("[List<T>](https://example.com) [__all__](a.py)", "List<T> (https://example.com) __all__ (a.py)"),
        (r"\*a\* &amp; b", "*a* & b"),
        ("a|b\n-|-\n1|2|extra\n3\n\nafter", "a | b\n--+---+------\n1 | 2 | extra\n3 |\n\nafter"),
        ("half \ud83d *emoji*", "half \ufffd emoji"),
    ],
)
def test_plain_text(source, plain):
    assert to_plain(parse(source)) == plain


@pytest.mark.parametrize(
    ("source", "markdown"),
    [
        ("a-b. c_d (e) #1 <@1> <#2> <:a_b_:3> <t:4:R> C:\\x", None),
        ("see https://example.com/_a_/b*c and more", None),
        ("# H\n- a\n  - **b**\n1. c\n\n> q\n> ```py\n> x\n> ```", None),
        ("`` a`b ``", None),
        ("**see https://example.com/a_b.**", "**see <https://example.com/a_b>.**"),
        ("#### Deep", "**Deep**"),
        ("**a**_b_", "**a**\u200b*b*"),
        ("````\n```\n````", "```\n``\u200b`\n```"),
        ("[a](https://example.com/b_(c))", "[a](https://example.com/b_%28c%29)"),
        ("[https://a.example](https://b.example)", "<https://a.example> (<https://b.example>)"),
    ],
)
def test_chat_markdown(source, markdown):
    assert to_markdown(parse(source)) == (markdown or source)


def test_literal_text_is_never_markup():
    node = literal("# *a* [b](c) ||d||\n- `e`\n1. f\n> g")
    assert to_spans(node) == (to_plain(node), [])
    assert to_markdown(node) == "\\# \\*a\\* [b]\\(c) \\|\\|d\\|\\|\n\\- \\`e\\`\n1\\. f\n\\> g"


def test_spans_count_utf16_units():
    assert to_spans(parse("😀 [a😀](https://example.com)\n```py\nx\n```")) == (
        "😀 a😀\nx",
        [Span("link", 3, 3, "https://example.com"), Span("pre", 7, 1, language="py")],
    )
    assert [measure("é😀", unit) for unit in ("characters", "utf16", "bytes")] == [2, 3, 6]


def test_code_lies_in_no_style_and_uncovers_no_spoiler():
    assert styled(parse("**a `b` c**")) == [("bold", "a "), ("code", "b"), ("bold", " c")]
    assert styled(parse("||`b`|| [`c`](https://example.com)")) == [("spoiler", "b"), ("link", "c")]


@pytest.mark.parametrize("url", ["tg://user?id=1", "javascript:x", "docs/a.md", "http://localhost:1"])
def test_only_web_and_mail_links_are_clickable(url):
    assert to_spans(parse(f"[me]({url})")) == (f"me ({url})", [])


def test_a_table_becomes_an_aligned_code_block():
    assert to_markdown(parse(TABLE)).splitlines() == [
        "```",
        "Name   | Qty | Note",
        "-------+-----+------",
        "茶     | 2   | hot",
        "Coffee | 10  | a | b",
        "Milk   | 1   |",
        "```",
    ]


def test_a_table_becomes_a_list():
    lines = to_markdown(parse(TABLE, tables="list")).splitlines()
    assert lines[:4] == ["- **Name:** 茶", "  **Qty:** 2", "  **Note:** **hot**", "- **Name:** Coffee"]


@pytest.mark.parametrize(
    ("half", "markdown"),
    [
        ("a **b", "a **b**"),
        ("a **b*", "a **b**"),
        ("a **b** c", "a **b** c"),
        ("a **", "a"),
        ("**a `b *c", "**a `b *c`**"),
        ("it was ||the but", "it was ||the but||"),
        ("see [docs](https://exa", "see docs"),
        ("```py\nx **y", "```py\nx **y\n```"),
        ("```py\nx\n``", "```py\nx\n```"),
        ("a **b\n\nc", "a \\*\\*b\n\nc"),
        ("```py", ""),
        ("text\n```", "text"),
    ],
)
def test_a_half_written_stream_is_repaired(half, markdown):
    assert to_markdown(parse(half, partial=True)) == markdown


@pytest.mark.parametrize(
    "text",
    ["> " * 3000 + "x", "- " * 3000 + "x", "*_" * 3000 + "x" + "_*" * 3000, "![" * 3000 + "x" + "](u)" * 3000],
    ids=["quotes", "lists", "styles", "images"],
)
def test_deep_nesting_is_flattened(text):
    node = msgspec.json.decode(msgspec.json.encode(parse(text)), type=Node)
    assert "".join(map(to_markdown, split(node, 2000, markup="markdown"))).count("x") == 1


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("aaaa bbbb cccc\n\ndd\nee ff gg hh", ["aaaa bbbb cccc", "dd\nee ff gg hh"]),
        ("aaaa bbbb cccc\ndd. ee ff gg hh", ["aaaa bbbb cccc", "dd. ee ff gg hh"]),
        ("aaaa bbbb cccc. dd ee ff gg hh", ["aaaa bbbb cccc.", "dd ee ff gg hh"]),
        ("**aaaa bbbb cccc dddd eeee**", ["**aaaa bbbb cccc dddd**", "**eeee**"]),
        ("```py\nif aaaaaaa:\n    bbbb\n```", ["```py\nif aaaaaaa:\n```", "```py\n    bbbb\n```"]),
        ("aaaa bbbb cccc\n\n# H\ndd ee ff", ["aaaa bbbb cccc", "# H\ndd ee ff"]),
        ("👨‍👩‍👧" * 4, ["👨‍👩‍👧" * 3, "👨‍👩‍👧"]),
        ("🇩🇪" * 7, ["🇩🇪" * 6, "🇩🇪"]),
        ("[a](https://example.com/bcdefgh)", ["a", "(https://example.com/bcd", "efgh)"]),
        (" \n\t", []),
    ],
)
def test_cuts_fall_on_the_best_boundary(source, parts):
    assert [to_markdown(p) for p in split(parse(source), 24, unit="utf16", markup="markdown")] == parts


def test_text_that_grows_when_escaped_is_split_by_its_rendering():
    parts = split(literal("*" * 4000), 2000, markup="markdown")
    assert [to_markdown(part) for part in parts] == ["\\*" * 1000] * 4


def test_a_long_reply_keeps_every_link_and_line_of_code():
    prose = "".join(f"Point {n} 😀 is **bold**, see [page {n}](https://example.com/a_{n}).\n" for n in range(150))
    code = [f"    value_{n} = compute({n})" for n in range(100)]
    node = parse(prose + "```python\n" + "\n".join(code) + "\n```")
    parts = split(node, 4096, unit="utf16", markup="spans", max_spans=100)
    assert [span.url for part in parts for span in to_spans(part)[1] if span.url] == [
        f"https://example.com/a_{n}" for n in range(150)
    ]
    assert "\n".join(text for p in parts for kind, text in styled(p) if kind == "pre").split("\n") == code
    messages = "\n".join(map(to_markdown, split(node, 2000, unit="utf16", markup="markdown")))
    assert messages.replace("\n```\n```python", "") == to_markdown(node)


def test_code_in_a_spoiler_costs_no_spans_after_a_cut_either():
    parts = split(parse("||" + "run `x` and " * 1000 + "end||"), 4096, markup="spans", max_spans=100)
    assert [len(part.text) for part in parts] == [4095, 4093, 1813]


@pytest.mark.parametrize("limits", [{"limit": 15}, {"limit": 100, "max_spans": 0}])
def test_an_unworkable_limit_is_refused(limits):
    with pytest.raises(ValueError, match="or more"):
        split(parse("a"), **limits)


def test_plain_text_is_stored_as_little_more_than_itself():
    assert msgspec.json.encode(parse("Hello")) == b'{"text":"Hello"}'


def test_the_manual_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "formatting.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)\n```", page, re.DOTALL)[1], {})


def test_a_row_of_flags_is_cut_between_flags():
    parts = split(parse("a" + "🇩🇪" * 500), 100, unit="utf16")
    assert "".join(part.text for part in parts).count("🇩🇪") == sum(part.text.count("🇩🇪") for part in parts) == 500


def test_short_rows_under_a_wide_header_do_not_multiply_the_text():
    table = "|a" * 100 + "|\n" + "|-" * 100 + "|\n" + "|b|\n" * 100
    assert len(parse(table).text) < 2 * len(table)
