"""The encoding of rows for the Gaussian process, which must be able to follow a trend to any distance."""

import math

import torch
from torch import Tensor, nn

from fewstep.data.tables.schema import Column, Schema


def _is_skewed(column: Column) -> bool:
    """Whether a column is positive with a long right tail, as prices and populations are."""
    low, high = column.low, column.high
    if column.kind != "number" or low is None or high is None:
        return False
    return 0 < 3 * low < high and column.mean - low < 0.43 * (high - low)


class LinearEncoder(nn.Module):
    """Encodes (rows, columns), as the columns' readers give them, as float64 features in this order:

    1. each number, standardised;
    2. the logarithm of each skewed number, continued by straight lines outside its training range;
    3. for each number that had gaps in training, whether it is missing. It then takes its mean;
    4. for each level of each category, whether the row has it.

    A feature is NaN where training says nothing of it: a missing number whose column had no gaps, and the levels of a
    category whose value is missing or new, unless training met such values often.

    Attributes:
        numbers: how many features there are of the first two sorts.
        levels: how many of the last.
        parts: for each feature, a number that only the other levels of its category share.
    """

    number_at: Tensor
    mean: Tensor
    scale: Tensor
    filling: Tensor
    skewed_at: Tensor
    low: Tensor
    high: Tensor
    gap_at: Tensor
    level_at: Tensor
    level: Tensor
    unknown: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        numbers = {at: column for at, column in enumerate(schema.columns) if column.kind != "category"}
        skewed = {at: c for at, c in enumerate(numbers.values()) if _is_skewed(c) and c.name != schema.time}
        gaps = [at for at, column in numbers.items() if column.gaps]
        levels = [(at, level) for at, column in enumerate(schema.columns) for level in range(len(column.levels))]
        indices = {
            "number_at": [*numbers],
            "skewed_at": [*skewed],
            "gap_at": gaps,
            "level_at": [at for at, _ in levels],
        }
        values = {
            "mean": [column.mean for column in numbers.values()],
            "scale": [column.scale for column in numbers.values()],
            "filling": [column.mean if column.gaps else math.nan for column in numbers.values()],
            "low": [column.low for column in skewed.values()],
            "high": [column.high for column in skewed.values()],
            "level": [level for _, level in levels],
            "unknown": [0 if schema.columns[at].others else math.nan for at, _ in levels],
        }
        for constants, dtype in ((indices, torch.int64), (values, torch.float64)):
            for name, each in constants.items():
                self.register_buffer(name, torch.tensor(each, dtype=dtype), persistent=False)
        self.numbers, self.levels = len(numbers) + len(skewed), len(levels)
        categories = {at: part for part, at in enumerate(dict(levels), self.numbers + len(gaps))}
        self.parts = [*range(self.numbers + len(gaps)), *(categories[at] for at, _ in levels)]

    def forward(self, x: Tensor) -> Tensor:
        x, parts = x.double(), []
        if len(self.number_at):
            numbers = x.index_select(1, self.number_at)
            numbers = torch.where(numbers.isnan(), self.filling, numbers)
            parts.append((numbers - self.mean) / self.scale)
        if len(self.skewed_at):
            skewed = numbers.index_select(1, self.skewed_at)
            inside = skewed.maximum(self.low).minimum(self.high)
            logarithm = (inside / self.low).log() + (skewed - inside) / inside
            parts.append(4 * logarithm / (self.high / self.low).log() - 2)
        if len(self.gap_at):
            parts.append(x.index_select(1, self.gap_at).isnan().double())
        if len(self.level_at):
            codes = x.index_select(1, self.level_at)
            parts.append(torch.where(codes >= 0, (codes == self.level).double(), self.unknown))
        return torch.cat(parts, 1)
