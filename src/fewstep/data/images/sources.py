"""Finding the image files in a folder or a zip."""

import itertools
import logging
import os
import stat
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from fewstep.data.images import image_formats
from fewstep.data.images.image_formats import SUFFIXES as SUFFIXES
from fewstep.data.images.image_formats import UNREAD_SUFFIXES
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

MAX_UNPACKED_BYTES = 64 * 2**30
MAX_FILE_BYTES = 2**30
MAX_DEPTH = 100

# Names that systems, network drives and tools put among a user's files. Some hold thumbnails or deleted images.
_SYSTEM_NAMES = {
    *("__macosx", ".appledouble", ".ds_store", ".spotlight-v100", ".fseventsd", ".temporaryitems"),
    *("$recycle.bin", "recycler", "system volume information", "lost+found", ".thumbnails"),
    *("@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot"),
    *("@recycle", "@recently-snapshot", "@__thumb", ".snapshot"),
    *(".git", ".svn", ".hg", ".dvc", ".venv", ".cache", ".ipynb_checkpoints", "__pycache__"),
}
_SYSTEM_PREFIXES = ("._", ".@", ".trash")
_UTF8_FLAG = 0x800

Parts = tuple[str, ...]
OnEmpty = Callable[[Parts, str], None]  # called with an empty folder's path inside the data, and its location


@dataclass(frozen=True)
class ImageFile:
    parts: Parts  # its path inside the folder or zip
    location: str  # for messages
    stamp: str  # changes when the file does
    read: Callable[[], bytes]
    problem: str = ""  # why it cannot be read, where that is known without trying
    held_out: bool = False  # it lies in a val or test folder


@dataclass(frozen=True)
class _Entry:
    """A file or a folder, on disk or in a zip."""

    name: str
    location: str
    children: Callable[[], list["_Entry"]] | None = None
    opener: Callable[[], IO[bytes]] | None = None
    file: Callable[[Parts], ImageFile] | None = None
    problem: str = ""


def warn_of_empty(parts: Parts, folder: str) -> None:
    log.warning("Ignoring %s, which holds no images.", folder)


def list_images(path: Path, on_empty: OnEmpty = warn_of_empty) -> list[ImageFile]:
    """List the images under `path`, and raise if one is known to be unreadable."""
    files = list(walk_pictures(path, on_empty))
    if unread := [file for file in files if file.problem]:
        others = f" {len(unread) - 1:,} more cannot be read either." if unread[1:] else ""
        raise FewstepError(f"Cannot read {unread[0].location}: {unread[0].problem}. Replace it or remove it.{others}")
    return files


def walk_pictures(path: Path, on_empty: OnEmpty = warn_of_empty) -> Iterator[ImageFile]:
    """Yield every image under `path`. The order is the same on every system, and for a folder and its zip."""
    if not path.exists():
        raise FewstepError(f"{path} does not exist. Give a folder of class folders, or a zip of one.")
    hidden: list[str] = []
    entries = _folder_entries(path, frozenset()) if path.is_dir() else _zip_entries(path)
    yield from _walk(entries, (), str(path), on_empty, hidden)
    if hidden:
        text = "Ignoring %d hidden image(s) or folder(s) of images, such as %s. To use one, take the dot off its name."
        log.warning(text, len(hidden), hidden[0])


def on_disk(location: str, parts: Parts, real: str = "") -> ImageFile:
    """Describe an image file on disk. `real` is its path with links resolved, if the caller knows that."""
    if problem := _format_problem(location):
        return _unreadable(parts, location, problem)
    try:
        status = Path(location).stat()
        # A copy or a rename can keep the size and the time of modification, but not the other two.
        state = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        stamp = f"{real or os.path.realpath(location)} {state}"
    except OSError:  # reading it will say why
        stamp = location
    return ImageFile(parts, location, stamp, partial(_read, Path(location)))


def by_folder(files: Iterable[ImageFile]) -> dict[Parts, list[ImageFile]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parts[:-1]].append(file)
    return dict(folders)


def is_ignored(name: str) -> bool:
    """Whether a name is hidden or a system's. A dot before a digit, as in `.22 calibre`, does not hide it."""
    return _is_system(name) or (name.startswith(".") and not name[1:2].isdigit())


def _is_system(name: str) -> bool:
    return name.lower() in _SYSTEM_NAMES or name.lower().startswith(_SYSTEM_PREFIXES)


def _walk(
    entries: list[_Entry], parts: Parts, location: str, on_empty: OnEmpty, hidden: list[str]
) -> Iterator[ImageFile]:
    if len(parts) > MAX_DEPTH:
        raise FewstepError(f"{location} is over {MAX_DEPTH} folders deep, the limit. Move the images up.")
    entries = sorted((entry for entry in entries if not _is_system(entry.name)), key=lambda entry: entry.name)
    converted = {_stem(entry.name) for entry in entries if entry.name.lower().endswith(SUFFIXES)}
    empty = True
    for entry in entries:
        path = (*parts, entry.name)
        if is_ignored(entry.name):
            if _holds_images(entry):
                hidden.append(entry.location)
        elif entry.children:
            empty = False
            yield from _walk(entry.children(), path, entry.location, on_empty, hidden)
        elif _format_problem(entry.name) and _stem(entry.name) in converted:
            continue  # such as a camera's raw file beside its JPEG
        elif entry.problem:
            empty = False
            yield _unreadable(path, entry.location, entry.problem)
        elif entry.file and entry.opener and image_formats.is_image(entry.name, entry.opener):
            empty = False
            yield entry.file(path)
    if parts and empty:
        on_empty(parts, location)


