"""Writing files atomically, locking folders, and never overwriting a file of the user's."""

import contextlib
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock
import platformdirs

from fewstep.errors import FewstepError, WriteError, option

if sys.platform != "win32":
    import fcntl

LOCK = ".fewstep.lock"
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{32}\.partial")
_BOOKKEEPING = (LOCK, ".lock", ".DS_Store", "Thumbs.db", "desktop.ini")
_BUSY_PAUSES = (0.01, 0.03, 0.1, 0.3, *[1.0] * 30)  # seconds
_ABANDONED_SECONDS = 60.0


def cache_folder() -> Path:
    """Return the folder for downloads, decoded images, kernels and frozen features. It is safe to delete."""
    return Path(os.environ.get("FEWSTEP_CACHE") or platformdirs.user_cache_dir("fewstep"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path.parent)
        with contextlib.ExitStack() as until_replaced:
            with partial.open("wb") as file:
                until_replaced.enter_context(_locked(file))
                yield file
                file.flush()
                os.fsync(file.fileno())
            _retry_while_busy(lambda: partial.replace(path))
    except OSError as error:
        remedy = "Close any program that has it open" if isinstance(error, PermissionError) else "Free some space"
        raise WriteError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact. "
            f"{remedy} or check the folder's permissions, then try again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_whole(path: Path, contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


def remove(path: Path) -> None:
    _retry_while_busy(lambda: path.unlink(missing_ok=True))


def _retry_while_busy(change: Callable[[], object]) -> None:
    """Retry a change, since Windows cannot replace or delete a file that a reader or a virus scanner has open."""
    for pause in _BUSY_PAUSES:
        with contextlib.suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()


@contextlib.contextmanager
def _locked(file: BinaryIO) -> Iterator[None]:
    """Lock a partial file, even after it is closed, so that `remove_abandoned` spares it while this process lives."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":  # there, an open file cannot be deleted anyway
            descriptor = os.dup(file.fileno())
            held.callback(os.close, descriptor)
            with contextlib.suppress(OSError):  # where there are no locks, `remove_abandoned` removes nothing
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def remove_abandoned(folder: Path) -> None:
    """Delete the partial files that killed processes left in a folder."""
    for path in folder.glob(".*.partial"):
        if not _PARTIAL.fullmatch(path.name):
            continue
        with contextlib.suppress(OSError):
            status = path.stat()
            old = time.time() - status.st_mtime > _ABANDONED_SECONDS
            if sys.platform == "win32":
                if old:  # a newer one may be closed, and waiting to replace a busy file
                    path.unlink()
            elif old or status.st_size:  # a new and empty one may be about to be locked
                with path.open("rb+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def is_bookkeeping(path: Path) -> bool:
    """Whether this is a lock, a partial file or a file manager's own. A folder of only these counts as empty."""
    return path.name in _BOOKKEEPING or _PARTIAL.fullmatch(path.name) is not None


def is_foreign(path: Path, recognise: Callable[[Path], bool]) -> bool:
    """Whether writing to `path` would lose something that `recognise` does not know as fewstep's own."""
    if not os.path.lexists(path):
        return False
    return not (path.is_file() and (path.stat().st_size == 0 or recognise(path)))


def first_bytes(path: Path, count: int = 1024) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def check_free(path: Path, overwrite: bool) -> None:
    out = option("out", "path")
    if path.is_dir():
        raise FewstepError(f"{path} exists, and is a folder. Give {out} the name of a new file.")
    if os.path.lexists(path) and not overwrite:
        raise FewstepError(
            f"{path} exists. Choose another {out}, or replace it with {option('overwrite', 'overwrite=True')}."
        )


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Lock a folder against other writers. The lock can be nested, and is released however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True)
        lock.acquire()
    except filelock.Timeout:
        raise FewstepError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise FewstepError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    try:
        remove_abandoned(folder)
        yield
    finally:
        lock.release()
