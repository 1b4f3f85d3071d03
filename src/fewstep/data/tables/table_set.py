"""A table as a data set: its rows grouped by task, or by class."""

import functools
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.digests import Identities
from fewstep.data.groups import Groups, assign_splits
from fewstep.data.seen import Seen
from fewstep.data.stream import SPLIT_WORDS, Split
from fewstep.data.tables import cells, target_column
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.column_fitting import fit_columns, spread_or_one
from fewstep.data.tables.column_identities import COLUMN, Columns, compare_tasks, identify_columns, to_record
from fewstep.data.tables.columns import ColumnCells, InMemoryTable
from fewstep.data.tables.linear_encoder import LinearEncoder
from fewstep.data.tables.row_identities import find_rows, identify_rows, repeated_groups
from fewstep.data.tables.schema import Encoder, Schema
from fewstep.data.tables.table import Table
from fewstep.data.tables.table_files import open_table
from fewstep.data.tables.table_formats import Formats, Spelling
from fewstep.data.tables.table_tasks import Form, TableTasks
from fewstep.data.tables.time_order import has_later_rows, time_column
from fewstep.errors import FewstepError, advice, option

log = logging.getLogger("fewstep")

MAX_SHARED_CLASSES = 1000
MAX_ENCODED = 1_000_000_000  # float32 numbers, where a category has one for each of its levels
_ENCODED_AT_ONCE = 1_000_000
_ROWS_OF_A_COPY = 3  # a task with this many distinctive rows of one seen task is that task


@dataclass(frozen=True)
class Roles:
    """The roles that the user has given to columns."""

    target: str
    task: str = ""
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    classify: bool = False
    time: str = ""

    def open(self, path: Path) -> Table:
        named = (self.target, self.task, self.time, *self.ignore, *self.categorical)
        return open_table(path, [name for name in named if name])


