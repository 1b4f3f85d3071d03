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
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".gif", ".jfif", ".dng", ".cr2", ".nef", ".dcm")
MAX_UNPACKED_BYTES = 64 * 2**30
MAX_FILE_BYTES = 2**30
MAX_DEPTH = 100


@dataclass(frozen=True)
class ImageFile:
    parts: tuple[str, ...]  # its path inside the folder or zip
    location: str  # for messages
    stamp: str  # changes when the file does
    read: Callable[[], bytes]


def warn_of_empty(folder: str) -> None:
    log.warning("Ignoring %s, which holds no images (%s).", folder, ", ".join(SUFFIXES))


def list_images(path: Path, on_empty: Callable[[str], None] = warn_of_empty) -> list[ImageFile]:
    """Those of `walk_pictures` that are in a format that is read."""
    files = list(walk_pictures(path, on_empty))
    if unread := [file.location for file in files if not file.location.lower().endswith(SUFFIXES)]:
        log.warning(
            "Ignoring %d image(s) in other formats, such as %s. Convert them to JPEG or PNG.", len(unread), unread[0]
        )
    return [file for file in files if file.location.lower().endswith(SUFFIXES)]


def walk_pictures(path: Path, on_empty: Callable[[str], None] = warn_of_empty) -> Iterator[ImageFile]:
    """Every image under `path`, in an order that is the same on every system and for a folder and its zip."""
    if not path.exists():
        raise FewstepError(f"{path} does not exist. Give a folder of class folders, or a zip of one.")
    return _in_folder(path, (), frozenset(), on_empty) if path.is_dir() else _in_zip(path, on_empty)


def on_disk(location: str, parts: tuple[str, ...], real: str = "") -> ImageFile:
    """`real` is its path with links resolved, where the caller has that at hand."""
    try:
        status = Path(location).stat()
        stamp = f"{real or os.path.realpath(location)} {status.st_size} {status.st_mtime_ns}"
    except OSError:  # reading it will say why
        stamp = location
    return ImageFile(parts, location, stamp, partial(_read, Path(location)))


def by_folder(files: Iterable[ImageFile]) -> dict[tuple[str, ...], list[ImageFile]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parts[:-1]].append(file)
    return dict(folders)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _pictured(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + _UNREAD_SUFFIXES)


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FewstepError(f"it is over {MAX_FILE_BYTES >> 30} GiB, the limit")
    return path.read_bytes()


def _check_depth(parts: tuple[str, ...], path: Path) -> None:
    if len(parts) > MAX_DEPTH:
        raise FewstepError(f"{path} has folders over {MAX_DEPTH} deep, the limit. Move the images up.")


def _in_folder(
    folder: Path, parts: tuple[str, ...], above: frozenset[Path], on_empty: Callable[[str], None]
) -> Iterator[ImageFile]:
    if (real := folder.resolve()) in above:  # a link back to a parent
        return
    _check_depth(parts, folder)
    with os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if not _hidden(entry.name))
    if parts and not any(is_folder or name.lower().endswith(SUFFIXES) for name, is_folder in entries):
        on_empty(str(folder))
    for name, is_folder in entries:
        if is_folder:
            yield from _in_folder(folder / name, (*parts, name), above | {real}, on_empty)
        elif _pictured(name):
            yield on_disk(f"{folder}{os.sep}{name}", (*parts, name), f"{real}/{name}")


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS writes names so, and does not say
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _in_zip(path: Path, on_empty: Callable[[str], None]) -> Iterator[ImageFile]:
    try:
        archive = _open_zip(path)  # stays open for as long as its files can be read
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
    members = [(PurePosixPath(member.filename.replace("\\", "/")).parts, member) for member in archive.infolist()]
    members = sorted((pair for pair in members if not any(map(_hidden, pair[0]))), key=lambda pair: pair[0])
    _check_depth(max((parts for parts, _ in members), key=len, default=()), path)
    folders = {parts if member.is_dir() else parts[:-1] for parts, member in members}
    filled = {parts[:-1] for parts, _ in members if parts and parts[-1].lower().endswith(SUFFIXES)}
    for parts in sorted(folders - filled - {()} - {each[:end] for each in folders for end in range(len(each))}):
        on_empty(f"{'/'.join(parts)} in {path}")
    for parts, member in members:
        if _pictured(member.filename):
            stamp = f"{member.filename} {member.file_size} {member.CRC}"
            yield ImageFile(parts, f"{path}/{'/'.join(parts)}", stamp, partial(archive.read, member))
