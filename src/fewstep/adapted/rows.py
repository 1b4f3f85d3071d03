"""The rows that an adapted model reads, brought to the form that its training had."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fewstep.adapted.items import Item, unreadable
from fewstep.data.schema import Encoder, Schema
from fewstep.data.sources import SUFFIXES
from fewstep.data.table_files import open_table
from fewstep.data.tables import Table, from_records
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Rows:
    schema: Schema
    task: str = ""  # the one that it was adapted to, if the support set said

    batch_size = 1024

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.schema.columns),)

    def encoder(self) -> nn.Module:
        return Encoder(self.schema)

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values).float()

    def describe(self) -> dict[str, Any]:
        columns = [{"name": c.name, "kind": c.kind, "levels": c.levels} for c in self.schema.columns]
        return {"target": self.schema.target, "columns": columns}

    def table(self, given: Any) -> Table:
        """From a path, a data frame, or one or more mappings from a column's name to a value."""
        if isinstance(given, str | os.PathLike):
            if (path := Path(given)).is_dir() or path.suffix.lower() in (*SUFFIXES, ".zip"):
                raise FewstepError(
                    f"{path} is not a table, and this model was trained on one. Give CSV, TSV or Parquet."
                )
            table = open_table(path, self.schema.names)
            table.otherwise = self.schema.spelling
            return table
        if hasattr(given, "iloc"):
            given = given.to_dict("records") if given.ndim == 2 else given.to_dict()
        records = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]
        if not records or not all(isinstance(each, Mapping) for each in records):
            raise FewstepError("Give a table's path, a pandas data frame, or a dict from column to value for each row.")
        return from_records(records)

    def items(self, inputs: Any) -> Iterator[Item]:
        paths = isinstance(inputs, list | tuple) and all(isinstance(each, str | os.PathLike) for each in inputs)
        sources = inputs if paths else [inputs]
        for given in sources:
            begun = False
            try:
                for item in self._rows(self.table(given), f"{given}:" if sources[1:] else ""):
                    begun = True
                    yield item
            except (FewstepError, OSError) as error:
                if not begun and not sources[1:]:
                    raise
                yield str(given), unreadable(error, str(given))

    def _rows(self, table: Table, prefix: str) -> Iterator[Item]:
        read, task = self.schema.reader(table), table.find(self.schema.task) if self.task else None
        for row in table.rows():
            try:
                yield f"{prefix}{row.number}", np.array(read(row))
            except FewstepError as error:
                yield f"{prefix}{row.number}", error
                continue
            if task is not None and row.cells[task] not in (self.task, ""):
                text = "%s has %s = %s, but the model was adapted to %s. Adapt one model for each."
                log.warning(text, table.where(row), self.schema.task, row.cells[task], self.task)
                task = None