class TableSet(Groups):
    """A table's rows, grouped by task or by class. Without a `schema`, one is fitted to the training groups.

    `raw_values` holds each row as the columns' readers give it, `values` the same encoded, and `answers` its target.
    `times` orders a task's rows: it is the schema's time column, or else each row's place in the table.

    Args:
        holds_out: if False, all groups are for training.
    """

    kind = "row"

    def __init__(
        self, path: Path, roles: Roles, split_seed: int, ways: int, schema: Schema | None = None, holds_out: bool = True
    ) -> None:
        table, numeric = roles.open(path), bool(roles.task) and not roles.classify
        index, formats = _target_index(table, roles), Formats(table, schema.spelling if schema else Spelling())
        loaded = InMemoryTable(table)
        target = target_column.answered_rows(loaded, index, numeric)
        if schema is None and not roles.classify:
            target_column.refuse_unreadable(target, bool(roles.task))
            if not roles.task:
                target_column.refuse_measurements(target, formats)
        by = loaded.column(table.require(roles.task, "")) if roles.task else target
        names, group = target_column.names_of(by, compose=schema is None or schema.version > 1)
        if roles.task and schema is None and len(names) < 3:
            raise FewstepError(
                f"The column {roles.task!r} of {path} has {len(names)} task(s), and training, validation and testing "
                f"need one each. Add tasks, or name another column with {option('task')}."
            )
        split = assign_splits(names, {}, split_seed, (1 if len(names) < 6 else 2) if roles.task else ways)
        if not holds_out:
            split = {"train": names, "val": [], "test": []}
        super().__init__(dict(zip(names, np.bincount(group).tolist(), strict=True)), split)
        order = np.argsort(group, kind="stable")
        members = {name: order[rows.start : rows.stop] for name, rows in self.rows.items()}  # views of `order`
        answers, unit = np.zeros(len(group)), ""
        if numeric:
            trained = (schema.target_unit, schema.target_range) if schema else (None, None)
            answers, unit = target_column.measurements(target, formats, *trained)
        if is_new := schema is None:
            training = [members[name] for name in split["train"] or names]
            schema = _fit_schema(loaded, formats, roles, np.isin(np.arange(len(group)), np.concatenate(training)))
            if numeric:
                scale = _target_scale(target.name, [answers[rows] for rows in training])
                seen = answers[np.concatenate(training)]
                target_range = float(seen.min()), float(seen.max())
                schema = replace(schema, target_scale=scale, target_unit=unit, target_range=target_range)
            elif roles.task:
                schema = replace(schema, classes=_shared_classes(target, target_column.shared_classes(target)))
        assert schema is not None
        if schema.classes:
            answers = _class_numbers(target, schema)
        read = _read_features(loaded, formats, schema)
        if is_new and roles.task:
            schema = replace(schema, time=time_column(schema, table, roles.time, read, group))
        for name, rows in members.items():
            block = np.column_stack([read[rows], answers[rows]])
            ranks = np.lexsort(block.T)  # so that the order of the rows does not matter
            rows[:] = rows[ranks]
            self._hashes[name] = hashlib.sha256(block[ranks].tobytes()).hexdigest()[:16]
        self.schema, self.raw_values, self.answers = schema, read[order], answers[order]
        self.values = _encode(self.raw_values, schema)
        self.times = self.raw_values[:, schema.names.index(schema.time)] if schema.time else order.astype(np.float64)
        self.by_task, self.header = bool(schema.task), [*schema.names, schema.target]
        self._warned: set[tuple[Split, int]] = set()

    def linear_values(self) -> NDArray[np.float64]:
        """The rows as `LinearEncoder` gives them, with 0 for NaN."""
        read = torch.from_numpy(self.raw_values).to(self.schema.dtype)
        return LinearEncoder(self.schema)(read).nan_to_num(0).numpy()

    def identities(self, name: str) -> Identities:
        return self._row_identities[self.rows[name].start : self.rows[name].stop]

    @staticmethod
    def find_copies(examples: Identities, seen: Seen, header: Sequence[str]) -> NDArray[np.int64]:
        """Columns may have been renamed if the headers differ, so the cells then match in any order."""
        return find_rows(examples, seen.identities, any_order=list(header) != list(seen.header))

    def copied_groups(self, found: Mapping[str, NDArray[np.int64]], seen: Seen) -> set[str]:
        """Weaker evidence counts too: equal columns, many equal rows, or a few distinctive rows of one task."""
        if not len(seen.identities):
            return set()
        names, each = list(found), [self.identities(name) for name in found]
        copied, same_design = compare_tasks(self._columns_of(names), seen.columns)
        copied |= repeated_groups(each, seen.identities, seen.sizes)
        weak = find_rows(np.concatenate(each), seen.identities, any_order=True, rare=True)
        weak_by_group = np.split(weak, np.cumsum(list(map(len, each)))[:-1])
        for at, certain in enumerate(found.values()):
            copied[at] |= seen.covers_a_group(np.where(certain >= 0, certain, weak_by_group[at]))
            if self.by_task:
                tasks, counts = seen.count_by_group(certain)
                copied[at] |= bool(set(tasks[counts >= _ROWS_OF_A_COPY].tolist()).difference(same_design.get(at, ())))
        return {names[at] for at in np.flatnonzero(copied)}

    def seen_fields(self, names: Sequence[str]) -> dict[str, Any]:
        return {"columns": to_record(self._columns_of(names)), "header": self.header}

    @functools.cached_property
    def _row_identities(self) -> Identities:
        """Identify all rows at once, since what is distinctive depends on the whole table."""
        classes = self.schema.classes
        answers = [classes[int(at)] for at in self.answers] if classes else self.answers.tolist()
        return identify_rows(self.schema, self.raw_values, answers, list(map(len, self.rows.values())))

    @functools.cached_property
    def _column_identities(self) -> Columns:
        if not self.by_task:
            return np.empty((len(self.rows), 0), COLUMN)
        return identify_columns(self.schema, self.raw_values, self.answers, np.array([*map(len, self.rows.values())]))

    def _columns_of(self, names: Sequence[str]) -> Columns:
        numbers = {name: number for number, name in enumerate(self.rows)}
        return self._column_identities[[numbers[name] for name in names]]

    def _alternative(self) -> str:
        return f"If the rows belong to patients or machines, give {option('task')}."

    def _reorder(self, order: NDArray[np.int64]) -> None:
        self.values, self.answers, self.raw_values = self.values[order], self.answers[order], self.raw_values[order]
        self.times = self.times[order]
        if "_row_identities" in vars(self):
            self._row_identities = self._row_identities[order]

    def tasks_by_group(self, split: Split, shots: int, queries: int, seed: int, form: Form) -> TableTasks:
        """Return episodes that each come from one task. Tasks too small for a support set and a query are left out."""
        rows, times = self.rows_of(split), self.times if self.schema.time or form.in_order else None
        usable = {name: each for name, each in rows.items() if len(each) > shots}
        if times is not None and usable:
            usable = {
                name: each for name, each in usable.items() if has_later_rows(times[each.start : each.stop], shots)
            }
            if not usable:
                raise FewstepError(
                    f"No {SPLIT_WORDS[split]} task has a row with a later {self.schema.time!r} than its first {shots}. "
                    f"Lower {option('shots')}, or name another column with {option('time')}."
                )
        if not usable:
            raise FewstepError(
                f"An episode needs {shots + 1} rows of one task ({shots} shots and a query), but the largest "
                f"{SPLIT_WORDS[split]} task has {max(map(len, rows.values()), default=0)}. "
                f"Lower {option('shots')}, or add tasks."
            )
        short = [] if form.for_prior and split == "train" else [name for name in rows if name not in usable]
        if short and (split, shots) not in self._warned:
            self._warned.add((split, shots))
            text = "Leaving out %d %s task(s) with no row after their first %d, such as %r. Lower %s to use them."
            log.warning(text, len(short), SPLIT_WORDS[split], shots, short[0], option("shots"))
        for name, each in usable.items() if form.renumbered else ():
            if (classes := len(np.unique(self.answers[each.start : each.stop]))) > shots:
                raise FewstepError(
                    f"The task {name!r} has {classes} classes, and a head needs a row of each. "
                    f"Raise {option('shots')} to that, or use {advice('--method maml', 'the method maml')}."
                )
        x = self.linear_values() if form.for_prior else self.values
        return TableTasks(x, self.answers, times, usable, self.schema, form, split, shots, queries, seed)


