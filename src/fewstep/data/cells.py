"""What the text of a cell means: a number or a date as people and spreadsheets spell them, or nothing."""

import datetime
import functools
import re
import unicodedata
from collections.abc import Callable, Sequence

from fewstep.errors import FewstepError

MISSING = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "–", "—", "."))
LARGEST = 1e30  # well inside float32

_ORNAMENTS = re.compile(r"\s*[$€£¥₹]\s*|\s+(?=%)|(?<=\d)[\s'’](?=\d{3}(?!\d))")
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 are each two numbers
_NUMBERS = {  # thousands are never grouped before an exponent, so 2,462e-5 has a decimal comma
    mark: re.compile(
        rf"[+-]?((\d+([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{mark}]\d*)?)"
    )
    for mark, group in (".,", ",.")
}
_DATE = re.compile(
    r"(\w+,? )?(\d{1,4}([-/.])\d{1,2}\3\d{1,4}|\d{1,2}\w{0,2}[-. ]+[a-z]{3,9}[-., ]+\d{2,4}"
    r"|[a-z]{3,9}\.? \d{1,2}\w{0,2},? \d{4})([t ,].{0,30})?",
    re.IGNORECASE,
)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def key(name: str) -> str:
    """What is left of a column's name or a category when letter case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_text(record: Sequence[str]) -> bool:
    """False where the file had bytes that are not of its encoding."""
    return not _UNDECODED.search("".join(record))


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_number(cell: str) -> bool:
    bare = _bare(cell)[0]
    return any(pattern.fullmatch(bare) for pattern in _NUMBERS.values())


def decimal_mark(cell: str) -> str | None:
    """The decimal mark that this cell alone proves."""
    bare = _bare(cell)[0]
    marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(bare)]
    return marks[0] if len(marks) == 1 else None


def number(cell: str, mark_nearby: Callable[[], str | None]) -> float:
    """`mark_nearby` gives the decimal mark of other cells, and is asked only if this one could be read in two ways."""
    bare, divisor = (cell, 1) if cell.replace(".", "", 1).isdecimal() else _bare(cell)
    mark = decimal_mark(cell) if "," in bare or bare.count(".") > 1 else "."
    if _EITHER.fullmatch(bare):
        mark = mark_nearby() or mark
        if mark is None:
            raise FewstepError(
                f"{cell!r} could have a decimal comma or a thousands separator. Write it with a decimal point, or none"
            )
    if mark is None or not _NUMBERS[mark].fullmatch(bare):
        raise FewstepError(f"{cell[:60]!r} is not a number. Correct it, or leave the cell empty")
    value = float(bare.replace("," if mark == "." else ".", "").replace(",", ".")) / divisor
    if abs(value) > LARGEST:
        raise FewstepError(f"{cell[:60]!r} is past the limit of {LARGEST:g}. Correct it, or leave the cell empty")
    return value


def _bare(cell: str) -> tuple[str, int]:
    """The digits and marks, and what to divide by. Accountants' brackets are a minus."""
    bare = _ORNAMENTS.sub("", cell.replace("．", ".")).replace("−", "-")
    if bare.startswith("(") and bare.endswith(")"):
        bare = f"-{bare[1:-1]}"
    return (bare[:-1], 100) if bare.endswith("%") else (bare, 1)


@functools.lru_cache(4096)
def date_readings(cell: str) -> dict[bool, float]:
    """Days since 1970, by whether the day comes before the month, for each order in which the cell is a date."""
    from dateutil import parser

    if len(cell) > 60 or not _DATE.fullmatch(cell):
        return {}
    parts = re.match(r"(?:\w+,? )?(\d{1,2})[-/.](\d{1,2})[-/.]", cell)
    readings = {}
    for day_first in (True, False):
        if parts and int(parts[2 if day_first else 1]) > 12:
            continue
        try:
            moment = parser.parse(cell, dayfirst=day_first and parts is not None)
            readings[day_first] = (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) / datetime.timedelta(
                1
            )
        except (ValueError, OverflowError):
            continue
    return readings


def date(cell: str, day_first_nearby: Callable[[], bool | None]) -> float:
    """`day_first_nearby` gives the order in other cells, and is asked only if this one could be read in two ways."""
    readings = date_readings(cell)
    if not readings:
        raise FewstepError(f"{cell[:60]!r} is not a date. Write it as YYYY-MM-DD, or leave the cell empty")
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if (day_first := day_first_nearby()) is None:
        raise FewstepError(f"{cell!r} could start with the day or with the month. Write dates as YYYY-MM-DD")
    return readings[day_first]
