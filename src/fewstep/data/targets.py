"""The rows of a table that have an answer."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fewstep.data import cells
from fewstep.data.tables import Row, Table
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")


def labelled(table: Table, rows: Sequence[Row], column: int) -> list[tuple[Row, str]]:
    """Labels stay as they were written, so only an empty cell is missing."""
    _note_blanks(table, column, [row for row in rows if not row.cells[column]], len(rows))
    kept = [(row, row.cells[column]) for row in rows if row.cells[column]]
    warn_of_near_names((label for _, label in kept), f"{table.name}, column {table.columns[column]!r}")
    return kept


def measured(table: Table, rows: Sequence[Row], column: int) -> list[tuple[Row, float]]:
    values = [(row, table.value(row, column)) for row in rows]
    _note_blanks(table, column, [row for row, value in values if math.isnan(value)], len(rows))
    return [(row, value) for row, value in values if not math.isnan(value)]


def warn_of_near_names(names: Iterable[str], where: str) -> None:
    spellings = defaultdict(set)
    for name in set(names):
        spellings[cells.key(name)].add(name)
    if near := sorted(sorted(each) for each in spellings.values() if len(each) > 1):
        log.warning(
            "%s has both %r and %r, which are kept apart. If they are one, spell them alike.", where, *near[0][:2]
        )


def _note_blanks(table: Table, column: int, blank: Sequence[Row], total: int) -> None:
    name = table.columns[column]
    if len(blank) == total:
        raise FewstepError(f"The column {name!r} of {table.name} is empty. Fill it in, or name another.")
    if blank:
        log.warning("Leaving out %d row(s) with no %s, such as %s.", len(blank), name, table.where(blank[0]))
