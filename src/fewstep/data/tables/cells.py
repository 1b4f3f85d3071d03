"""Parsing one cell: a missing value, a name, or a number in the spellings of people and spreadsheets."""

import datetime
import decimal
import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from fewstep.errors import FewstepError

Cell: TypeAlias = object  # text from a text file; from a typed source, also None, a number, a bool or a date

LARGEST = 1e30  # well inside float32
_ABSENT = frozenset(("", "n/a", "#n/a", "<na>", "nan", "null"))
_PLACEHOLDERS = frozenset(("na", "nat", "none", "?", "-", "--", "–", "—", "."))  # among categories, these are values

CLOCK = "h:mm"  # the unit of a time such as 10:42, which is read as hours

_TIME = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s?([ap])\.?m\.?)?", re.IGNORECASE)
_CURRENCY_CODES = (  # listed explicitly, since SKU 55 and LOT 55 are not amounts of money
    "AED|ARS|AUD|BDT|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|MXN|MYR|NGN|"
    r"NOK|NZD|PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR|Rs\.?|Rp|kr\.?"
)
_SIGN = r"(?:\b(?:US|AU|CA|HK|NZ|MX|NT|[ACRS]))?\$|[€£¥₹₩₽₺₪₫₱฿]"
_CURRENCY = re.compile(rf"{_SIGN}|(?<![\w\s])(?:{_CURRENCY_CODES})(?=\s[-−(]?\d|[1-9])")
_DECORATION = re.compile(rf"\s*(?:{_CURRENCY.pattern})\s*|\s+(?=%)|(?<=\d)[\s'’](?=\d{{3}}(?!\d))")
_SYMBOL = r"[^\W\d_]{1,12}(?:\^-?\d|⁻[¹²³]|(?:(?<=[ms])|(?<=ft)|(?<=in))[23])?"  # kW, m2, s^-1
_UNIT = re.compile(
    rf"(?<=\d)\s?((?:°\s?|/|(?!or |and |no )[^\W\d_]{{1,3}} )?{_SYMBOL}"
    rf"(?:(?:[/·]| per )(?:\d+(?:\.\d+)? ?)?{_SYMBOL}){{0,3}}"
    r"\.?(?: \([^\W\d_]{1,20}\))?|[°℃℉‰])$"
)
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))  # soft hyphens, and marks of no width
_WHOLE = re.compile(r"(-?\d+)\.0")
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_PLAIN = re.compile(r"-?\d{1,20}(\.(\d{1,2}|\d{4,}))?")  # numbers that `float` reads correctly in any locale
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 each have two readings
_NUMBERS = {  # thousands are never grouped before an exponent, so 2,462e-5 has a decimal comma
    mark: re.compile(
        rf"[+-]?((\d+([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{mark}]\d*)?)"
    )
    for mark, group in (".,", ",.")
}


def from_value(value: Any) -> Cell:
    """Convert a Python, NumPy, torch, pandas or Arrow value to a plain one. A missing one is None, a list JSON."""
    if isinstance(value, np.datetime64 | np.timedelta64):  # `item` would turn nanoseconds into an int
        value = value.astype(f"{value.dtype.char}8[us]")
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str):
        return value.strip()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, float | decimal.Decimal):
        return None if math.isnan(value) else float(value)
    if isinstance(value, list | set | frozenset) or getattr(value, "ndim", 0) == 1:
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return json.dumps([from_value(item) for item in items], ensure_ascii=False, default=str)
    return value if isinstance(value, int | datetime.date | datetime.timedelta) else str(value)


def text(cell: Cell) -> str:
    """Return the cell as text. 7.0 becomes "7", since whole numbers with gaps are usually stored as floats."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return "" if cell is None else cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def tidy(name: str) -> str:
    """Normalise a name's spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).translate(_INVISIBLE).split())


def key(name: str) -> str:
    """Normalise a name's spacing, Unicode form and letter case."""
    return tidy(name).casefold()


def name_key(name: str) -> str:
    """Normalise the name of a task or a class: as `key`, and "7.0" becomes "7"."""
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else key(name)


def same_name(cell: Cell, name: str) -> bool:
    """Whether a cell spells this name. The number 7 matches "07", which a data frame would have converted."""
    if is_typed_number(cell) and is_plain(name):
        return cell == (float(name) if "." in name else int(name))
    return name_key(text(cell)) == name_key(name)


