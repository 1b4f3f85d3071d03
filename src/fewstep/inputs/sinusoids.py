"""Sinusoids: the regression benchmark of MAML, whose tasks are generated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fewstep.data.groups import Groups
from fewstep.data.sinusoid import SinusoidTasks
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.errors import FewstepError, option
from fewstep.inputs.kind import InputKind, Layout, Sampling
from fewstep.inputs.tables.format import SINUSOID_FORMAT, TableFormat


@dataclass(frozen=True, kw_only=True)
class Sinusoids(InputKind):
    datasets: ClassVar[Mapping[str, str]] = {"sinusoid": "sinusoids"}
    format = TableFormat

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data or self.ways != InputKind.ways:
            raise FewstepError(
                f"Sinusoids take neither {option('data')} nor {option('ways')}. Use the recipe "
                "omniglot, images or table."
            )

    @property
    def regression(self) -> bool:
        return True

    @property
    def episode_ways(self) -> None:
        return None

    def describe_test(self, episodes: int, groups: int | None) -> str:
        return f"{episodes:,} new sinusoids, each with {self.shots} point{'s' if self.shots > 1 else ''} to learn from"

    def open(self, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> tuple[None, Layout]:
        return None, Layout()

    def tasks(self, groups: Groups | None, layout: Layout, split: Split, sampling: Sampling) -> TaskStream:
        _, shots, queries, seed = self._sizes(split, sampling)
        return SinusoidTasks(split, shots=shots, queries=queries, seed=seed)

    def input_format(self, layout: Layout) -> TableFormat:
        return SINUSOID_FORMAT
