"""Writing files so that a reader sees the old contents or the new, and never a part."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock
import platformdirs

from fewstep.errors import FewstepError, WriteError

PARTIAL = ".partial"
LOCK = ".lock"


def cache_folder() -> Path:
    """Where downloads, decoded images and frozen features are kept. All of it can be deleted."""
    return Path(os.environ.get("FEWSTEP_CACHE") or platformdirs.user_cache_dir("fewstep"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise WriteError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or check the folder's permissions, then try again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_whole(path: Path, contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


def check_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise FewstepError(f"{path} exists, and is a folder. Give --out the name of a new file.")
    if path.exists() and not overwrite:
        raise FewstepError(f"{path} exists. Choose another --out, or replace it with --overwrite.")


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold a folder against other writers. The hold can be nested, and ends with the process however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True)
        lock.acquire()
    except filelock.Timeout:
        raise FewstepError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise FewstepError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    try:
        for leftover in folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        yield
    finally:
        lock.release()
