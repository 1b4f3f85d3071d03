"""One input to a model, read or refused."""

from typing import Any

from numpy.typing import NDArray

from fewstep.errors import FewstepError

Item = tuple[str, NDArray[Any] | FewstepError]  # an input's name, and its values or why it has none


def unreadable(error: FewstepError | OSError, name: str) -> FewstepError:
    if isinstance(error, FewstepError):
        return error
    return FewstepError(f"Cannot read {error.filename or name}: {error.strerror}. Check the path and its permissions.")
