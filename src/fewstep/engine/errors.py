"""The reasons why a fast path cannot be taken. Each message completes "… because"."""

NO_COMPILER = "no C++ compiler was found (install g++ or clang++, or set CXX)"
DATA_DEPENDENT = "its control flow or its shapes depend on the data"


class CannotCompileError(Exception):
    """Compiling failed. The plain path can still be taken."""


class UntraceableError(Exception):
    """One trace would not be valid for every call."""
