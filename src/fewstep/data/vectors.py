"""Reading vectors of numbers from arrays, NumPy's files, tables, and columns of lists."""

import contextlib
import itertools
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewstep.data.examples import pairs
from fewstep.data.groups import Groups, assign_splits
from fewstep.data.tables import cells
from fewstep.data.tables.table import Row, Table
from fewstep.data.tables.table_files import is_table, open_table
from fewstep.data.tables.table_formats import Formats
from fewstep.data.tables.targets import usual_spellings
from fewstep.errors import FewstepError

MAX_NUMBERS = 100_000_000  # in a support set, of which fitting holds several copies in float64
_DAMAGE = (ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


class VectorSet(Groups):
    """Vectors (examples, width) in classes, which are named by their labels as text."""

    kind = "vector"

    def __init__(self, x: NDArray[np.float32], labels: Sequence[Any], split_seed: int, held_out: int) -> None:
        spellings, classes = usual_spellings(map(str, labels), "The labels", images=False), dict[str, list[int]]()
        for row, label in enumerate(labels):
            classes.setdefault(spellings[str(label)], []).append(row)
        sizes = {name: len(classes[name]) for name in sorted(classes)}
        super().__init__(sizes, assign_splits(sizes, {}, split_seed, held_out))
        self.values = x[[row for name in sizes for row in classes[name]]]


def holds_vectors(dataset: Any) -> bool:
    """Whether an object is a Dataset or a list of (vector, label) pairs, as far as its first item shows."""
    with contextlib.suppress(TypeError, LookupError, ValueError):
        example, _ = dataset[0]
        return _is_list(example) and not _is_list(example[0])
    return False


def labelled_arrays(examples: Any, labels: Iterable[Any] | None) -> tuple[str, Sequence[Any], Iterable[Any]]:
    """Return a name for a support set that is not a table, its vectors and its labels."""
    name = "The data"
    if isinstance(examples, str | os.PathLike):
        name, (examples, labels) = os.fspath(examples), _load(Path(examples), ["x", "y"])
    elif labels is None:
        if isinstance(examples, np.ndarray | Tensor | Mapping):
            raise FewstepError("The vectors need `labels`, one for each.")
        examples, labels = pairs(examples, None)
    vectors = _rows_of(examples, name)
    if len(vectors) and not _is_list(vectors[0]):
        raise FewstepError(f"{name} is one list of values. Give a row for each example: (examples, width).")
    return name, vectors, labels


def unlabelled_array(source: Any) -> tuple[str, Any]:
    """Return a name for inputs that are not a table, and their vectors. One vector becomes a batch of one."""
    name = "The data"
    if isinstance(source, str | os.PathLike):
        name, (source,) = os.fspath(source), _load(Path(source), ["x"])
    vectors = _rows_of(source, name)
    return name, _array_of(vectors, name)[None] if len(vectors) and not _is_list(vectors[0]) else vectors


def _load(path: Path, keys: Sequence[str]) -> list[NDArray[Any]]:
    """Read these arrays of an .npz file, or map the one array of an .npy file. A pickle is never opened."""
    if path.suffix.lower() not in (".npy", ".npz") or not path.is_file():
        problem = "is not a file of vectors" if path.exists() else "does not exist"
        raise FewstepError(f"{path} {problem}. Give an .npz or .npy file, or a CSV, TSV or Parquet table.")
    try:
        if not zipfile.is_zipfile(path):
            found: dict[str, NDArray[Any]] = {"x": np.lib.format.open_memmap(path, "r")}
            held = "holds one array"
        else:
            with np.load(path, allow_pickle=False) as file:
                sizes = {member.filename.removesuffix(".npy"): member.file_size for member in file.zip.infolist()}
                if (size := sum(sizes.get(key, 0) for key in keys)) > 8 * MAX_NUMBERS:
                    raise FewstepError(
                        f"{path} unpacks to {size / 1e6:,.0f} MB, and the limit is {8 * MAX_NUMBERS / 1e6:,.0f} MB. "
                        "Adapt to fewer examples. To predict, use an .npy file, which may have any size."
                    )
                found = {key: np.asarray(file[key]) for key in keys if key in sizes}
                held = f"holds the arrays {', '.join(sizes)[:100]}"
    except FewstepError:
        raise
    except _DAMAGE as error:
        if "object" in str(error).lower():
            raise FewstepError(
                f"{path} holds Python objects, and opening those could run code. Save vectors as "
                "numpy.array(x, dtype=float), and text labels as numpy.array(y, dtype=str)."
            ) from None
        raise FewstepError(f"{path} is damaged or is not NumPy's ({str(error)[:100]}). Save it again.") from None
    if missing := [key for key in keys if key not in found]:
        arguments = ", ".join({"x": "x=vectors", "y": "y=labels"}[key] for key in keys)
        raise FewstepError(f"{path} {held}, and none named {missing[0]}. Save it with numpy.savez(file, {arguments}).")
    return [found[key] for key in keys]


def _rows_of(vectors: Any, name: str) -> Any:
    """Return vectors as an array or a list, without converting a mapped file."""
    vectors = vectors.to_numpy() if hasattr(vectors, "iloc") else vectors
    if isinstance(vectors, Tensor) or (isinstance(vectors, np.ndarray) and vectors.dtype != object):
        if (array := _array_of(vectors, name)).ndim not in (1, 2):
            raise FewstepError(f"{name} has the shape {array.shape}. Give a row for each example: (examples, width).")
        return array
    if isinstance(vectors, Mapping) or not isinstance(vectors, Iterable) or hasattr(vectors, "toarray"):
        raise FewstepError(f"Give vectors as a dense array, lists or a data frame, not as a {type(vectors).__name__}.")
    return list(vectors)


def _array_of(values: Any, where: str) -> NDArray[Any]:
    """Convert numbers to an array, in which any that are missing are NaN."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if isinstance(values, Tensor):
            values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
        elif isinstance(values, str):  # a list as a CSV file holds it
            values = np.array(values[1:-1].split("," if "," in values else None), float) if _is_list(values) else None
        elif isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float), math.nan)
        if (array := np.asarray(values)).dtype == object and array.ndim == 1:
            array = np.array([math.nan if (value := cells.from_value(each)) is None else value for each in array])
        if array.dtype.kind in "biuf":
            return array
    raise FewstepError(f"{where} holds something other than real numbers. Give vectors of numbers.")


def as_vector(values: Any, where: str) -> NDArray[np.float64]:
    vector = _array_of(values, where).astype(np.float64)
    if vector.ndim != 1 or not len(vector):
        raise FewstepError(f"{where} has the shape {vector.shape}. Give one flat vector for each example.")
    if not (usable := np.abs(vector) <= cells.LARGEST).all():
        place = int(usable.argmin())
        raise FewstepError(
            f"{where} has {vector[place]:g} as its number {place + 1}. Every number must be present, and at most "
            f"{cells.LARGEST:g} in size. Correct it, or remove the row."
        )
    return vector


def stack_vectors(vectors: Iterable[NDArray[np.float64]], names: Sequence[str]) -> NDArray[np.float64]:
    """Stack the vectors of a support set, whose size is checked at the first of them."""
    x = np.empty((0, 0))
    for row, vector in enumerate(vectors):
        if row == 0:
            check_size(len(names), len(vector), "numbers")
            x = np.empty((len(names), len(vector)))
        if len(vector) != x.shape[1]:
            raise FewstepError(
                f"{names[row]} has {len(vector):,} number(s), and the first row has {x.shape[1]:,}. Give vectors of "
                "one width."
            )
        x[row] = vector
    if not len(x):
        raise FewstepError("The support set is empty. Give a vector and a label for each example.")
    return x


def check_size(examples: int, width: int, what: str) -> None:
    if examples * width > MAX_NUMBERS:
        raise FewstepError(
            f"The support set has {examples:,} examples and {width:,} {what}, and their product may be at most "
            f"{MAX_NUMBERS:,}. Give fewer examples."
        )


def as_table(source: Any, wanted: Sequence[str]) -> Table | None:
    """Open a data frame or a table's file, keeping cells that are lists as they are. Anything else gives None."""
    if hasattr(source, "iloc") and source.ndim == 2:
        columns = [str(name) for name in source.columns]
        return typed_table("The data", columns, lambda: source.itertuples(index=False, name=None), len(source))
    if not isinstance(source, str | os.PathLike) or not is_table(path := Path(source)):
        return None
    if not (table := open_table(path, wanted)).typed:
        return table
    import pyarrow
    import pyarrow.parquet

    def records() -> Iterator[tuple[Any, ...]]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(1024, columns=table.columns):
                    yield from zip(*map(values, batch.columns), strict=True)
        except (pyarrow.ArrowException, OSError) as error:
            raise FewstepError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None

    def values(column: Any) -> Any:
        return column.to_numpy(zero_copy_only=False) if pyarrow.types.is_nested(column.type) else column.to_pylist()

    metadata = pyarrow.parquet.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    count = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))

    def count_rows(most: int) -> int:  # asked only before the table is held whole
        check_size(metadata.num_rows, count // max(1, metadata.num_rows), "numbers")
        return metadata.num_rows

    return Table(table.name, table.columns, lambda: _numbered(records()), count_rows)


def typed_table(name: str, columns: Sequence[str], records: Callable[[], Iterable[Any]], count: int) -> Table:
    return Table(name, columns, lambda: _numbered(records()), lambda _: count)


def _numbered(records: Iterable[Sequence[Any]]) -> Iterator[Row]:
    return (Row(number, None, record) for number, record in enumerate(records, 1))


def _is_list(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.startswith("[") and cell.endswith("]")
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def list_columns(table: Table) -> list[int]:
    rows = list(itertools.islice(table.complete_rows(), 100))
    return [place for place in range(len(table.columns)) if any(_is_list(row.values[place]) for row in rows)]


def row_reader(formats: Formats, places: Sequence[int], is_list: bool) -> Callable[[Row], NDArray[np.float64]]:
    """Return a function from a row to its vector, which is one cell if `is_list`."""
    table = formats.table

    def number(row: Row, place: int) -> float:
        cell = cells.from_value(row.values[place]) if table.typed else row.values[place]
        try:
            if cells.is_missing(cell):
                raise FewstepError("the number is missing. Fill it in, or remove the row")
            return float(cell) if isinstance(cell, bool) else read_number(formats, cell, place)
        except FewstepError as error:
            raise FewstepError(f"{table.where(row, place)}: {error}.") from None

    def read(row: Row) -> NDArray[np.float64]:
        table.check(row)
        if is_list:
            return as_vector(row.values[places[0]], table.where(row))
        if table.typed:
            with contextlib.suppress(FewstepError):  # the slower way below names the cell
                return as_vector([row.values[place] for place in places], "")
        return as_vector([number(row, place) for place in places], table.where(row))

    return read


def read_number(formats: Formats, cell: Any, place: int) -> float:
    if isinstance(cell, str) and cells.is_plain(cell):
        return float(cell)
    if isinstance(cell, str) and (not cells.is_number(cell) or cells.suffix(cell) or cells.is_time(cell)):
        raise FewstepError(f"{cell[:60]!r} is not a plain number. Correct it, or remove the column")
    return formats.number(cell, place, "")
