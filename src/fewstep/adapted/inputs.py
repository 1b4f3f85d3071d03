"""What an adapted model reads, brought to the form that its training had."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from fewstep.data import manifest
from fewstep.data.decoding import decode, prepare
from fewstep.data.schema import Encoder, Schema
from fewstep.data.sources import SUFFIXES, ImageFile, on_disk, walk_pictures
from fewstep.data.table_files import is_table, open_table
from fewstep.data.tables import Table, from_records
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

Item = tuple[str, NDArray[Any] | FewstepError]  # an input's name, and its values or why it has none


class _Inverse(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 1 - x


@dataclass(frozen=True)
class Images:
    size: int
    channels: int
    invert: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, self.size, self.size

    @property
    def batch_size(self) -> int:
        return max(1, min(256, 800_000 // self.size**2))

    def encoder(self) -> nn.Module:
        return _Inverse() if self.invert else nn.Identity()

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values).float() / 255

    def describe(self) -> dict[str, Any]:
        return {"size": self.size, "channels": self.channels}

    def items(self, inputs: Any) -> Iterator[Item]:
        alone = isinstance(inputs, str | os.PathLike | Image.Image) or getattr(inputs, "ndim", 0) in (2, 3)
        for number, given in enumerate([inputs] if alone else inputs, 1):
            name = os.fspath(given) if isinstance(given, str | os.PathLike) else str(number)
            try:
                if isinstance(given, str | os.PathLike):
                    yield from map(self._decoded, _files(name))
                else:
                    yield name, self.pixels(given, f"Image {number}")
            except (FewstepError, OSError) as error:
                yield name, _as_ours(error, name)

    def pixels(self, given: Any, name: str) -> NDArray[np.uint8]:
        """From a path, a PIL image, an array (height, width[, channels]) or a tensor (channels, height, width)."""
        if isinstance(given, str | os.PathLike):
            return decode(on_disk(os.fspath(given), ()), self.size, self.channels)
        try:
            return prepare(given if isinstance(given, Image.Image) else _picture(given), self.size, self.channels)
        except (TypeError, ValueError, OSError) as error:
            raise FewstepError(
                f"{name} cannot be read ({error}). Give a path, a PIL image, or an array of bytes, or of "
                "floats from 0 to 1."
            ) from None

    def _decoded(self, file: ImageFile | FewstepError) -> Item:
        if isinstance(file, FewstepError):
            return "", file
        try:
            return file.location, decode(file, self.size, self.channels)
        except FewstepError as error:
            return file.location, error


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
                yield str(given), _as_ours(error, str(given))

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


Inputs = Images | Rows


def _files(name: str) -> Iterator[ImageFile | FewstepError]:
    path, found = Path(name), False
    files: Iterable[ImageFile | FewstepError] = [on_disk(name, ())]
    if path.is_dir() or (path.suffix.lower() == ".zip" and path.exists()):
        files = walk_pictures(path)
    elif is_table(path):
        files = manifest.list_files(open_table(path))
    for file in files:
        found = True
        yield file
    if not found:
        raise FewstepError(f"{name} holds no images ({', '.join(SUFFIXES)}). Give another folder.")


def _picture(array: Any) -> Image.Image:
    if isinstance(array, Tensor):
        array = (array.movedim(0, 2) if array.ndim == 3 else array).numpy(force=True)
    array = np.asarray(array)
    if array.dtype.kind == "f":
        if not ((array >= 0) & (array <= 1)).all():
            raise ValueError("its values are not all from 0 to 1")
        array = (255 * array).round().astype(np.uint8)
    if array.dtype not in (np.uint8, np.uint16, np.bool_) or array.ndim not in (2, 3):
        raise TypeError(f"it is {array.dtype} of shape {array.shape}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _as_ours(error: FewstepError | OSError, name: str) -> FewstepError:
    if isinstance(error, FewstepError):
        return error
    return FewstepError(f"Cannot read {error.filename or name}: {error.strerror}. Check the path and its permissions.")
