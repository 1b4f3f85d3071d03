"""Ready-made vectors, such as embeddings. They are features already, so adapting to them needs no backbone."""

import contextlib
import decimal
import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fewstep.data.class_tasks import Pool
from fewstep.data.digests import digest_of
from fewstep.data.examples import pairs
from fewstep.data.groups import Groups
from fewstep.data.seen import Seen
from fewstep.data.stream import SPLITS, Split
from fewstep.data.tables import cells, targets
from fewstep.data.tables.schema import has_large_offset
from fewstep.data.tables.table import Table
from fewstep.data.tables.table_formats import Formats, Spelling
from fewstep.data.vectors import (
    VectorSet,
    as_table,
    as_vector,
    check_size,
    holds_vectors,
    labelled_arrays,
    list_columns,
    read_number,
    row_reader,
    stack_vectors,
    typed_table,
    unlabelled_array,
)
from fewstep.errors import FewstepError, advice, option
from fewstep.inputs.format import InputFormat, Item, read_files
from fewstep.inputs.kind import InputKind, Layout, Sampling
from fewstep.inputs.support import Support
from fewstep.models.blueprint import Blueprint

log = logging.getLogger("fewstep")

_LABEL_NAMES = ("label", "labels", "class", "category", "target")
_ID_NAME = re.compile(r"|unnamed: \d+|index|idx|level_0|row|(.*[_ .-])?id")
_FEWEST_TO_SEE_COUNTING = 5  # rows. Fewer may be consecutive numbers by chance
_NARROW = 20  # up to this width, vectors of whole numbers can be equal by chance
_DOMINANT_SHARE = 0.9  # of the total variance, in one of three or more columns


