"""Labels and the names of groups: which rows have one, and which spellings are one name."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fewstep.data import cells
from fewstep.data.tables import Row, Table
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")


def labelled(table: Table, rows: Sequence[Row], column: int, images: bool = True) -> list[tuple[Row, str]]:
    """The rows that have a label, each with its usual spelling. Only an empty cell is missing."""
    labels = [(row, cells.text(row.values[column])) for row in rows]
    if blank := [row for row, label in labels if not label]:
        note_blanks(table, column, blank[0], len(blank), len(rows))
    where = f"{table.name}, column {table.columns[column]!r}"
    usual = usual_spellings((label for _, label in labels if label), where, images=images)
    return [(row, usual[label]) for row, label in labels if label]


def usual_spellings(names: Iterable[str], where: str, *, images: bool = True, compose: bool = True) -> dict[str, str]:
    """For each name, the commonest of those that differ from it only in letter case, spacing or Unicode form.

    Among classes of `images`, such as handwriting, the single characters a and A are two. Elsewhere they could be one
    or two, and are refused. With `compose`, the spelling is in Unicode's composed form, NFC.
    """
    keys, spellings = {}, defaultdict[str, Counter[str]](Counter)
    for name, count in Counter(names).items():
        composed = unicodedata.normalize("NFC", name)
        character = images and len(composed) == 1 and not composed.isdecimal()
        keys[name] = composed if character else cells.name_key(name)
        spellings[keys[name]][composed if compose else name] += count
    ranked = {key: sorted(each, key=lambda name: (-each[name], name)) for key, each in spellings.items()}
    merged = sorted(each for each in ranked.values() if each[1:])
    if letters := [each for each in merged if len(each[0]) == len(each[1]) == 1 and each[0].isalpha()]:
        raise FewstepError(
            f"{where} has both {letters[0][0]!r} and {letters[0][1]!r}. If they are one, spell them alike. If not, "
            "give them names that differ in more than letter case."
        )
    if merged:
        log.warning("%s has both %r and %r, which are read as one name.", where, *merged[0][:2])
    return {name: ranked[key][0] for name, key in keys.items()}


def note_blanks(table: Table, column: int, first: Row, count: int, total: int) -> None:
    """`count` of the `total` rows have no target."""
    name = table.columns[column]
    if count == total:
        raise FewstepError(f"The column {name!r} of {table.name} is empty. Fill it in, or name another.")
    log.warning("Leaving out %d row(s) with no %s, such as %s.", count, name, table.where(first))
