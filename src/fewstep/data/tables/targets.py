"""Reading labels and group names: skipping rows that have none, and merging the spellings of one name."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from fewstep.data.tables import cells, letter_case
from fewstep.data.tables.table import Row, Table
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")


def labelled(
    table: Table, rows: Sequence[Row], column: int, images: bool = True, known: Collection[str] = ()
) -> list[tuple[Row, str]]:
    """Return the rows that have a label, each with the label's commonest spelling. Only an empty cell is missing.

    Labels that differ only in letter case stay apart if the `known` classes do.
    """
    labels = [(row, cells.text(row.values[column])) for row in rows]
    if blank := [row for row, label in labels if not label]:
        note_blanks(table, column, blank[0], len(blank), len(rows))
    where = f"{table.name}, column {table.columns[column]!r}"
    usual = usual_spellings(
        (label for _, label in labels if label), where, images=images, apart=letter_case.cased_names(known)
    )
    return [(row, usual[label]) for row, label in labels if label]


def usual_spellings(
    names: Iterable[str], where: str, *, images: bool = True, compose: bool = True, apart: Collection[str] = ()
) -> dict[str, str]:
    """Map each name to its commonest spelling, among those that differ only in case, spacing or Unicode form.

    Among classes of `images`, such as handwriting, the single characters a and A are two. So are names whose key is
    in `apart`. Others that could be one or two, such as CO and Co, are refused. With `compose`, the spelling is in
    Unicode's composed form, NFC.
    """
    keys, spellings = {}, defaultdict[str, Counter[str]](Counter)
    counts = Counter(names)
    for key, each in letter_case.cased_names(counts).items():
        if key not in apart and not (images and len(key) == 1):
            raise letter_case.unclear(where, each)
    for name, count in counts.items():
        composed = unicodedata.normalize("NFC", name)
        character = images and len(composed) == 1 and not composed.isdecimal()
        key = cells.name_key(name)
        keys[name] = composed if character else cells.tidy(name) if key in apart else key
        spellings[keys[name]][composed if compose else name] += count
    ranked = {key: sorted(each, key=lambda name: (-each[name], name)) for key, each in spellings.items()}
    if merged := sorted(each for each in ranked.values() if each[1:]):
        log.warning("%s has both %r and %r, which are read as one name.", where, *merged[0][:2])
    return {name: ranked[key][0] for name, key in keys.items()}


def note_blanks(table: Table, column: int, first: Row, count: int, total: int) -> None:
    """Warn that `count` of the `total` rows have no target, or raise if that is all of them."""
    name = table.columns[column]
    if count == total:
        raise FewstepError(f"The column {name!r} of {table.name} is empty. Fill it in, or name another.")
    log.warning("Leaving out %d row(s) with no %s, such as %s.", count, name, table.where(first))
