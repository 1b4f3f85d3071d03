"""Importing a user's rule or environment. It runs only when the caller names it, and never because a file does."""

import functools
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from fewstep.errors import FewstepError, option


def import_source(source: str, setting: str) -> ModuleType:
    """Import a file or a module. A file can import its neighbours, and a module may be in the working folder."""
    is_file = source.lower().endswith(".py")
    if is_file and not Path(source).expanduser().is_file():
        raise FewstepError(f"There is no file {source}. Check the path in {option(setting)}.")
    path = Path(source).expanduser().absolute()
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return _module_in(path, path.read_bytes()) if is_file else importlib.import_module(source)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" (line {lines[-1]})" if lines else ""
        raise FewstepError(f"Importing {source} failed: {type(error).__name__}: {error}{place}.") from error


@functools.cache
def _module_in(path: Path, code: bytes) -> ModuleType:
    """A file runs once, and again after it is edited."""
    name = f"user_file_{path.stem}"  # its own name may be that of an installed module
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None
    sys.modules[name] = module = importlib.util.module_from_spec(specification)
    exec(compile(code, str(path), "exec", dont_inherit=True), vars(module))
    return module
