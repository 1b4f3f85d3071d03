"""Episodes whose rows all belong to one patient, machine or other task."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.class_tasks import pick
from fewstep.data.episode import Episode
from fewstep.data.stream import Split, TaskStream
from fewstep.data.tables.schema import Schema


class TableTasks(TaskStream):
    """Episodes of `shots` and `queries` rows. Held-out tasks take turns, so each counts equally whatever its size.

    A numeric target is centred on the support set's mean, and divided by `schema.target_scale`. With classes, a support
    set starts with one row of each class that its task has. `renumber` numbers those classes from 0, as heads need.
    """

    def __init__(
        self,
        x: NDArray[np.float32],
        y: NDArray[np.float64],
        rows: Mapping[str, range],
        schema: Schema,
        split: Split,
        shots: int,
        queries: int,
        seed: int,
        renumber: bool,
    ) -> None:
        super().__init__(split, shots, queries, seed)
        self.names = list(rows)
        self._x, self._y, self._rows = x, y, list(rows.values())
        self._scale = schema.target_scale
        self._renumber = renumber

    def rows(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the rows of an episode's support set, and of its queries."""
        random = self._generator(index)
        task_rows = self._rows[random.integers(len(self._rows)) if self.split == "train" else index % len(self._rows)]
        if self._scale is not None:
            picked = pick(random, task_rows, self.queries, self.shots)
            return picked[self.queries :], picked[: self.queries]
        order = task_rows.start + random.permutation(len(task_rows))
        firsts = np.sort(np.unique(self._y[order], return_index=True)[1])
        order = np.concatenate([order[firsts], np.delete(order, firsts)])
        return order[: self.shots], np.resize(order[self.shots :], self.queries)

    def task_at(self, index: int) -> Episode:
        support, query = self.rows(index)
        y = self._y[np.concatenate([support, query])]
        if self._scale is not None:
            targets = torch.from_numpy((y - y[: self.shots].mean()) / self._scale).float()[:, None]
        else:
            targets = torch.from_numpy(np.unique(y, return_inverse=True)[1] if self._renumber else y).long()
        x = torch.from_numpy(self._x[support]), torch.from_numpy(self._x[query])
        return Episode(x[0], targets[: self.shots], x[1], targets[self.shots :])
