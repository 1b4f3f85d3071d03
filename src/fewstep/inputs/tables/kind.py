"""Tables. A task is the rows of one patient or machine or, with no task column, a draw of the target's classes."""

import dataclasses
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from fewstep.data.benchmarks import discovery
from fewstep.data.groups import Groups
from fewstep.data.images import manifest
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.data.tables.schema import Schema
from fewstep.data.tables.table import Table, from_frame
from fewstep.data.tables.table_files import is_table
from fewstep.data.tables.table_set import Roles, TableSet, holds_numbers
from fewstep.data.tables.table_tasks import Form, TableTasks
from fewstep.errors import FewstepError, option, quiet_log
from fewstep.heads import GaussianProcess
from fewstep.inputs.kind import InputKind, Layout, Problem, Sampling
from fewstep.inputs.tables.format import TableFormat
from fewstep.inputs.tables.prior import new_ensemble
from fewstep.models.blueprint import Blueprint
from fewstep.settings import checked, setting, settings_of
from fewstep.training.evaluation import ScaledMSE


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """Tables"""

    task: str = setting("", "the column that names each row's patient, shop or machine", placeholder="COLUMN")
    time: str = setting(
        "",
        "the column that orders a task's rows, to predict later ones; by default a date column",
        placeholder="COLUMN",
    )
    ignore: tuple[str, ...] = setting((), "columns to leave out", placeholder="COLUMN")
    categorical: tuple[str, ...] = setting(
        (), "columns whose numbers are names, as postcodes are", placeholder="COLUMN"
    )
    classify: bool = setting(False, "the target's values are classes, although they are numbers")


@dataclass(frozen=True, kw_only=True)
class Tables(InputKind, TableSettings):
    datasets: ClassVar[Mapping[str, str]] = {"table": "a table"}
    format = TableFormat
    noun = "row"
    preparation_key = "schema"
    has_baselines = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time and not self.task and self.data:
            raise FewstepError(
                f"{option('time')} orders the rows of each task. Name their column with {option('task')}."
            )

    @classmethod
    def recognize(cls, data: Any, settings: Mapping[str, Any]) -> str | None:
        """A data frame, or a table that is not a manifest of images or a benchmark's."""
        if not isinstance(data, Path):
            return "table" if hasattr(data, "iloc") else None
        if not (is_table(data) or ("target" in settings and data.is_file() and not zipfile.is_zipfile(data))):
            return None
        if discovery.find(data):
            return None
        roles = cls._with_roles(settings, None).roles
        return "table" if roles.task or roles.ignore or manifest.path_column(roles.open(data)) is None else None

    @classmethod
    def variant(cls, settings: Mapping[str, Any], in_memory: Any) -> str | None:
        table = cls._with_roles(settings, in_memory)
        if not table.data:
            return None
        if not table.task:
            return "classes as tasks"
        classify = table.classify if "classify" in settings else not holds_numbers(Path(table.data), table.roles)
        return "shared classes" if classify else None

    @classmethod
    def _with_roles(cls, settings: Mapping[str, Any], in_memory: Any) -> Self:
        names, fields = ("data", "target", *settings_of(TableSettings)), settings_of(cls)
        given = {name: checked(fields[name], settings[name]) for name in names if name in settings}
        return cls(dataset="table", in_memory=in_memory, **given)

    @property
    def roles(self) -> Roles:
        columns = self.target, self.task, self.ignore, self.categorical, self.classify, self.time
        return Roles(*columns) if self.in_memory is None else _FrameRoles(*columns, frame=self.in_memory)

    @property
    def is_users_data(self) -> bool:
        return True

    @property
    def regression(self) -> bool:
        return bool(self.task) and not self.classify

    @property
    def shares_target(self) -> bool:
        return bool(self.task)

    @property
    def episode_ways(self) -> int | None:
        return None if self.task else self.ways

    @property
    def least_examples(self) -> int:
        return self.shots + 1 if self.task else super().least_examples

    def describe_test(self, episodes: int, groups: int | None) -> str:
        if groups is None:
            return super().describe_test(episodes, groups)
        return (
            f"{groups:,} value{'s' if groups > 1 else ''} of {self.task!r} that training never saw, with {self.shots} "
            f"known row{'s' if self.shots > 1 else ''} of each"
        )

    def open(self, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> tuple[TableSet, Layout]:
        path, schema = self._path("a CSV, TSV or Parquet file"), layout.preparation if layout else None
        table = TableSet(path, self.roles, self.split_seed, self.ways, schema)
        return table, Layout(preparation=table.schema)

    def open_whole(self) -> TableSet:
        """Read the table again, with a schema that is fitted to all its groups. What there is to say has been said."""
        with quiet_log():
            return TableSet(Path(self.data), self.roles, self.split_seed, self.ways, holds_out=False)

    def tasks(self, groups: Groups | None, layout: Layout, split: Split, sampling: Sampling) -> TaskStream:
        if not self.task:
            return super().tasks(groups, layout, split, sampling)
        assert isinstance(groups, TableSet)
        _, shots, queries, seed = self._sizes(split, sampling)
        renumbered = self.classify and sampling.any_ways and not sampling.for_prior
        return groups.tasks_by_group(
            split, shots, queries, seed, Form(renumbered, sampling.for_prior, sampling.in_order)
        )

    def count_groups(self, tasks: Callable[[], TaskStream]) -> int | None:
        return len(stream.names) if self.task and isinstance(stream := tasks(), TableTasks) else None

    def blueprint(self, layout: Layout) -> Blueprint:
        return Blueprint("mlp", self.width, layout.preparation.width if layout.preparation else 1, 1, depth=self.depth)

    def problem(self, layout: Layout) -> Problem:
        problem, schema = super().problem(layout), layout.preparation
        if schema and self.task:
            problem = dataclasses.replace(
                problem, prior=lambda: GaussianProcess.of(new_ensemble(schema), len(schema.classes))
            )
        if schema and schema.target_scale is not None:
            return dataclasses.replace(problem, loss=ScaledMSE(schema.target_scale))
        return dataclasses.replace(problem, outputs=len(schema.classes)) if schema and schema.classes else problem

    def read_preparation(self, record: Any) -> Schema:
        return Schema.from_record(record)

    def input_format(self, layout: Layout) -> TableFormat:
        return TableFormat(layout.preparation)


@dataclass(frozen=True)
class _FrameRoles(Roles):
    """The roles of a data frame's columns. It is read in the place of a file."""

    frame: Any = None

    def open(self, path: Path) -> Table:
        return from_frame(self.frame)
