"""Statements that run once for the rows of many callers, which saves most of the cost of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[Any]]

_MAX_BATCH_ROWS = 256


@dataclass(frozen=True, eq=False)
class Batch:
    """A busy statement whose rows, from all callers, are put in for `{rows}` and run at once.

    In a transaction, batches run after the plain writes, and in no set order among themselves. So two writes
    whose order matters cannot be different batches, unless the second is queued after the first has committed.
    """

    sql: str
    row: str = "(?)"
    """The placeholders of one row."""
    key_columns: int = 0
    """Of rows that agree in this many leading values, only the last is written."""
    present: "Batch | None" = None
    """For an insert that skips conflicts: selects those of the given ids that are stored."""

    def statements(self, rows: Sequence[Row]) -> Iterator[Statement]:
        """The statements that carry these rows, in their order."""
        if self.key_columns:
            rows = list({row[: self.key_columns]: row for row in rows}.values())
        start = 0
        while left := len(rows) - start:
            # Few distinct sizes, so that the database's cache of prepared statements holds them all.
            size = left if left <= 16 else min(_MAX_BATCH_ROWS, left - left % 16)
            yield _expand(self, size), list(chain.from_iterable(rows[start : start + size]))
            start += size


@lru_cache(maxsize=1024)
def _expand(batch: Batch, size: int) -> str:
    return batch.sql.replace("{rows}", ", ".join([batch.row] * size))
