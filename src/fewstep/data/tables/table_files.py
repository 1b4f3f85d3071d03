"""Opening CSV, TSV and Parquet files: finding the encoding, the separator and the header."""

import contextlib
import csv
import functools
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fewstep.data.images.sources import SUFFIXES
from fewstep.data.tables import cells
from fewstep.data.tables.table import Row, Table, typed_rows
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SEPARATORS = "\t;,|"  # in order of preference, where two fit equally
_FIRST_ROWS = 60  # the header is searched for among these
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
# With more code pages to choose from, a Western file that has few accents is often taken for another.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Four non-ASCII characters in a row mean text in another script that was misread as Windows-1252.
_GARBLED = re.compile(r"([^\x00-\x7f])(?!\1{3})[^\x00-\x7f]{3}")
_STARTS_WITH_QUOTATION = re.compile(r'\s*"[^"]*"\s*[^\s"]')  # as in: "Great", he said. Such a cell is not quoted
_EXAMINED_BYTES = 2**27
MAX_LINE = 2**22

Record = tuple[int, list[str]]  # the line on which it ends, and its cells


class _Layout(NamedTuple):
    fit: tuple[int, int]  # how many wanted names the header has, and how many rows are as wide as it
    separator: str
    line: int  # the last line before the data
    header: list[str]
    width: int  # including any empty columns at the end


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".tab", ".txt", *_PARQUET, *_WORKBOOKS) and not path.is_dir()


def open_table(path: Path, wanted: Collection[str] = ()) -> Table:
    """Open a table. `wanted` are column names to expect, which help to tell the header from a title above it."""
    if not path.is_file():
        raise FewstepError(
            f"{path} {'is not a file' if path.exists() else 'does not exist'}. Give a CSV, TSV or Parquet table."
        )
    if path.suffix.lower() in _WORKBOOKS:
        raise FewstepError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and give that.")
    if path.suffix.lower() in _PARQUET:
        return _parquet(path)
    encoding = _encoding(path)
    start, keys = "".join(itertools.islice(_lines(path, encoding), 4 * _FIRST_ROWS)), set(map(cells.key, wanted))
    _, separator, line, header, width = max((_layout(start, each, keys) for each in _SEPARATORS), key=lambda x: x.fit)
    if not header:
        raise FewstepError(f"{path} is empty. Give a table with a header and rows.")
    if not cells.is_text(header):
        raise _not_text(path)

    @functools.cache
    def note_total() -> None:
        log.warning("Leaving out the last line of %s, which is a total.", path)

    def rows() -> Iterator[Row]:
        number, held = 0, []  # a row that looks like a total is held back, and dropped if it is the last
        for at, record in _records(path, encoding, separator, len(header)):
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

    def count(most: int) -> int:
        filled = filter(any, csv.reader(_lines(path, encoding), delimiter=separator))
        with contextlib.suppress(csv.Error):  # reading the rows will name the line
            return sum(1 for _ in itertools.islice(filled, line, line + most + 1))
        return 0

    return Table(str(path), header, rows, count, separator)


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a text file, in any of the encodings that a table may have."""
    return _lines(path, _encoding(path))


def _not_text(path: Path) -> FewstepError:
    return FewstepError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")


def _encoding(path: Path) -> str:
    import chardet

    with path.open("rb") as file:
        start = file.read(min(path.stat().st_size, _EXAMINED_BYTES))
    found = chardet.detect(start, max_bytes=_EXAMINED_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None)
    if found["encoding"] is None:
        raise _not_text(path)
    return found["encoding"]


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, errors="surrogateescape") as text:
        try:
            while line := text.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise FewstepError(f"{path} has a line of over {MAX_LINE:,} characters. Put each row on its own.")
                if encoding == "Windows-1252" and _GARBLED.search(line):
                    raise _not_text(path)
                yield line
        except UnicodeError:
            raise _not_text(path) from None


def _records(path: Path, encoding: str, separator: str, width: int) -> Iterator[Record]:
    lines, copies = itertools.tee(_lines(path, encoding))
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for record in reader:
            written = list(itertools.islice(copies, reader.line_num - line))
            if written[1:]:
                _check_quotes(written, separator, width)
            elif '"' in written[0] and len(plain := written[0].split(separator)) == len(record):
                record = [
                    raw if _STARTS_WITH_QUOTATION.match(raw) else cell for raw, cell in zip(plain, record, strict=True)
                ]
            line, record = reader.line_num, [cell.strip() for cell in record]
            if any(record):
                yield line, record
    except csv.Error as error:
        raise FewstepError(
            f"{path} cannot be read from line {line + 1}: {error}. Look there for an unclosed quote."
        ) from None


def _check_quotes(lines: Sequence[str], separator: str, width: int) -> None:
    """Check a row that spans several lines for an unclosed quote, or for two stray ones."""
    next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    first, *others = ([cells.is_number(cell.strip()) for cell in line.split(separator)] for line in lines)
    if len(first) == width and (any(first) or (separator == "\t" and width > 1)) and first in others:
        raise csv.Error("a cell there takes in whole rows")


def _layout(start: str, separator: str, wanted: set[str]) -> _Layout:
    """Find the header in the start of a file, assuming this separator, and score how well it fits."""
    reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
    records: list[Record] = []
    with contextlib.suppress(csv.Error):
        for record in itertools.islice((record for record in reader if any(map(str.strip, record))), _FIRST_ROWS):
            records.append((reader.line_num, [cell.strip() for cell in record]))
    if not records:
        return _Layout((0, 0), separator, 0, [], 0)
    ((usual, count),) = Counter(len(record) for _, record in reversed(records)).most_common(1)
    fullest = max(_filled(record) for _, record in records)

    def header_score(record: list[str]) -> tuple[int, bool]:
        wide = len(record) >= usual - 1 and 2 * _filled(record) > fullest
        return len(wanted.intersection(map(cells.key, record))), wide

    first = max(range(len(records)), key=lambda index: header_score(records[index][1]))
    names_image = [any(cell.lower().endswith(SUFFIXES) for cell in record) for _, record in records]
    if any(names_image) and not header_score(records[first][1])[0]:  # a manifest's header is just above its first image
        above = names_image.index(True) - 1
        first = above if above >= 0 and _filled(records[above][1]) >= _filled(records[above + 1][1]) - 1 >= 1 else first
    line, header = records[first]
    agreeing = sum(len(record) >= len(header) for _, record in records[first:]) if _filled(header) > 1 else 0
    fit, width = (header_score(header)[0], agreeing), max(len(header), usual if count > 1 else 0)
    header = header[: max(at for at, cell in enumerate(header, 1) if cell)]
    if names_image[first]:  # a manifest without a header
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
        with pyarrow.parquet.ParquetFile(path) as file:
            schema, count = file.schema_arrow, file.metadata.num_rows
        declared = (schema.pandas_metadata or {}).get("columns", ())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise damaged(error) from None
    columns = [name for name in schema.names if not name.startswith("__index_level_")]
    categorical = [column.get("field_name") for column in declared if column.get("pandas_type") == "categorical"]

    def records() -> Iterator[tuple[object, ...]]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(1024, columns=columns):
                    yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
        except (pyarrow.ArrowException, OSError) as error:
            raise damaged(error) from None

    return Table(str(path), columns, lambda: typed_rows(records()), lambda _: count, categorical=categorical)
