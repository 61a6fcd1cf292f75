import re
from functools import reduce
from pathlib import Path

from chatspan.core.config import LimitSettings
from chatspan.core.config.parsing import parse_config

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text()


def test_the_table_gives_the_real_defaults():
    config = parse_config({"agents": {"*": {"exec": {}}}, "providers": {"*": {}}})
    rows = re.findall(r"\| ([\d,]+) \| `(\w+\.[\w.*]+)` \|", PAGE)

    assert len(rows) > 20
    for figure, key in rows:
        value = reduce(lambda table, name: table[name] if name == "*" else getattr(table, name), key.split("."), config)
        assert value == int(figure.replace(",", "")), key


def test_every_bound_on_work_is_in_the_table():
    bounds = [name for name in LimitSettings.model_fields if not name.endswith("_days")]

    assert [name for name in bounds if f"`limits.{name}`" not in PAGE] == []
