"""Rows in groups, and the ways in which fitting draws them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]


class Padded(NamedTuple):
    """Rows of several groups, as (…, groups, rows). Padding comes last, and has the index 0."""

    rows: Tensor
    present: Tensor

    @classmethod
    def of(cls, rows: Sequence[Integers], width: int = 1) -> "Padded":
        sizes = np.array([len(each) for each in rows])
        present = np.arange(max(width, sizes.max())) < sizes[:, None]
        index = np.zeros(present.shape, np.int64)
        index[present] = np.concatenate(rows)
        return cls(torch.from_numpy(index), torch.from_numpy(present))


@dataclass(frozen=True)
class GroupedRows:
    """Rows laid out group after group. For forecasts, each group's are in the order of their `times`.

    Attributes:
        x: (rows, features) in float64, each near a standard deviation of 1.
        y: labels (rows,), or numbers (rows, 1) in float64.
        sizes: of the groups.
        times: what orders a group's rows. A row whose time is NaN comes last, and is neither earlier nor later.
        columns: for each feature, a number that it shares with the other levels of its category.
        levels: how many of the last features are levels of categories.
        classes: how many there are, or 0 for numbers.
        zero: the value of `y` that stands for a target of 0.
        forecasts: whether the use is to predict later rows from earlier ones.
    """

    x: Tensor
    y: Tensor
    sizes: Integers
    times: NDArray[np.float64]
    columns: Integers
    levels: int = 0
    classes: int = 0
    zero: float = 0.0
    forecasts: bool = False

    @property
    def starts(self) -> Integers:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def group(self) -> Tensor:
        """Each row's group."""
        return torch.repeat_interleave(torch.from_numpy(self.sizes))

    def within(self, values: Tensor) -> Tensor:
        """Subtract from values (rows, columns) their group's mean."""
        group, sums = self.group, values.new_zeros(len(self.sizes), values.shape[1])
        return values - (sums.index_add(0, group, values) / torch.from_numpy(self.sizes)[:, None])[group]

    def draw(self, groups: Integers, width: int, random: np.random.Generator) -> Padded:
        """Draw up to `width` rows of each of the groups, which have any shape.

        For forecasts they stay in order, and half of the draws are denser at their start, as a support set is.
        """
        sizes, places = self.sizes[groups][..., None], np.arange(width)
        gaps = np.sort(random.random((*groups.shape, width)))
        if self.forecasts:
            power, start = random.choice([1, 3], sizes.shape), random.random(sizes.shape)
            start = np.maximum(2 * start - 1, 0)
            gaps = start + (1 - start) * gaps**power
        index = places + (gaps * (np.maximum(sizes - width, 0) + 1)).astype(np.int64)
        present = places < sizes
        if not self.forecasts:
            index = np.take_along_axis(index, np.argsort(random.random(index.shape) + ~present), -1)
        return Padded(torch.from_numpy((self.starts[groups][..., None] + index) * present), torch.from_numpy(present))

    def blocks(self, width: int, at_once: int, random: np.random.Generator) -> Iterator[tuple[Padded, Tensor, Tensor]]:
        """Yield every row once, in blocks of one group and up to `width` rows, and about `at_once` rows at a time.

        With the blocks come their groups, and the number of blocks that each of those is split into.
        """
        counts = -(-self.sizes // width)
        blocks = [
            (start + rows, group)
            for group, (start, size, count) in enumerate(zip(self.starts, self.sizes, counts, strict=True))
            for rows in np.array_split(random.permutation(size), count)
        ]
        blocks.sort(key=lambda block: len(block[0]))
        while blocks:
            step = max(1, at_once // len(blocks[-1][0]))
            rows, groups = zip(*blocks[-step:], strict=True)
            del blocks[-step:]
            yield Padded.of(rows), torch.tensor(groups), torch.from_numpy(counts[list(groups)])

    def split(
        self, group: int, known: int, most: int, in_order: bool, random: np.random.Generator
    ) -> tuple[Integers, Integers]:
        """Return a support set of `known` rows, and up to `most` queries. In order, the queries are all later."""
        rows = int(self.starts[group]) + np.arange(self.sizes[group])
        if not in_order:
            rows = random.permutation(rows)
            return np.sort(rows[:known]), rows[known:][:most]
        rows = rows[np.argsort(self.times[rows], kind="stable")]
        later = rows[self.times[rows] > self.times[rows[:known][-1]]] if known else rows
        return rows[:known], random.permutation(later)[:most]
