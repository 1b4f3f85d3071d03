"""A disk cache for arrays that are expensive to compute and may be larger than memory."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.errors import WriteError
from fewstep.files import cache_folder, replacing


def cached_array(kind: str, key: object, length: int, parts: Callable[[], Iterator[NDArray[Any]]]) -> NDArray[Any]:
    """Return the concatenation of `parts()`, which has `length` rows, memory-mapped from the cache.

    `parts` is called only if `key` is not cached yet. If the cache cannot be written, the array is held in memory.
    """
    path = cache_folder() / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(path, mmap_mode="r", allow_pickle=False)
    try:
        with replacing(path) as file:
            for index, part in enumerate(parts()):
                if index == 0:
                    header = {"descr": part.dtype.str, "fortran_order": False, "shape": (length, *part.shape[1:])}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(part.tobytes())
    except WriteError:
        return np.concatenate(list(parts()))
    return np.load(path, mmap_mode="r", allow_pickle=False)
