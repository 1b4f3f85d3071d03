"""Opening CSV, TSV and Parquet files: finding the separator and the header."""

import csv
import io
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from fewstep.data import cells
from fewstep.data.sources import SUFFIXES
from fewstep.data.tables import Row, Table, as_cell
from fewstep.errors import FewstepError

_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SEPARATORS = "\t;,|"  # in order of preference, where two fit equally
_FIRST_ROWS = 60  # among which the header is
MAX_LINE = 2**22

Record = tuple[int, list[str]]  # the line on which it ends, and its cells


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
    _, separator, (line, header) = max((_header(start, each, keys) for each in _SEPARATORS), key=lambda fit: fit[0])
    if not header:
        raise FewstepError(f"{path} is empty. Give a table with a header and rows.")
    while not header[-1]:
        header.pop()
    if any(cell.lower().endswith(SUFFIXES) for cell in header):  # a manifest with no header
        line, header = line - 1, [f"column {number}" for number in range(1, len(header) + 1)]

    def rows() -> Iterator[Row]:
        below = ((at, record) for at, record in _records(path, separator) if at > line)
        fitted = ((at, record if any(record[len(header) :]) else record[: len(header)]) for at, record in below)
        data = ((at, record) for at, record in fitted if record != header)  # joined files repeat their header
        return (Row(number, at, record) for number, (at, record) in enumerate(data, 1))

    return Table(str(path), header, rows, typed=False)


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
        try:
            while line := text.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise FewstepError(
                        f"{path} has a line of over {MAX_LINE:,} characters. Give a table, a row to a line."
                    )
                yield line
        except UnicodeError:
            raise FewstepError(f"{path} is not text in UTF-8 or UTF-16. Save it as CSV UTF-8.") from None


def _records(path: Path, separator: str) -> Iterator[Record]:
    reader, line = csv.reader(_lines(path), delimiter=separator, skipinitialspace=True), 0
    try:
        for record in reader:
            record = [cell.strip() for cell in record]
            if reader.line_num - line > 100:
                raise csv.Error("a cell runs over 100 lines")
            line = reader.line_num
            if any(record):
                yield line, record
    except csv.Error as error:
        raise FewstepError(
            f"{path} cannot be read from line {line + 1}: {error}. Look there for an unclosed quote."
        ) from None


def _header(start: str, separator: str, wanted: set[str]) -> tuple[tuple[int, int], str, Record]:
    """How well the separator fits the start of the file, and the header under it."""
    reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
    records: list[Record] = []
    try:
        for record in itertools.islice((record for record in reader if any(map(str.strip, record))), _FIRST_ROWS):
            records.append((reader.line_num, [cell.strip() for cell in record]))
    except csv.Error:
        pass
    if not records:
        return (0, 0), separator, (0, [])
    widths = Counter(len(record) for _, record in records)
    usual, fullest = max(widths, key=lambda width: (widths[width], width)), max(_filled(r) for _, r in records)

    def likeness(candidate: Record) -> tuple[int, bool]:
        record = candidate[1]
        return len(wanted.intersection(map(cells.key, record))), len(record) >= usual - 1 and 2 * _filled(
            record
        ) > fullest

    line, header = max(records, key=likeness)
    agreeing = sum(len(record) >= len(header) > 1 for at, record in records if at >= line)
    return (likeness((line, header))[0], agreeing if _filled(header) > 1 else 0), separator, (line, header)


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