def holds_numbers(path: Path, roles: Roles) -> bool:
    """Whether the target is to be predicted as a number. A date counts, so that training can refuse it."""
    table = roles.open(path)
    index = _target_index(table, roles)
    return target_column.is_measured(InMemoryTable(table, only=index).column(index))


def _target_index(table: Table, roles: Roles) -> int:
    if not roles.target:
        raise FewstepError(
            f"Say which column of {table.name} to predict with {option('target')}, and with {option('task')} which "
            f"names the patient, machine or other task, if one does. "
            f"It has: {', '.join(table.columns[:30])}."
        )
    index = table.require(roles.target, f"Check {option('target')}.")
    if roles.task and table.require(roles.task, f"Check {option('task')}.") == index:
        raise FewstepError(
            f"{option('task')} and {option('target')} are both {roles.task!r}. To take its values as classes, leave "
            f"out {option('task')}."
        )
    return index


def _fit_schema(loaded: InMemoryTable, formats: Formats, roles: Roles, training: NDArray[np.bool_]) -> Schema:
    """Fit a schema, apart from its fields about the target's values."""
    table = loaded.table
    skipped = (roles.target, roles.task, *roles.ignore)
    named = [table.require(name, f"Check {option('ignore')}.") for name in skipped if name]
    categorical = [table.require(name, f"Check {option('categorical')}.") for name in roles.categorical]
    columns = fit_columns(loaded, formats, training, named, categorical)
    numbers, dates = ([table.columns.index(c.name) for c in columns if c.kind == kind] for kind in ("number", "date"))
    task = table.columns[named[1]] if roles.task else ""
    spelling = formats.spelling([*numbers, named[0]] if roles.task and not roles.classify else numbers, dates)
    return Schema(columns, table.columns[named[0]], task, spelling=spelling, version=2)


