"""Telling fewstep's models and exports from other files, which `overwrite` must not replace.

`overwrite` is meant for a model, so a slip in the path must not cost the user a table or a checkpoint.
"""

import mmap
import zipfile
from collections.abc import Callable
from pathlib import Path

from fewstep.errors import FewstepError, option
from fewstep.files import check_free, first_bytes, is_foreign


def check_model_path(path: Path, overwrite: bool) -> None:
    _check(path, overwrite, is_model, "an adapted model", (".fewstep",))


def check_export_path(path: Path, overwrite: bool) -> None:
    _check(path, overwrite, _is_export, "an export", (".onnx", ".pt2"))


def _check(
    path: Path, overwrite: bool, recognise: Callable[[Path], bool], kind: str, suffixes: tuple[str, ...]
) -> None:
    if not path.is_dir() and path.suffix.lower() not in suffixes and is_foreign(path, recognise):
        raise FewstepError(
            f"{path} exists, and is not {kind} made by fewstep, so not even {option('overwrite', 'overwrite=True')} "
            f"replaces it. Choose another {option('out', 'path')}, or delete the file."
        )
    check_free(path, overwrite)


def is_model(path: Path) -> bool:
    """Recognise a model by the start of its header alone, so that a damaged one can be replaced."""
    start = first_bytes(path)
    return start[8:].startswith(b'{"__metadata__":{"fewstep":') and rb"\"model\": {" in start


def _is_export(path: Path) -> bool:
    """Recognise an export by its `classes`: an extra file of torch.export, or an entry in ONNX's metadata."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/extra/classes") for name in archive.namelist())
    except zipfile.BadZipFile:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return b"pytorch" in contents[:32] and contents.rfind(b"\n\x07classes\x12") > 0
