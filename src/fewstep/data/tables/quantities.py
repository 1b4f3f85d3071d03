"""Columns of numbers with text around them that is no unit, such as "about 55". As categories they lose their order."""

import re

from fewstep.data.tables import cells
from fewstep.data.tables.table_columns import Cells
from fewstep.errors import FewstepError

_MANY = 10
_NUMBER_AND_TEXT = re.compile(
    r"(?P<before>(?:\D*[^\w#-])?)(?P<number>-?\d+(?:[.,]\d+)*)(?P<after>(?:[^\w.,:-](?:\D|(?<=\S)\d)*)?)"
)


def example(column: Cells, numbered_names: bool) -> str | None:
    """One of its cells, if most are a number with text, and it has many numbers and few texts.

    Type 1 to Type 20 are names. With `numbered_names`, so is any word before a whole number, as in Room 101.
    """
    filled = [cell for cell in column.distinct if not cells.is_missing(cell)]
    short = (cell for cell in filled if isinstance(cell, str) and len(cell) <= 100)
    found = [each for each in map(_NUMBER_AND_TEXT.fullmatch, short) if each and _has_text(each)]
    numbers, texts = {each["number"] for each in found}, {(each["before"], each["after"]) for each in found}
    if 2 * len(found) <= len(filled) or len(numbers) <= _MANY or 2 * len(texts) > len(numbers):
        return None
    named = all(each["before"][:1].isalpha() and each["number"].isdecimal() for each in found)
    if named and (numbered_names or (min(map(int, numbers)) <= 1 and max(map(int, numbers)) <= 2 * len(numbers))):
        return None
    return found[0][0]


def refuse(column: Cells, numbered_names: bool, advice: str) -> None:
    if (cell := example(column, numbered_names)) is not None:
        raise FewstepError(
            f"{column.where(cell)}: {cell!r} is a number with text that cannot be read as a unit, like most of the "
            f"column. Write plain numbers in one unit. {advice}"
        )


def _has_text(found: re.Match[str]) -> bool:
    """A second number, as in 10/20 or 5+6, makes a code."""
    return bool(found["before"] or found["after"]) and not found["after"][1:2].isdecimal()
