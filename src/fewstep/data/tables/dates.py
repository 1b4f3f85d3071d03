"""Parsing dates in the spellings of people and spreadsheets. The column decides what one cell leaves ambiguous."""

import datetime
import functools
import itertools
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from fewstep.errors import FewstepError

EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)

_NEAR_FUTURE = 10  # years
_UNCLEAR_FUTURE = 15  # a column centred up to this many years ahead may hold due dates, or births a century earlier
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_WEEKDAY = r"(?:[^\W\d]+\.?,? )?"
_MONTH = r"(?P<month>[a-z]{3,9})"
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d{2})"
_FORMS = [
    re.compile(rf"{_WEEKDAY}{form}(?:(?:t|,? (?:at )?|,) *(?P<time>\d.*))?", re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d{1,2})(?P=mark)(?P<day>\d{1,2})(?P<zone>z|[+-]\d\d:\d\d)?",
        rf"(?P<first>\d{{1,2}})(?P<mark>[-/.]) ?(?P<second>\d{{1,2}})(?P=mark) ?{_YEAR}",
        rf"{_DAY}[-./ ]+{_MONTH}[-./, ]+{_YEAR}",
        rf"{_MONTH}\.? +{_DAY},? {_YEAR}",
        rf"(?P<year>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}",
    )
]
_TIME = re.compile(
    r"(?P<hour>\d{1,2})(?:[:.]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?:z|utc|gmt)? ?"
    r"(?:(?P<sign>[+-])(?P<hours>\d{1,2}):?(?P<minutes>\d\d)?(?: \(.*\)| [a-z]+|\[.*\])?)?",
    re.IGNORECASE,
)


class Parts(NamedTuple):
    year: str
    month: int
    day: int
    ordered: bool  # False for 04/05/2024, whose day and month may be the other way round
    time: str

    @property
    def day_first(self) -> bool | None:
        """Whether the day comes first, or None if this date alone does not show it."""
        return None if self.ordered or (self.day > 12) == (self.month > 12) else self.day > 12


@functools.lru_cache(4096)
def parts(cell: str) -> Parts | None:
    """Split a date into its parts, or return None if the text does not look like a date."""
    cell = " ".join(cell.split()) if len(cell) <= 100 else ""
    for found in filter(None, (form.fullmatch(cell) for form in _FORMS)):
        named = found.groupdict()
        time = named["time"] or "0:00" + (named.get("zone") or "")
        if "first" in named:
            return Parts(named["year"], int(named["second"]), int(named["first"]), False, time)
        name = named["month"].lower()
        month = int(name) if name.isdecimal() else next((n for n, m in enumerate(_MONTHS, 1) if m.startswith(name)), 0)
        if month or name.isdecimal():
            return Parts(named["year"], month, int(named["day"]), True, time)
    return None


def days(cell: object, day_first_nearby: Callable[[], bool | None], first_year: int) -> float:
    """Convert a date to days since 1970 in UTC. A two-digit year is one of the hundred from `first_year`.

    `day_first_nearby` gives the order in other cells, and is called only if this one is ambiguous.
    """
    if isinstance(cell, datetime.datetime):
        moment = cell
    elif isinstance(cell, datetime.date):
        moment = datetime.datetime.combine(cell, datetime.time())
    else:
        moment = _parse(str(cell), day_first_nearby, first_year)
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - EPOCH) / datetime.timedelta(1)


def shown(days: float) -> str:
    ordinal = min(max(1, EPOCH.toordinal() + int(days // 1)), datetime.date.max.toordinal())
    return datetime.date.fromordinal(ordinal).isoformat()


def year_of(days: float) -> int:
    return 1970 + int(days // 365.2425)


def first_year(years: Collection[str], this_year: int) -> int | None:
    """Return the first of the hundred years that a column's two-digit years stand for, or None if that is unclear.

    They are taken to be in the past or the near future, and near the column's four-digit years. If it has none, they
    are taken to be as close together as possible.
    """
    short = sorted({int(year) for year in years if len(year) == 2})
    if full := [int(year) for year in years if len(year) == 4]:
        first = (min(full) + max(full)) // 2 - 49
        latest = max(this_year, max(full) + _NEAR_FUTURE)
        return first if all(this_year - 100 < first + (year - first) % 100 <= latest for year in short) else None
    gap, last = max((after - year, year) for year, after in itertools.pairwise([*short, short[0] + 100]))
    latest, span = this_year - (this_year - last) % 100, 100 - gap
    if latest + 100 <= this_year + _NEAR_FUTURE and gap > 2 * _NEAR_FUTURE:
        latest += 100
    elif latest + 100 - span / 2 <= this_year + _UNCLEAR_FUTURE:
        return None
    if span > 50 and latest - span <= this_year - 100:
        return None
    return latest - span - (gap - 1) // 2


def _parse(cell: str, day_first_nearby: Callable[[], bool | None], first_year: int) -> datetime.datetime:
    not_a_date = FewstepError(f"{cell[:60]!r} is not a date. Write it as YYYY-MM-DD, or leave the cell empty")
    if (found := parts(cell)) is None:
        raise not_a_date
    day_first = True if found.ordered or found.day == found.month else found.day_first
    if day_first is None and found.day <= 12 and (day_first := day_first_nearby()) is None:
        raise FewstepError(f"{cell!r} could start with the day or with the month. Write dates as YYYY-MM-DD")
    year = int(found.year) if len(found.year) == 4 else first_year + (int(found.year) - first_year) % 100
    if (time := _TIME.fullmatch(found.time)) is None:
        raise FewstepError(
            f"{cell[:60]!r} has a time or a time zone that is not clear. Write it as 14:30, or with an offset as "
            "14:30+02:00"
        )
    hour, minute, second, hours, minutes = (int(time[n] or 0) for n in ("hour", "minute", "second", "hours", "minutes"))
    if time["half"] and hour <= 12:
        hour = hour % 12 + (12 if time["half"].lower() == "p" else 0)
    microsecond = int((time["fraction"] or "").ljust(6, "0")[:6])
    month, day = (found.month, found.day) if day_first else (found.day, found.month)
    try:
        zone = datetime.timezone(datetime.timedelta(hours=hours, minutes=minutes) * (-1 if time["sign"] == "-" else 1))
        return datetime.datetime(year, month, day, hour, minute, second, microsecond, zone)
    except ValueError:
        raise not_a_date from None