def is_text(record: Sequence[str]) -> bool:
    """Whether a row is free of NULs, and of bytes that its file's encoding could not decode."""
    return not _UNDECODED.search("".join(record))


def is_absent(cell: Cell) -> bool:
    """Whether the cell is missing in any kind of column."""
    return cell is None or (isinstance(cell, str) and cell.lower() in _ABSENT)


def is_missing(cell: Cell) -> bool:
    """Whether the cell is missing in a column of numbers or dates."""
    return is_absent(cell) or (isinstance(cell, str) and cell.lower() in _PLACEHOLDERS)


def is_typed_number(cell: Cell) -> TypeGuard[float]:
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def is_plain(cell: str) -> bool:
    """Whether the cell is a number with no unit and only one possible reading, as most are."""
    return _PLAIN.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with or without a unit."""
    if is_plain(cell) or is_time(cell):
        return True
    bare = _strip_unit(cell)[0]
    return any(pattern.fullmatch(bare) for pattern in _NUMBERS.values())


def is_time(cell: str) -> bool:
    """Whether it is a time of day or a duration, such as 10:42."""
    return _TIME.fullmatch(cell) is not None


def suffix(cell: str) -> str:
    """Return the unit that follows a number, such as kW."""
    found = None if cell[-2:].isdecimal() or is_time(cell) else _UNIT.search(cell)
    return found[1] if found else ""


def currency(cell: str) -> str:
    """Return the cell's currency sign, or the currency code before its number."""
    return sign[0] if (sign := _CURRENCY.search(cell)) else ""


def unit(cell: str) -> str:
    """Return a number's suffix, currency or percent sign."""
    return CLOCK if is_time(cell) else suffix(cell) or currency(cell) or ("%" if "%" in cell else "")


def unit_key(name: str) -> str:
    """Normalise a unit for comparison: KW equals kW and days equals day, but mW differs from MW."""
    folded = key(name).replace(" ", "").replace("^", "").removesuffix(".")
    folded = folded.removesuffix("s") if len(folded) > 2 else folded
    return name[0] + folded[1:] if name[:1] == "M" and len(folded) <= 3 else folded


def decimal_mark(cell: str) -> str | None:
    """Return the cell's decimal mark, or None if the cell alone does not decide it."""
    bare = _strip_unit(cell)[0]
    marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(bare)]
    return marks[0] if len(marks) == 1 else None


def number(cell: Cell, mark_nearby: Callable[[], str | None]) -> float:
    """Parse a number. `mark_nearby` gives other cells' decimal mark, and is called only if this one is ambiguous."""
    if isinstance(cell, str) and is_plain(cell):
        return float(cell)
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if isinstance(cell, str) and (time := _TIME.fullmatch(cell)):
        hour = int(time[1])
        if time[4] and hour <= 12:
            hour = hour % 12 + (12 if time[4].lower() == "p" else 0)
        return hour + int(time[2]) / 60 + float(time[3] or 0) / 3600
    value = cell if is_typed_number(cell) else _parse(text(cell), mark_nearby)
    if abs(value) > LARGEST:
        raise FewstepError(f"{text(cell)[:60]!r} is past the limit of {LARGEST:g}. Correct it, or leave the cell empty")
    return float(value)


def _parse(cell: str, mark_nearby: Callable[[], str | None]) -> float:
    bare, divisor = _strip_unit(cell)
    mark = decimal_mark(cell) if "," in bare or bare.count(".") > 1 else "."
    if _AMBIGUOUS.fullmatch(bare) and (mark := mark_nearby()) is None:
        raise FewstepError(
            f"{cell!r} could have a decimal {'comma' if ',' in bare else 'point'} or a thousands separator. "
            "Write it with no separator, or add a 0 to its decimals"
        )
    if mark is None or not _NUMBERS[mark].fullmatch(bare):
        raise FewstepError(f"{cell[:60]!r} is not a number. Correct it, or leave the cell empty")
    return float(bare.replace("," if mark == "." else ".", "").replace(",", ".")) / divisor


def _strip_unit(cell: str) -> tuple[str, int]:
    """Strip a number of its unit and currency, and return it with its divisor: 100 for a percentage, else 1."""
    bare = _DECORATION.sub("", cell.removesuffix(suffix(cell)).rstrip().replace("．", ".")).replace("−", "-")
    if bare.startswith("(") and bare.endswith(")"):  # accountants' brackets mean a minus
        bare = f"-{bare[1:-1]}"
    return (bare[:-1], 100) if bare.endswith("%") else (bare, 1)