@dataclass(frozen=True)
class VectorFormat(InputFormat):
    """Vectors of `width` numbers, from arrays, from a table's columns, or from a table's one column of lists.

    Attributes:
        width: 0 until a support set has been read.
        columns: the names of the numbers, if the support set was a table of them. Later tables are read by name.
        list_column: the column that held the support set's vectors, if one did.
        mean, scale: how a run's network standardises its inputs. Without a run they are used as they are.
    """

    name = "vectors"
    needs_extractor = False
    first_head = "logistic"
    exports_familiarity = True

    width: int = 0
    columns: tuple[str, ...] = ()
    list_column: str = ""
    mean: tuple[float, ...] = ()
    scale: float = 1.0

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{**record, "columns": tuple(record["columns"]), "mean": tuple(record["mean"])})

    def encoder(self) -> nn.Module:
        return _Standardize(self.mean, self.scale) if self.mean else nn.Identity()

    def find_seen(self, support: Support, seen: Iterable[Seen]) -> NDArray[np.bool_]:
        digests = np.array([digest_of(vector.tobytes()) for vector in support.values[support.indices]])
        return np.isin(
            digests, [each for part in seen if part.kind == VectorSet.kind for each in part.identities[:, 0]]
        )

    def example(self, count: int) -> Tensor:
        noise = torch.randn(count, self.width, generator=torch.Generator().manual_seed(0))
        return torch.tensor(self.mean or 0.0) + self.scale * noise

    def describe(self) -> dict[str, Any]:
        return {"width": self.width, "columns": list(self.columns) or None}

    def read(self, inputs: Any) -> Iterator[Item]:
        return read_files(inputs, self._read_one)

    def read_support(
        self, examples: Any, labels: Iterable[Any] | None = None, target: str = "", classify: bool | None = None
    ) -> Support:
        table, fitted, written = as_table(examples, [target] if target else _LABEL_NAMES), self, None
        if target and (table is None or labels is not None):
            raise FewstepError(f"The labels are not in a table's column here. Leave out {option('target')}.")
        if table is None:
            name, given, labels = labelled_arrays(examples, labels)
            names = [f"{name}, row {number}" for number in range(1, len(given) + 1)]
            x = stack_vectors(map(as_vector, given, names), names)
        else:
            name, rows = table.name, table.whole()
            names, lists = [table.where(row) for row in rows], [] if self.columns else list_columns(table)
            column = _label_column(table, target, lists) if labels is None else None
            places = self._places(table, lists) if self.columns else _feature_columns(table, column, lists)
            formats, chosen = Formats(table, Spelling()), tuple(table.columns[place] for place in places)
            x = stack_vectors(map(row_reader(formats, places, bool(lists)), rows), names)
            if not lists:
                _refuse_counting(table, chosen, x)
            fitted = replace(self, list_column=chosen[0]) if lists else replace(self, columns=chosen)
            if column is not None:
                labels, written = [row.values[column] for row in rows], None if table.typed else (formats, column)
        _check_scales(name, x, fitted.columns)
        labels, scale = _labels(name, pairs(names, _flat(labels))[1], names, classify, written)
        if self.width:
            self._check_width(x.shape[1], name)
        x = x.astype(np.float32)
        support = Support(replace(fitted, width=x.shape[1]), x, names, labels, scale, centred=scale is not None)
        return support.without_copies() if x.shape[1] > _NARROW or (x % 1 > 0).any() else support

    def _read_one(self, source: Any) -> Iterator[Item]:
        if self.columns and hasattr(source, "iloc") and source.ndim == 1:  # one row of a data frame
            source = source.to_frame().T
        if (table := as_table(source, self.columns)) is None:
            name, vectors = unlabelled_array(source)
            if isinstance(vectors, np.ndarray) and vectors.ndim == 2:
                self._check_width(vectors.shape[1], name)
            table, lists = typed_table(name, ["x"], lambda: zip(vectors), len(vectors)), [0]
            places: Sequence[int] = lists
        else:
            lists = [] if self.columns else list_columns(table)
            places = self._places(table, lists)
        read = row_reader(Formats(table, Spelling()), places, bool(lists))
        for row in table.rows():
            try:
                self._check_width(len(vector := read(row)), table.where(row))
                yield str(row.number), vector
            except FewstepError as error:
                yield str(row.number), error

    def _check_width(self, width: int, where: str) -> None:
        if width != self.width:
            raise FewstepError(
                f"{where} has {width:,} number(s) in a vector, and the model takes {self.width:,}. Give vectors that "
                "were made as the support set's were, one in each row."
            )

    def _places(self, table: Table, lists: Sequence[int]) -> Sequence[int]:
        """Find the columns of a table to predict for."""
        if self.columns:
            return [table.require(name, "The model was adapted with it.") for name in self.columns]
        if lists:
            named = [place for place in lists if table.columns[place] == self.list_column]
            return _one_list(table, named or lists)
        places = [place for place, name in enumerate(table.columns) if cells.key(name) not in _LABEL_NAMES]
        names = [table.columns[place] for place in places]
        _refuse_id_names(table, names)
        numbered = [re.fullmatch(r"(\D*)(\d+)", name) for name in names]
        numbers = [int(match[2]) for match in numbered if match]
        is_series = all(numbered) and len({match[1] for match in numbered if match}) == 1
        counts_up = is_series and numbers[0] < 2 and numbers == list(range(numbers[0], numbers[0] + len(names)))
        if not table.typed and not counts_up and all(map(cells.is_number, names)):
            raise FewstepError(f"{table.name} starts with numbers, not with a header. Add one, such as x1,x2,….")
        self._check_width(len(places), table.name)
        if is_series and numbers != sorted(numbers):
            raise FewstepError(
                f"The columns of {table.name} are not in the order of their numbers, and the model's support set had "
                "no names to match them by. Give them in the order of its vectors, numbered in that order."
            )
        return places