def _target_scale(name: str, answers: Sequence[NDArray[np.float64]]) -> float:
    """Return the standard deviation of the training `answers` about each task's mean."""
    if len(distinct := np.unique(np.concatenate(answers))) == 1:
        raise FewstepError(
            f"{name!r} is {distinct[0]:g} in every training row, so there is nothing to learn. Give rows in which it "
            f"varies, or name another column with {option('target')}."
        )
    if len(distinct) <= 5:
        text = "%r has only %d values, and is predicted as a number. For classes, give %s."
        log.warning(text, name, len(distinct), option("classify", "classify=True"))
    spread = np.concatenate([each - each.mean() for each in map(np.sort, answers)]).std()
    return spread_or_one(float(spread), float(np.abs(distinct).max()))


def _shared_classes(target: ColumnCells, names: Sequence[str]) -> tuple[str, ...]:
    if not 2 <= len(names) <= min(MAX_SHARED_CLASSES, len(target.codes) // 2):
        raise FewstepError(
            f"{target.title} has {len(names):,} class(es) in {len(target.codes):,} rows, such as {names[0][:60]!r}. It "
            f"may have from 2 to {MAX_SHARED_CLASSES:,}, with two rows for each on average. If it holds measurements, "
            f"write them as plain numbers. Otherwise name another column with {option('target')}."
        )
    return tuple(names)


def _class_numbers(target: ColumnCells, schema: Schema) -> NDArray[np.float64]:
    def number(cell: Cell) -> float:
        if (name := schema.shared_class(cells.text(cell))) is None:
            raise FewstepError(f"the run has no class {cells.text(cell)!r}. Remove the row")
        return schema.classes.index(name)

    return target.read(number)


def _read_features(loaded: InMemoryTable, formats: Formats, schema: Schema) -> NDArray[np.float64]:
    """Read the feature columns as (rows, columns), before encoding."""
    if len(loaded.rows) * schema.width > MAX_ENCODED:
        raise FewstepError(
            f"{loaded.table.name} has {len(loaded.rows):,} rows of {schema.width:,} inputs, counting one for each "
            f"value of a category, and the limit is {MAX_ENCODED:,} in all. Remove some rows, or columns of categories."
        )
    read = np.empty((len(loaded.rows), len(schema.columns)))
    for at, (column, index) in enumerate(zip(schema.columns, schema.places(loaded.table), strict=True)):
        column_cells = loaded.column(index)
        read[:, at] = column_cells.read(column.reader(formats, index))
        unread = (column_cells.distinct[code] for code in np.unique(column_cells.codes[np.isnan(read[:, at])]))
        if (rare := next((cell for cell in unread if not cells.is_missing(cell)), None)) is not None:
            text = "%s: %r is rare or absent in the training rows. All such values count as one."
            log.warning(text, column_cells.where(rare), cells.text(rare)[:60])
    return read


def _encode(read: NDArray[np.float64], schema: Schema) -> NDArray[np.float32]:
    encoder, values = Encoder(schema), np.empty((len(read), schema.width), np.float32)
    step = 1 + _ENCODED_AT_ONCE // schema.width
    for start in range(0, len(read), step):
        values[start : start + step] = encoder(torch.from_numpy(read[start : start + step]).to(schema.dtype)).numpy()
    return values
