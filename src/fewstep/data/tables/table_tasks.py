"""Episodes whose rows all belong to one patient, machine or other task."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.class_tasks import pick
from fewstep.data.episode import Episode
from fewstep.data.stream import Split, TaskStream
from fewstep.data.tables.schema import Schema
from fewstep.data.tables.time_order import in_time_order

Integers = NDArray[np.int64]


class Form(NamedTuple):
    """What a method or a test asks of the episodes."""

    renumbered: bool = False  # a task's classes are numbered from 0, as heads need
    for_prior: bool = False  # float64, with inputs that are only scaled, and targets about one centre for all tasks
    in_order: bool = False  # support sets are a task's first rows, even without a time column


class TableTasks(TaskStream):
    """Episodes of `shots` and `queries` rows. Held-out tasks take turns, so each counts equally whatever its size.

    With `times`, a support set is a task's first rows, and the queries are strictly later. In training, half of the
    support sets start later. A numeric target is centred on the support set's mean, and divided by
    `schema.target_scale`. A random support set of classes starts with one row of each class that its task has, unless
    it is for a prior.
    """

    def __init__(
        self,
        x: NDArray[Any],
        y: NDArray[np.float64],
        times: NDArray[np.float64] | None,
        rows: Mapping[str, range],
        schema: Schema,
        form: Form,
        split: Split,
        shots: int,
        queries: int,
        seed: int,
    ) -> None:
        super().__init__(split, shots, queries, seed)
        self.names, self.in_order = list(rows), times is not None
        self._x, self._y, self._times, self._rows = x, y, times, list(rows.values())
        self._scale, self._centre, self._form = schema.target_scale, schema.target_centre, form
        self._sorted: dict[range, Integers] = {}

    def rows(self, index: int) -> tuple[Integers, Integers]:
        """Return the rows of an episode's support set, and of its queries."""
        random = self._generator(index)
        task_rows = self._rows[random.integers(len(self._rows)) if self.split == "train" else index % len(self._rows)]
        if self._times is not None:
            return self._earlier_and_later(self._times, task_rows, random)
        if self._scale is not None or self._form.for_prior:
            picked = pick(random, task_rows, self.queries, self.shots)
            return picked[self.queries :], picked[: self.queries]
        order = task_rows.start + random.permutation(len(task_rows))
        firsts = np.sort(np.unique(self._y[order], return_index=True)[1])
        order = np.concatenate([order[firsts], np.delete(order, firsts)])
        return order[: self.shots], np.resize(order[self.shots :], self.queries)

    def offset(self, support: Integers) -> float:
        """What is subtracted from the numeric targets of an episode with this support set."""
        return self._centre if self._form.for_prior else float(self._y[support].mean())

    def task_at(self, index: int) -> Episode:
        support, query = self.rows(index)
        y = self._y[np.concatenate([support, query])]
        x = torch.from_numpy(self._x[support]), torch.from_numpy(self._x[query])
        if self._scale is not None:
            targets = torch.from_numpy((y - self.offset(support)) / self._scale).to(x[0])[:, None]
        else:
            targets = torch.from_numpy(np.unique(y, return_inverse=True)[1] if self._form.renumbered else y).long()
        return Episode(x[0], targets[: self.shots], x[1], targets[self.shots :])

    def _earlier_and_later(
        self, times: NDArray[np.float64], rows: range, random: np.random.Generator
    ) -> tuple[Integers, Integers]:
        if rows not in self._sorted:
            order = rows.start + in_time_order(times[rows.start : rows.stop])
            self._sorted[rows] = order[~np.isnan(times[order])]
        order, end = self._sorted[rows], self.shots
        if self.split == "train" and random.random() < 0.5:
            end = int(random.integers(self.shots, np.searchsorted(times[order], times[order[-1]]) + 1))
        later = order[np.searchsorted(times[order], times[order[end - 1]], "right") :]
        queries = random.choice(later, min(len(later), self.queries), replace=False)
        return order[end - self.shots : end], np.resize(queries, self.queries)
