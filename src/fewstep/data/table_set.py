"""A table as a data set: its rows grouped by task, or by class."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fewstep.data import targets
from fewstep.data.groups import Groups, deal
from fewstep.data.schema import Encoder, Schema, fit_columns, kind_of
from fewstep.data.stream import SPLIT_WORDS, Split
from fewstep.data.table_files import open_table
from fewstep.data.table_tasks import TableTasks
from fewstep.data.tables import Row, Spelling, Table
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

MAX_SHARED_CLASSES = 1000
Answered = list[tuple[Row, float | str]]


@dataclass(frozen=True)
class Roles:
    """What the user has said of the columns."""

    target: str
    task: str = ""
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    classify: bool = False

    def open(self, path: Path) -> Table:
        return open_table(path, [name for name in (self.target, self.task, *self.ignore, *self.categorical) if name])


class TableSet(Groups):
    """With no `schema`, one is fitted to the training groups. `_values` are encoded."""

    def __init__(self, path: Path, roles: Roles, split_seed: int, ways: int, schema: Schema | None = None) -> None:
        table = roles.open(path)
        table.otherwise = schema.spelling if schema else Spelling()
        groups = _grouped(table, roles)
        if roles.task and schema is None and len(groups) < 3:
            raise FewstepError(
                f"The column {roles.task!r} of {path} has {len(groups)} task(s), and training, validation and testing "
                "need one each. Add tasks, or name another column with --task."
            )
        split = deal(groups, {}, split_seed, (1 if len(groups) < 6 else 2) if roles.task else ways)
        super().__init__({name: len(rows) for name, rows in groups.items()}, split)
        self.schema = schema or _fit(table, roles, groups, split["train"] or list(groups))
        read, number = self.schema.reader(table), {name: at for at, name in enumerate(self.schema.classes)}
        blocks = []
        for name, answered in groups.items():
            for row, answer in answered if number else ():
                if answer not in number:
                    raise FewstepError(
                        f"{table.where(row)} has the class {answer!r}, which the run lacks. Remove the row."
                    )
            block = np.array([[*read(row), number.get(y, 0) if isinstance(y, str) else y] for row, y in answered])
            blocks.append(block[np.lexsort(block.T)])  # so that the order of the rows does not matter
            self._hashes[name] = hashlib.sha256(blocks[-1].tobytes()).hexdigest()[:16]
        raw = np.concatenate(blocks)
        self._values = Encoder(self.schema)(torch.from_numpy(raw[:, :-1]).float()).numpy()
        self._answers = raw[:, -1]
        self._warned: set[tuple[Split, int]] = set()

    def tasks_by_group(self, split: Split, shots: int, queries: int, seed: int, renumber: bool) -> TableTasks:
        """A task with too few rows for a support set and one query is left out."""
        rows = self._rows_of(split)
        usable = {name: each for name, each in rows.items() if len(each) > shots}
        if not usable:
            raise FewstepError(
                f"An episode needs {shots + 1} rows of one task ({shots} shots and a query), but the largest "
                f"{SPLIT_WORDS[split]} task has {max(map(len, rows.values()), default=0)}. Lower --shots, or add tasks."
            )
        if (short := [name for name in rows if name not in usable]) and (split, shots) not in self._warned:
            self._warned.add((split, shots))
            text = "Leaving out %d %s task(s) with no more than %d rows, such as %r. Lower --shots to use them."
            log.warning(text, len(short), SPLIT_WORDS[split], shots, short[0])
        for name, each in usable.items() if renumber else ():
            if (classes := len(np.unique(self._answers[each.start : each.stop]))) > shots:
                raise FewstepError(
                    f"The task {name!r} has {classes} classes, and a head needs a row of each. Raise --shots to that, "
                    "or use --method maml."
                )
        return TableTasks(self._values, self._answers, usable, self.schema, split, shots, queries, seed, renumber)


def holds_numbers(path: Path, roles: Roles) -> bool:
    """Whether the target does. A leading zero, as in 01, makes a name."""
    table = roles.open(path)
    rows, target = table.sample(), _target(table, roles)
    return kind_of(rows, target) == "number" and not any(re.fullmatch(r"0\d+", row.cells[target]) for row in rows)


def _target(table: Table, roles: Roles) -> int:
    if not roles.target:
        raise FewstepError(
            f"Say which column of {table.name} to predict with --target, and with --task which names the patient, "
            f"machine or other task, if one does. It has: {', '.join(table.columns[:30])}."
        )
    return table.require(roles.target, "Check --target.")


def _grouped(table: Table, roles: Roles) -> dict[str, Answered]:
    target = _target(table, roles)
    by = table.require(roles.task, "Check --task.") if roles.task else target
    if roles.task and by == target:
        raise FewstepError(
            f"--task and --target are both {roles.task!r}. To take its values as classes, leave out --task."
        )
    read = targets.measured if roles.task and not roles.classify else targets.labelled
    answered, groups = read(table, table.whole(), target), defaultdict[str, Answered](list)
    for row, answer in answered:
        if not row.cells[by]:
            raise FewstepError(
                f"{table.where(row)}, column {roles.task!r}: the task is missing. Fill it in, or remove the row."
            )
        groups[row.cells[by]].append((row, answer))
    if roles.task:
        targets.warn_of_near_names(groups, f"{table.name}, column {roles.task!r}")
    elif (
        not roles.classify
        and kind_of([row for row, _ in answered], target) == "number"
        and _fractional(table, answered, target)
    ):
        raise FewstepError(
            f"Without --task, the values of {roles.target!r} are classes, but they look like measurements. Name the "
            "column of patients, machines or other tasks with --task, or give --classify."
        )
    return dict(sorted(groups.items()))


def _fractional(table: Table, answered: Sequence[tuple[Row, object]], target: int) -> bool:
    try:
        values = np.array([table.value(row, target) for row, _ in answered])
    except FewstepError:
        return False
    return bool((values % 1 > 0).any() and np.unique(values, return_counts=True)[1].min() == 1)


def _fit(table: Table, roles: Roles, groups: dict[str, Answered], training: Sequence[str]) -> Schema:
    named = [table.require(name, "Check --ignore.") for name in (roles.target, roles.task, *roles.ignore) if name]
    categorical = [table.require(name, "Check --categorical.") for name in roles.categorical]
    columns = fit_columns(table, [row for name in training for row, _ in groups[name]], named, categorical)
    numbers, dates = ([table.columns.index(c.name) for c in columns if c.kind == kind] for kind in ("number", "date"))
    task = table.columns[named[1]] if roles.task else ""
    schema = Schema(columns, table.columns[named[0]], task, spelling=table.spelling([*numbers, named[0]], dates))
    if not roles.task:
        return schema
    if roles.classify:
        classes = sorted({str(answer) for answered in groups.values() for _, answer in answered})
        if not 2 <= len(classes) <= MAX_SHARED_CLASSES:
            raise FewstepError(
                f"The column {roles.target!r} of {table.name} has {len(classes):,} class(es), and may have from 2 to "
                f"{MAX_SHARED_CLASSES:,}. Name another with --target."
            )
        return replace(schema, classes=tuple(classes))
    if len(distinct := {answer for name in training for _, answer in groups[name]}) <= 5:
        log.warning(
            "%r has only %d values, and is predicted as a number. For classes, give --classify.",
            roles.target,
            len(distinct),
        )
    values = [np.sort([answer for _, answer in groups[name]]) for name in training]
    spread = np.concatenate([each - each.mean() for each in values]).std()
    return replace(schema, target_scale=float(spread if spread > 1e-9 * np.abs(np.concatenate(values)).max() else 1.0))
