"""Finding the image files in a folder or a zip."""

import logging
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
MAX_UNPACKED_BYTES = 64 * 2**30
MAX_FILE_BYTES = 2**30


@dataclass(frozen=True)
class ImageFile:
    parts: tuple[str, ...]  # its path inside the folder or zip
    location: str  # for messages
    stamp: str  # changes when the file does
    read: Callable[[], bytes]


def list_images(path: Path) -> list[ImageFile]:
    """Every image under `path`, in an order that is the same on every system and for a folder and its zip."""
    if not path.exists():
        raise FewstepError(f"{path} does not exist. Give a folder of class folders, or a zip of one.")
    files = _in_folder(path, (), frozenset()) if path.is_dir() else _in_zip(path)
    return sorted(files, key=lambda file: file.parts)


def by_folder(files: Iterable[ImageFile]) -> dict[tuple[str, ...], list[ImageFile]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parts[:-1]].append(file)
    return dict(folders)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _in_folder(folder: Path, parts: tuple[str, ...], above: frozenset[Path]) -> Iterator[ImageFile]:
    if (real := folder.resolve()) in above:  # a link back to a parent
        return
    entries = [entry for entry in os.scandir(folder) if not _hidden(entry.name)]
    if parts and not any(entry.is_dir() or entry.name.lower().endswith(SUFFIXES) for entry in entries):
        log.warning("Ignoring %s, which holds no images (%s).", folder, ", ".join(SUFFIXES))
    for entry in entries:
        if entry.is_dir():
            yield from _in_folder(Path(entry.path), (*parts, entry.name), above | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            status = entry.stat()
            stamp = f"{real}/{entry.name} {status.st_size} {status.st_mtime_ns}"
            yield ImageFile((*parts, entry.name), entry.path, stamp, Path(entry.path).read_bytes)


def _in_zip(path: Path) -> Iterator[ImageFile]:
    try:
        archive = zipfile.ZipFile(path)  # stays open for as long as its files can be read
    except zipfile.BadZipFile:
        raise FewstepError(
            f"{path} is not a folder or a whole zip. If it was downloaded, it may be cut short or an error page: "
            "download it again."
        ) from None
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > MAX_UNPACKED_BYTES or max(sizes, default=0) > MAX_FILE_BYTES:
        raise FewstepError(
            f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB, or {MAX_FILE_BYTES >> 30} GiB in one file. "
            "Unpack it yourself and give the folder."
        )
    for member in archive.infolist():
        parts = PurePosixPath(member.filename.replace("\\", "/")).parts
        if member.filename.lower().endswith(SUFFIXES) and not any(map(_hidden, parts)):
            stamp = f"{member.filename} {member.file_size} {member.CRC}"
            yield ImageFile(parts, f"{member.filename} in {path}", stamp, partial(archive.read, member))