def _holds_images(entry: _Entry) -> bool:
    """Whether an entry is an image or directly holds one. Only names are read, since the folder may be large."""
    try:
        inside = entry.children() if entry.children else []
    except OSError:
        return False
    return any(each.name.lower().endswith(SUFFIXES) for each in (entry, *inside))


def _stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _format_problem(name: str) -> str:
    return (
        "its format is not read, so it must be saved as JPEG or PNG" if name.lower().endswith(UNREAD_SUFFIXES) else ""
    )


def _unreadable(parts: Parts, location: str, problem: str) -> ImageFile:
    def read() -> bytes:
        raise FewstepError(problem)

    return ImageFile(parts, location, f"{location} {problem}", read, problem)


def _open(location: str) -> IO[bytes]:
    return Path(location).open("rb")


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FewstepError(f"it is over {MAX_FILE_BYTES >> 30} GiB, the limit")
    return path.read_bytes()


def _folder_entries(folder: Path, above: frozenset[Path]) -> list[_Entry]:
    real, entries = folder.resolve(), []
    above = above | {real}
    with os.scandir(folder) as scan:
        for each in scan:
            location = f"{folder}{os.sep}{each.name}"
            if each.is_symlink() and not os.path.exists(location):  # noqa: PTH110 - this one survives a loop of links
                problem = f"it is a link to {Path(location).readlink()}, which does not exist"
                entries.append(_Entry(each.name, location, problem=problem))
            elif each.is_dir():
                if not each.is_symlink() or Path(location).resolve() not in above:  # else a link back to a parent
                    entries.append(_Entry(each.name, location, partial(_folder_entries, folder / each.name, above)))
            elif each.is_file():
                file = partial(on_disk, location, real=f"{real}/{each.name}")
                entries.append(_Entry(each.name, location, opener=partial(_open, location), file=file))
    return entries


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, UnicodeDecodeError):
        if path.suffix.lower() == ".zip":
            raise FewstepError(
                f"{path} is not a whole zip. If it was downloaded, it may be cut short or an error page: download it "
                "again."
            ) from None
        raise FewstepError(
            f"{path} is not a folder, a zip or a manifest. Give images as files in one of those. Unpack any other "
            "archive first; arrays go to `fewstep.adapt` in Python."
        ) from None


def _zip_entries(path: Path) -> list[_Entry]:
    archive = _open_zip(path)  # stays open for as long as its files can be read
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > MAX_UNPACKED_BYTES or max(sizes, default=0) > MAX_FILE_BYTES:
        raise FewstepError(
            f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB, or {MAX_FILE_BYTES >> 30} GiB in one file. "
            "Unpack it yourself and give the folder."
        )
    members = sorted(((_parts(member), member) for member in archive.infolist()), key=lambda pair: pair[0])
    return _zip_folder_entries(archive, [pair for pair in members if pair[0]], str(path), 0)


def _parts(member: zipfile.ZipInfo) -> Parts:
    """Split a zip member's path. Unmarked names are read as UTF-8, which macOS writes without marking it."""
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        name = name.encode("cp437", "replace").decode("utf-8", "surrogateescape")
    return tuple(part for part in PurePosixPath(name.replace("\\", "/")).parts if part not in ("/", ".."))


def _zip_folder_entries(
    archive: zipfile.ZipFile, members: list[tuple[Parts, zipfile.ZipInfo]], folder: str, depth: int
) -> list[_Entry]:
    """List one folder of a zip, given the sorted `members` that lie under it."""
    entries = []
    for name, group in itertools.groupby(members, lambda pair: pair[0][depth]):
        location, named = f"{folder}/{name}", list(group)
        inside = [pair for pair in named if len(pair[0]) > depth + 1]
        if inside or named[0][1].filename.endswith(("/", "\\")):
            shown = f"{'/'.join(named[0][0][: depth + 1])} in {archive.filename}"
            entries.append(_Entry(name, shown, partial(_zip_folder_entries, archive, inside, location, depth + 1)))
            continue
        for _, member in named:
            problem = "it is a link, which a zip cannot follow" if stat.S_ISLNK(member.external_attr >> 16) else ""
            file = partial(_zip_image, archive, member, location)
            entries.append(_Entry(name, location, None, partial(archive.open, member), file, problem))
    return entries


def _zip_image(archive: zipfile.ZipFile, member: zipfile.ZipInfo, location: str, parts: Parts) -> ImageFile:
    if problem := _format_problem(location):
        return _unreadable(parts, location, problem)
    stamp = f"{member.filename} {member.file_size} {member.CRC}"
    return ImageFile(parts, location, stamp, partial(archive.read, member))
