"""The half of a kind of input that an adapted model carries: how to read and encode what it is given."""

import abc
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fewstep.data.digests import digest_of
from fewstep.data.seen import Seen
from fewstep.errors import FewstepError, option

if TYPE_CHECKING:
    from fewstep.inputs.support import Support

Item = tuple[str, NDArray[Any] | FewstepError]  # an input's name, and its values or the reason that it has none
Kept = tuple[NDArray[Any], Sequence[Any]]  # an input's values, and its cells in the columns that are copied through
T = TypeVar("T")


class NearCopies(NamedTuple):
    groups: Tensor  # for each example, the index of the first example that it nearly repeats, or else its own
    scale: tuple[float, ...] = ()  # what the examples' likeness was measured against, if that depends on them
    keys: Tensor | None = None  # a number for each example that its near copies share, if they can be told that way


class InputFormat(abc.ABC):
    """Turns files and Python objects into the tensors that a model takes. Subclasses are frozen dataclasses.

        inputs → `read` → arrays → `tensor` → what an export takes → `encoder` → what the extractor takes

    Attributes:
        name: identifies the subclass in a model's file.
        needs_extractor: False if the inputs are features already. The format's name is then a source for
            `fewstep.adapt`, which builds it with no arguments.
        noun: what messages call one input.
        first_head: the one of `ADAPT_HEADS` that "auto" starts from, for classes.
        tunes_on_views: whether tuning takes random views of the examples. By default it is then skipped where examples
            have several labels, one of which a crop could lose, and where single examples are far apart already.
        has_one_label: whether it is a mistake for equal inputs to have different labels.
        reads_lines: whether `read` takes an open file, such as stdin.
        free_dimensions: names those first dimensions of an export's input that may have any size.
        exports_familiarity: whether an ONNX file has that output by default.
    """

    name: ClassVar[str]
    needs_extractor: ClassVar[bool] = True
    noun: ClassVar[str] = "example"
    first_head: ClassVar[str] = "discriminant"
    tunes_on_views: ClassVar[bool] = False
    has_one_label: ClassVar[bool] = False
    reads_lines: ClassVar[bool] = False
    free_dimensions: ClassVar[Sequence[str]] = ("batch",)
    exports_familiarity: ClassVar[bool] = False

    @abc.abstractmethod
    def read(self, inputs: Any) -> Iterator[Item]:
        """Read inputs for prediction. One that cannot be read yields its error, and the rest follow."""

    def read_keeping(self, inputs: Any, keep: Sequence[str]) -> Iterator[tuple[str, Kept | FewstepError]]:
        """Read as `read` does, and also give each input's cells in the columns named in `keep`."""
        if keep:
            raise FewstepError(f"Only a model of tables or of text copies columns. Leave out {option('keep')}.")
        return ((name, each if isinstance(each, FewstepError) else (each, ())) for name, each in self.read(inputs))

    @abc.abstractmethod
    def read_support(
        self, examples: Any, labels: Iterable[Any] | None = None, target: str = "", classify: bool | None = None
    ) -> "Support":
        """Read labelled examples. The result's format is this one, completed with what the examples show.

        `target` names their column of labels. `classify` says whether numbers are classes, where the format is free to
        take them either way.
        """

    def read_scored(self, examples: Any, labels: Iterable[Any] | None = None, target: str = "") -> "Support":
        """Read labelled examples to score a classifier on."""
        return self.read_support(examples, labels, target, classify=True)

    def with_text_column(self, name: str) -> Self:
        raise FewstepError(f"This run or backbone does not read text. Leave out {option('text')}.")

    def class_names(self, classes: Sequence[Hashable]) -> "Support | None":
        """Return each class's name as one more example of it, if names are inputs of this kind."""
        return None

    def show(self, support: "Support", row: int) -> Any:
        """Return an example as a text or a PIL image, for a page, or None."""
        return None

    @abc.abstractmethod
    def example(self, count: int) -> Tensor:
        """Return a batch of valid inputs, with which an export is traced and checked."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the JSON values that tell an export's user how to prepare its input."""

    @property
    def batch_size(self) -> int:
        return 1024

    @property
    def dtype(self) -> torch.dtype:
        """The type that `tensor` returns. It is float64 only where float32 would lose the inputs' differences."""
        return torch.float32

    @property
    def shared_classes(self) -> Sequence[Hashable]:
        """The classes that all training tasks had, in the order of the model's outputs. Usually there are none."""
        return ()

    def stack(self, values: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Stack the arrays that `read` yields."""
        return np.stack(values)

    def tensor(self, values: NDArray[Any]) -> Tensor:
        """Convert a stack of the arrays that `read` yields."""
        return torch.tensor(values).to(self.dtype)

    def encoder(self) -> nn.Module:
        """Build the preprocessing that is part of the model and of its exports. It has no saved tensors."""
        return nn.Identity()

    def validator(self) -> nn.Module | None:
        """Build a module that says which inputs of a batch are valid. The model gives NaN for the others."""
        return None

    def digests(self, support: "Support") -> NDArray[np.int64]:
        """Return a number for each example that only equal ones share."""
        return np.array([digest_of(support.values[index].tobytes()) for index in support.indices], np.int64)

    def near_copies(self, support: "Support", y: Tensor, scale: Sequence[float] = ()) -> NearCopies:
        """Group the examples of a class that nearly repeat each other. `scale` is that of an earlier result."""
        return NearCopies(torch.arange(len(y)))

    def find_seen(self, support: "Support", seen: Iterable[Seen]) -> NDArray[np.bool_]:
        """Return which examples are in a run's record of what it has seen."""
        return np.zeros(len(support), bool)

    def to_record(self) -> dict[str, Any]:
        assert dataclasses.is_dataclass(self)
        return dataclasses.asdict(self)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**record)


def read_files(
    inputs: Any, read_rows: Callable[[Any], Iterator[tuple[str, T | FewstepError]]]
) -> Iterator[tuple[str, T | FewstepError]]:
    """Read the rows of one source, or of a list of files.

    Among several files, a row is named `file:number`, and a file that cannot be read is one failed item.
    """
    are_paths = isinstance(inputs, list | tuple) and all(isinstance(each, str | os.PathLike) for each in inputs)
    sources = inputs if are_paths else [inputs]
    for source in sources:
        begun = False
        try:
            for name, values in read_rows(source):
                begun = True
                yield f"{source}:{name}" if sources[1:] else name, values
        except (FewstepError, OSError) as error:
            if not begun and not sources[1:]:
                raise
            yield str(source), unreadable(error, str(source))


def unreadable(error: FewstepError | OSError, name: str) -> FewstepError:
    """Word an error from reading the input `name` for the user."""
    if isinstance(error, FewstepError):
        return error
    return FewstepError(f"Cannot read {error.filename or name}: {error.strerror}. Check the path and its permissions.")
