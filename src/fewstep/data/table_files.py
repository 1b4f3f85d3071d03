"""Opening CSV, TSV and Parquet files: finding the separator and the header."""

import contextlib
import csv
import functools
import io
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fewstep.data import cells
from fewstep.data.sources import SUFFIXES
from fewstep.data.tables import Row, Table, as_cell
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SEPARATORS = "\t;,|"  # in order of preference, where two fit equally
_FIRST_ROWS = 60  # among which the header is
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
MAX_LINE = 2**22

Record = tuple[int, list[str]]  # the line on which it ends, and its cells


class _Layout(NamedTuple):
    fit: tuple[int, int]  # the wanted names in the header, and the rows that are as wide
    separator: str
    line: int  # the last before the data
    header: list[str]
    width: int  # with any empty columns at the end


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".tab", ".txt", *_PARQUET, *_WORKBOOKS) and not path.is_dir()


def open_table(path: Path, wanted: Collection[str] = ()) -> Table:
    """`wanted` are names that the header is expected to have, which tells it from any title above it."""
    if not path.is_file():
        raise FewstepError(
            f"{path} {'is not a file' if path.exists() else 'does not exist'}. Give a CSV, TSV or Parquet table."
        )
    if path.suffix.lower() in _WORKBOOKS:
        raise FewstepError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and give that.")
    if path.suffix.lower() in _PARQUET:
        return _parquet(path)
    start, keys = "".join(itertools.islice(_lines(path), 4 * _FIRST_ROWS)), set(map(cells.key, wanted))
    _, separator, line, header, width = max((_layout(start, each, keys) for each in _SEPARATORS), key=lambda x: x.fit)
    if not header:
        raise FewstepError(f"{path} is empty. Give a table with a header and rows.")
    if not cells.is_text(header):
        raise _not_text(path)

    @functools.cache
    def note_total() -> None:
        log.warning("Leaving out the last line of %s, which is a total.", path)

    def rows() -> Iterator[Row]:
        number, held = 0, []  # a row that may be a total waits to see if it is the last
        for at, record in _records(path, separator, len(header)):
            if len(record) <= width and not any(record[len(header) :]):
                record = record[: len(header)]
            if at > line and record != header:  # joined files repeat their header
                held.append(Row(number := number + 1, at, record))
                if not _TOTAL.fullmatch(record[0]):
                    yield from held
                    held.clear()
        if len(held) == 1 < number:
            note_total()
        else:
            yield from held

    return Table(str(path), header, rows, typed=False)


def _not_text(path: Path) -> FewstepError:
    return FewstepError(f"{path} is not text in UTF-8 or UTF-16. Save it as CSV UTF-8.")


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
        try:
            while line := text.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise FewstepError(f"{path} has a line of over {MAX_LINE:,} characters. Put each row on its own.")
                yield line
        except UnicodeError:
            raise _not_text(path) from None


def _records(path: Path, separator: str, width: int) -> Iterator[Record]:
    reader, line = csv.reader(_lines(path), delimiter=separator, skipinitialspace=True), 0
    try:
        for record in reader:
            inside = (part for cell in record for part in cell.split("\n")[1:]) if reader.line_num > line + 1 else ()
            if any(part.count(separator) >= width - 1 for part in inside):
                raise csv.Error("a cell there takes in whole rows")
            line, record = reader.line_num, [cell.strip() for cell in record]
            if any(record):
                yield line, record
    except csv.Error as error:
        raise FewstepError(
            f"{path} cannot be read from line {line + 1}: {error}. Look there for an unclosed quote."
        ) from None


def _layout(start: str, separator: str, wanted: set[str]) -> _Layout:
    """What the start of a file looks like under this separator."""
    reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
    records: list[Record] = []
    with contextlib.suppress(csv.Error):
        for record in itertools.islice((record for record in reader if any(map(str.strip, record))), _FIRST_ROWS):
            records.append((reader.line_num, [cell.strip() for cell in record]))
    if not records:
        return _Layout((0, 0), separator, 0, [], 0)
    ((usual, count),) = Counter(len(record) for _, record in reversed(records)).most_common(1)
    fullest = max(_filled(record) for _, record in records)

    def likeness(record: list[str]) -> tuple[int, bool]:
        wide = len(record) >= usual - 1 and 2 * _filled(record) > fullest
        return len(wanted.intersection(map(cells.key, record))), wide

    first = max(range(len(records)), key=lambda index: likeness(records[index][1]))
    pictured = [any(cell.lower().endswith(SUFFIXES) for cell in record) for _, record in records]
    if any(pictured) and not likeness(records[first][1])[0]:  # a manifest's header is just above its first image
        above = pictured.index(True) - 1
        first = above if above >= 0 and _filled(records[above][1]) >= _filled(records[above + 1][1]) - 1 >= 1 else first
    line, header = records[first]
    agreeing = sum(len(record) >= len(header) for _, record in records[first:]) if _filled(header) > 1 else 0
    fit, width = (likeness(header)[0], agreeing), max(len(header), usual if count > 1 else 0)
    header = header[: max(at for at, cell in enumerate(header, 1) if cell)]
    if pictured[first]:  # it has none
        line, header = line - 1, [f"column {number}" for number in range(1, len(header) + 1)]
    return _Layout(fit, separator, line, header, width)


def _filled(record: Sequence[str]) -> int:
    return sum(map(bool, record))


def _parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    def damaged(error: Exception) -> FewstepError:
        return FewstepError(f"{path} is not a whole Parquet file ({error}). Save it again.")

    try:
        columns = [name for name in pyarrow.parquet.read_schema(path).names if not name.startswith("__index_level_")]
    except (pyarrow.ArrowException, OSError) as error:
        raise damaged(error) from None

    def records() -> Iterator[list[str]]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(1024, columns=columns):
                    values = zip(*(column.to_pylist() for column in batch.columns), strict=True)
                    yield from filter(any, ([as_cell(value) for value in record] for record in values))
        except (pyarrow.ArrowException, OSError) as error:
            raise damaged(error) from None

    return Table(str(path), columns, lambda: (Row(n, None, r) for n, r in enumerate(records(), 1)), typed=True)
