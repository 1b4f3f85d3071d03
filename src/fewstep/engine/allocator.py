"""Stopping glibc from handing every freed activation back to the kernel."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Have glibc keep freed blocks. A conv net's step otherwise spends much time faulting the same pages in again.

    It changes the whole process, so commands and runs call it, and `Trainer` and models do not.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**30), (_M_TOP_PAD, 2**26)):
            ctypes.CDLL(None).mallopt(option, size)
