"""Time parsing, splitting and rendering: `python tests/benchmarks/formatting.py`."""

import time
import timeit

from chatspan.sdk.markdown import parse, split, to_markdown, to_plain, to_spans

SECTION = """## A heading

Some **bold** and *italic* prose 😀 with `code` and [a link](https://example.com/a_b). It runs on for a
sentence or two, as the replies of a model do, and then it gives a list.

- the first point
- the second point

```python
def add(a, b):
    return a + b
```

"""


def inputs():
    for name, size in ("2 KB", 2_000), ("10 KB", 10_000), ("200 KB", 200_000), ("2 MB", 2_000_000):
        yield f"mixed, {name}", SECTION * round(size / len(SECTION))
    for depth in 5_000, 50_000:
        yield f"quotes {depth} deep", "> " * depth + "x"
        yield f"lists {depth} deep", "- " * depth + "x"
        yield f"styles {depth} deep", "*a **b " * (depth // 2) + "x" + "** c*" * (depth // 2)
        yield f"images {depth} deep", "![" * depth + "x" + "](u)" * depth


def as_spans(node):
    parts = split(node, 4096, unit="utf16", markup="spans", max_spans=100)
    return [(to_plain(part), to_spans(part)) for part in parts]


def as_markdown(node):
    return [(to_plain(part), to_markdown(part)) for part in split(node, 2000, unit="utf16", markup="markdown")]


def cpu_seconds(function, argument, runs):
    return min(timeit.repeat(lambda: function(argument), timer=time.process_time, number=runs, repeat=3)) / runs


def main():
    for render in as_spans, as_markdown:
        seconds = cpu_seconds(lambda text, render=render: render(parse(text)), "Sure, see you at noon.", 20_000)
        print(f"no Markdown, parse + {render.__name__}: {seconds * 1e6:.1f} µs")
    print(f"{'CPU ms, best of 3':<22}{'parse':>10}{'spans':>10}{'markdown':>10}")
    for name, text in inputs():
        node, runs = parse(text), max(1, 50_000 // len(text))
        steps = (parse, text), (as_spans, node), (as_markdown, node)
        print(f"{name:<22}" + "".join(f"{cpu_seconds(*step, runs) * 1e3:>10.2f}" for step in steps), flush=True)


if __name__ == "__main__":
    main()