@dataclass(frozen=True, kw_only=True)
class Vectors(InputKind):
    """Vectors in classes, on which an MLP is meta-trained."""

    datasets: ClassVar[Mapping[str, str]] = {"vectors": "vectors"}
    recipe = "table"
    format = VectorFormat
    noun = VectorSet.kind
    preparation_key = "vectors"
    has_baselines = True

    @classmethod
    def recognize(cls, data: Any, settings: Mapping[str, Any]) -> str | None:
        found = data.suffix.lower() == ".npz" if isinstance(data, Path) else holds_vectors(data)
        return "vectors" if found else None

    @property
    def is_users_data(self) -> bool:
        return True

    def open(self, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> tuple[VectorSet, Layout]:
        source = self._path("an .npz file or a table") if self.in_memory is None else self.in_memory
        known = layout.preparation if layout else VectorFormat()
        read = known.read_support(source, target=self.target, classify=True)
        vectors = VectorSet(read.values[read.indices], read.labels, self.split_seed, self.ways)
        if not layout:
            assert isinstance(read.format, VectorFormat)
            rows = [row for each in vectors.rows_of("train").values() for row in each]
            x = vectors.values[rows or slice(None)].astype(np.float64)  # with no training class, `tasks` will refuse
            known = replace(read.format, mean=tuple(x.mean(0).tolist()), scale=math.sqrt(x.var(0).mean()) or 1.0)
        return vectors, Layout(preparation=known)

    def pool(self, groups: Groups, layout: Layout, split: Split, sampling: Sampling) -> Pool:
        return Pool(layout.preparation.encoder()(torch.from_numpy(groups.values)).numpy(), groups.rows_of(split))

    def blueprint(self, layout: Layout) -> Blueprint:
        return Blueprint("mlp", self.width, layout.preparation.width if layout.preparation else 1, 1, depth=self.depth)

    def read_preparation(self, record: Any) -> VectorFormat:
        return VectorFormat.from_record(record)

    def input_format(self, layout: Layout) -> VectorFormat:
        return layout.preparation


class _Standardize(nn.Module):
    mean: Tensor

    def __init__(self, mean: Sequence[float], scale: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale


def _check_scales(name: str, x: NDArray[np.float64], columns: Sequence[str]) -> None:
    """Refuse an offset that float32 would lose the vectors in, and warn of one column that outweighs all others."""
    variances, offset = x.var(0), float(np.abs(x.mean(0)).max())
    if (x != x[0]).any() and has_large_offset(offset, spread := math.sqrt(variances.max())):
        raise FewstepError(
            f"{name} has numbers near {offset:.3g} but varies by about {spread:.3g}, which float32 cannot resolve. "
            "Subtract each column's mean, here and when predicting."
        )
    if len(variances) > 2 and variances.max() > _DOMINANT_SHARE * variances.sum():
        place = int(variances.argmax())
        log.warning(
            "%s: column %s has %.0f%% of all the variance, so the others count for little. Vectors are used as they "
            "are: if the columns have different units, standardise them.",
            *(name, repr(columns[place]) if columns else place + 1, 100 * variances[place] / variances.sum()),
        )


def _one_list(table: Table, lists: Sequence[int]) -> Sequence[int]:
    if lists[1:]:
        first, second = (table.columns[place] for place in lists[:2])
        raise FewstepError(f"{table.name} has lists in both {first!r} and {second!r}. Keep only the column of vectors.")
    return lists


def _label_column(table: Table, target: str, lists: Sequence[int]) -> int:
    remedy = f"Name the column of labels with {option('target')}."
    if target:
        return table.require(target, remedy)
    keys = [cells.key(name) for name in table.columns]
    found = [place for place, key in enumerate(keys) if key in _LABEL_NAMES]
    found = found or [place for place in {0, len(keys) - 1} if keys[place] == "y"]  # but not the y of x, y, z
    if lists and not found:
        found = [place for place, key in enumerate(keys) if place not in lists and not _ID_NAME.fullmatch(key)]
    if len(found) != 1:
        listed = table.columns if len(keys) <= 12 else [*table.columns[:6], "…", *table.columns[-6:]]
        raise FewstepError(f"Which column of {table.name} holds the labels? {remedy} It has: {', '.join(listed)}.")
    return found[0]


def _feature_columns(table: Table, label: int | None, lists: Sequence[int]) -> Sequence[int]:
    """Find a support set's one column of lists, or else all columns but the label's."""
    if lists:
        return _one_list(table, lists)
    places = [place for place in range(len(table.columns)) if place != label]
    names = [table.columns[place] for place in places]
    if not names:
        raise FewstepError(f"{table.name} has only labels. Add a column for each number of the vectors.")
    _refuse_id_names(table, names)
    if label is None and (labelling := [name for name in names if cells.key(name) in _LABEL_NAMES]):
        raise FewstepError(f"The column {labelling[0]!r} looks like labels. Remove it, or leave out `labels`.")
    ((commonest, count),) = Counter(table.columns).most_common(1)
    if count > 1:
        raise FewstepError(f"{table.name} has {count} columns named {commonest!r}. Rename or remove all but one.")
    return places


def _refuse_id_names(table: Table, names: Iterable[str]) -> None:
    for name in names:
        if _ID_NAME.fullmatch(cells.key(name)):
            raise FewstepError(
                f"{table.name} has a column {f'named {name!r}' if name else 'with no name'}, which looks like an id or "
                "an index. Remove it (in pandas, save with index=False), or rename it if it is part of the vectors."
            )


def _refuse_counting(table: Table, names: Sequence[str], x: NDArray[np.float64]) -> None:
    counting = (np.diff(np.sort(x, 0), axis=0) == 1).all(0)
    if len(x) >= _FEWEST_TO_SEE_COUNTING and len(names) > 1 and counting.any():
        raise FewstepError(
            f"The column {names[int(counting.argmax())]!r} of {table.name} numbers the rows, like an index. Remove it. "
            f"If it is part of the vectors, give them as {advice('an .npz file', 'an array')}."
        )


def _flat(labels: Any) -> Any:
    """Turn a column of labels (examples, 1) into a list of them."""
    labels = labels.to_numpy(object) if hasattr(labels, "iloc") else labels
    shape = tuple(getattr(labels, "shape", (0,)))
    if not shape or shape[1:] not in ((), (1,)):
        raise FewstepError(f"The labels have the shape {shape}. Give one class or one number for each example.")
    return labels[:, 0] if shape[1:] else labels


def _labels(
    source: str, given: list[Any], names: Sequence[str], classify: bool | None, written: tuple[Formats, int] | None
) -> tuple[list[Any], float | None]:
    """Return classes and None, or numbers and their standard deviation. `written` is their column in a text file."""
    labels = [label.decode(errors="replace") if isinstance(label, bytes) else label for label in given]
    labels = [float(label) if isinstance(label, decimal.Decimal) else label for label in labels]
    is_number = [cells.is_number(label) if written else cells.is_typed_number(label) for label in labels]
    numeric = 2 * sum(is_number) > len(labels)
    for name, label in zip(names, labels, strict=True):
        if cells.from_value(label) in (None, "") or (numeric and cells.is_missing(label)):
            raise FewstepError(f"{name} has no label. Fill it in, or remove the row.")
    if classify is None:
        classify = not numeric or _are_classes(source, list(itertools.compress(labels, is_number)))
    if classify:
        check_size(len(labels), len(set(labels)), "classes")
        if written:
            usual = targets.usual_spellings(labels, source, images=False)
            return [usual[label] for label in labels], None
        return [int(label) if isinstance(label, float) and label.is_integer() else label for label in labels], None
    numbers = []
    for name, label in zip(names, labels, strict=True):
        number = label if cells.is_typed_number(label) else math.nan
        if written:
            with contextlib.suppress(FewstepError):
                number = read_number(written[0], label, written[1])
        if not abs(number) <= cells.LARGEST:
            raise FewstepError(
                f"{name} has the label {label!r:.60}, which is not a plain number. Correct it, or if the labels are "
                f"classes give {advice('--classify', 'classify=True')}."
            )
        numbers.append(float(number))
    if min(numbers) == max(numbers):
        raise FewstepError(f"Every label is {numbers[0]:g}, so there is nothing to learn. Add other examples.")
    return numbers, float(np.std(numbers))


def _are_classes(source: str, numbers: Sequence[Any]) -> bool:
    """Decide whether labels that are numbers, or are written as numbers, are classes. Doubtful ones are refused."""
    counts = Counter(map(str, numbers))
    repeated = min(counts.values()) > 1
    if all(re.fullmatch(r"-?\d{1,30}", label) for label in counts):
        values = sorted(map(int, counts))
        if repeated or (values[0] in (0, 1) and values[-1] - values[0] < len(values)):
            return True
    elif not repeated and any(re.search(r"[.,]\d*[1-9]|e-", label, re.IGNORECASE) for label in counts):
        return False
    raise FewstepError(
        f"{source} has labels such as {', '.join(itertools.islice(counts, 3))}, which could be classes or a "
        f"quantity to predict. Give {advice('--classify', 'classify=True')} for classes, or "
        f"{advice('--no-classify', 'classify=False')} for a quantity."
    )
