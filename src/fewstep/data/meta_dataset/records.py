"""TFRecord files of `tf.train.Example`, read without TensorFlow.

A record is its length in 8 bytes, a checksum in 4, its contents, and another checksum. The checksums are not verified.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fewstep.data.caching import cached_array
from fewstep.data.images.sources import MAX_FILE_BYTES, ImageFile, on_disk
from fewstep.errors import FewstepError

_HEADER, _FOOTER = 12, 4
_WORTH_CACHING = 10_000  # records in a file. A class of Quick Draw has over 100,000
_FIXED_BYTES = {1: 8, 5: 4}  # by protobuf's wire type


class Records(Sequence[ImageFile]):
    """The `count` images of one class, as a lazy sequence. The file is indexed on first access past the first image."""

    def __init__(self, path: Path, count: int) -> None:
        self._path = path
        self._count = count

    def __len__(self) -> int:
        return self._count

    @property
    def stamp(self) -> str:
        """A text that changes when the file does."""
        return on_disk(str(self._path), ()).stamp

    def __getitem__(self, index: Any) -> Any:
        index = range(self._count)[index]
        with self._path.open("rb") as file:
            length = self._length(file, int(self._offsets[index]) if index else 0, self._path.stat().st_size, index)
            record = file.read(length)
        location = f"record {index + 1} of {self._path}"
        try:
            image = _image(memoryview(record))
        except (IndexError, KeyError, StopIteration):
            raise FewstepError(
                f"Expected an example with the bytes of an `image` as {location}. "
                f"Put the {self._path.name} that Meta-Dataset's conversion writes in {self._path.parent}."
            ) from None
        return ImageFile((), location, "", lambda: image)

    @functools.cached_property
    def _offsets(self) -> NDArray[np.int64]:
        if self._count < _WORTH_CACHING:
            return self._scan()
        return cached_array("records", (self.stamp, self._count), self._count, lambda: iter([self._scan()]))

    def _scan(self) -> NDArray[np.int64]:
        offsets, size = [0], self._path.stat().st_size
        with self._path.open("rb") as file:
            for index in range(self._count):
                offsets.append(offsets[-1] + _HEADER + self._length(file, offsets[-1], size, index) + _FOOTER)
        return np.array(offsets[:-1], np.int64)

    def _length(self, file: BinaryIO, offset: int, size: int, index: int) -> int:
        """Read the length of the record at `offset`, and leave the file at the record's contents."""
        file.seek(offset)
        length = int.from_bytes(file.read(_HEADER)[:8], "little")
        if length > MAX_FILE_BYTES or offset + _HEADER + length + _FOOTER > size:
            raise FewstepError(
                f"{self._path} should hold {self._count:,} records, but it has {index:,} whole ones. It may be cut "
                f"short, compressed or an error page: convert the source again, and put its files in "
                f"{self._path.parent}."
            )
        return length


def _image(example: memoryview) -> bytes:
    """Extract `Example.features.feature["image"].bytes_list.value[0]`."""
    entries = (entry for features in _fields(example, 1) for entry in _fields(features, 1))
    entry = next(entry for entry in entries if b"image" in map(bytes, _fields(entry, 1)))
    return bytes(next(_fields(next(_fields(next(_fields(entry, 2)), 1)), 1)))


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """Yield the values of one field of a protobuf message, if they are bytes or messages."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 not in (0, 2):
            at += _FIXED_BYTES[tag & 7]
            continue
        value, at = _varint(message, at)
        if tag & 7 == 2:
            if tag >> 3 == number:
                yield message[at : at + value]
            at += value


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 127) << 7 * index
        if message[at + index] < 128:
            return value, at + index + 1
    raise IndexError(at)
