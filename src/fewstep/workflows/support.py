"""Reading the labelled examples that a model is adapted to."""

import hashlib
import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewstep.adapted.inputs import Images, Inputs, Rows
from fewstep.data import folders, manifest, targets
from fewstep.data.decoding import decode_all
from fewstep.data.examples import pairs
from fewstep.data.sources import SUFFIXES
from fewstep.data.table_files import is_table, open_table
from fewstep.data.tables import from_records
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Support:
    inputs: Inputs
    values: NDArray[Any]  # may be on disk
    kept: list[int]  # the rows of `values` in use
    names: list[str]  # of those
    answers: list[Any]
    numeric: bool = False

    @property
    def units(self) -> tuple[float, float]:
        """The offset and the scale of numeric answers. Only a table's tasks were trained about their mean."""
        assert isinstance(self.inputs, Rows) and self.inputs.schema.target_scale is not None
        return float(np.mean(self.answers)) if self.inputs.schema.task else 0.0, self.inputs.schema.target_scale

    def x(self, rows: Iterable[int]) -> Tensor:
        """As the network takes them."""
        return self.inputs.encoder()(self.inputs.tensor(self.values[[self.kept[row] for row in rows]]))

    def batches(self) -> Iterable[Tensor]:
        size, count = self.inputs.batch_size, len(self.kept)
        return (self.x(range(start, min(start + size, count))) for start in range(0, count, size))

    def labels(self, classes: Sequence[Hashable]) -> Tensor:
        number = {label: at for at, label in enumerate(classes)}
        return torch.tensor([number[label] for label in self.answers])


def read_support(inputs: Inputs, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    if isinstance(examples, str | os.PathLike) and labels is not None:
        raise FewstepError(
            f"{examples} holds its own labels. Leave out `labels`, or give a list of examples with them."
        )
    if isinstance(inputs, Rows):
        rows = _rows(inputs, examples, labels, target)
        # Rows of whole numbers and categories can be equal by chance, and then their number is evidence.
        return _without_copies(rows) if (rows.values % 1 > 0).any() else rows
    if isinstance(examples, str | os.PathLike):
        return _without_copies(_files(inputs, Path(examples), target))
    given, answers = pairs(examples, labels)
    names = [
        os.fspath(each) if isinstance(each, str | os.PathLike) else f"Image {n}" for n, each in enumerate(given, 1)
    ]
    pixels = np.stack([inputs.pixels(each, name) for each, name in zip(given, names, strict=True)])
    return _without_copies(Support(inputs, pixels, list(range(len(names))), names, answers))


def _files(inputs: Images, path: Path, target: str) -> Support:
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise FewstepError(f"{path} is one image. Give a folder that holds a folder for each class.")
    if is_table(path):
        classes = manifest.list_classes(open_table(path, [target] if target else []), target)
    else:
        classes = folders.list_classes(path, strict=True)[0]
        targets.warn_of_near_names(classes, str(path))
    files = [(file, name) for name in sorted(classes) for file in classes[name]]
    pixels = decode_all([file for file, _ in files], inputs.size, inputs.channels)
    return Support(inputs, pixels, list(range(len(files))), [f.location for f, _ in files], [name for _, name in files])


def _without_copies(support: Support) -> Support:
    """A copy would be tested against itself, and flatter the estimate."""
    first: dict[Hashable, int] = {}
    for row, label in enumerate(support.answers):
        first.setdefault((hashlib.sha256(support.values[row].tobytes()).digest(), label), row)
    kept = list(first.values())
    if copies := sorted(set(support.kept) - set(kept)):
        log.warning("Leaving out %d example(s) that repeat another, such as %s.", len(copies), support.names[copies[0]])
    return replace(
        support, kept=kept, names=[support.names[r] for r in kept], answers=[support.answers[r] for r in kept]
    )


def _rows(inputs: Rows, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    schema, table = inputs.schema, inputs.table(examples)
    rows, numeric = table.whole(), schema.target_scale is not None
    answered: Sequence[tuple[Any, Any]]
    if labels is None:
        column = table.require(target or schema.target, "Adapting needs the answers: add it, or name it with --target.")
        answered = (targets.measured if numeric else targets.labelled)(table, rows, column)
    elif numeric:
        given = from_records({schema.target: value} for value in pairs(rows, labels)[1])
        answered = [(rows[row.number - 1], value) for row, value in targets.measured(given, given.whole(), 0)]
    else:
        answered = list(zip(*pairs(rows, labels), strict=True))
    if schema.task and (place := table.find(schema.task)) is not None:
        tasks = sorted({row.cells[place] for row, _ in answered} - {""})
        if tasks[1:]:
            raise FewstepError(
                f"{table.name}, column {schema.task!r}, has {len(tasks)} tasks, such as {tasks[0]!r} and {tasks[1]!r}. "
                "A model is adapted to one: give its rows alone."
            )
        inputs = replace(inputs, task="".join(tasks))
    read = schema.reader(table)
    values = np.array([read(row) for row, _ in answered])
    names = [table.where(row) for row, _ in answered]
    return Support(inputs, values, list(range(len(names))), names, [answer for _, answer in answered], numeric)
