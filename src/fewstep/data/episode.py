"""One task, and operations on its inputs, which are a tensor or nested dicts and tuples of tensors."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fewstep.errors import FewstepError

# A tensor, or a mapping, tuple or list of `Inputs`. Every tensor has the examples along its first dimension.
# It is Any so that code which knows its inputs to be one tensor needs no cast.
Inputs: TypeAlias = Any


class Episode(NamedTuple):
    """One task: a support set to adapt on, and a query set to be scored on.

    The inputs are each a tensor, or a dict or tuple of tensors such as a tokenizer returns. They may be nested. The
    targets are tensors. Every tensor has the examples along its first dimension.

    The signature of the model's `forward` decides how it gets them. A dict is passed as keywords if its keys are
    parameters of `forward`, as for a Hugging Face model, and otherwise as the one argument. Any mapping arrives as a
    plain dict. A tuple is passed whole or as separate arguments, whichever alone fits.

    Attributes:
        support_x: the inputs to adapt on.
        support_y: their class labels or real-valued targets.
        query_x: the inputs to predict for.
        query_y: their targets.

    Examples:
        >>> x = {"tokens": torch.tensor([[5, 2], [7, 0]]), "mask": torch.tensor([[1, 1], [1, 0]])}
        >>> Episode(x, torch.tensor([0, 1]), x, torch.tensor([0, 1])).to("cpu").query_x["mask"].tolist()
        [[1, 1], [1, 0]]
    """

    support_x: Inputs
    support_y: Tensor
    query_x: Inputs
    query_y: Tensor

    def to(self, device: torch.device | str) -> "Episode":
        """Return the episode with every tensor on `device`."""
        return map_tensors(lambda tensor: tensor.to(device), Episode(*self))


class Stacked(Episode):
    """Several tasks along a first dimension, as a DataLoader makes of episodes."""

    __slots__ = ()


def map_tensors(function: Callable[..., Any], x: Inputs, *others: Inputs) -> Inputs:
    """Apply a function to each tensor of `x`, together with the tensors at the same place in `others`.

    Any mapping becomes a dict. Tuples, lists and named tuples, such as an `Episode`, keep their type.
    """
    if isinstance(x, Tensor):
        return function(x, *others)
    if isinstance(x, Mapping):
        return {key: map_tensors(function, part, *(other[key] for other in others)) for key, part in x.items()}
    if not isinstance(x, tuple | list):
        return function(x, *others)
    parts = [map_tensors(function, *group) for group in zip(x, *others, strict=True)]
    return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts) if isinstance(x, tuple) else parts


def tensors_in(x: Inputs) -> list[Tensor]:
    """List the tensors of inputs or of a whole episode, in order."""
    if not isinstance(x, (tuple, list, Mapping)):
        return [x]
    tensors = []
    for part in x if isinstance(x, (tuple, list)) else x.values():
        tensors += [part] if isinstance(part, Tensor) else tensors_in(part)
    return tensors


def with_tensors(like: Inputs, tensors: Iterable[Any]) -> Inputs:
    """Arrange `tensors` in the structure of `like`. This undoes `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), like)


def count_examples(x: Inputs) -> int:
    """The number of examples. `len` would give a dict's number of keys."""
    return tensors_in(x)[0].shape[0]


def take_examples(x: Inputs, index: int | slice | Tensor) -> Inputs:
    """Index every tensor along its first dimension."""
    return map_tensors(lambda tensor: tensor[index], x)


def can_concatenate(x: Inputs, other: Inputs) -> bool:
    """Whether the examples of both have the same structure and shapes."""
    return bool(map_tensors(lambda t: t.shape[1:], x) == map_tensors(lambda t: t.shape[1:], other))


def concatenate(parts: Sequence[Inputs]) -> Inputs:
    """Join the examples of several inputs."""
    return map_tensors(lambda *tensors: torch.cat(tensors), *parts)


def shapes_of(x: Inputs) -> Hashable:
    """A key that is equal for inputs with the same structure, order of keys, shapes and dtypes."""
    if isinstance(x, Tensor):
        return x.shape, x.dtype
    if isinstance(x, Mapping):
        return "dict", *((key, shapes_of(part)) for key, part in x.items())
    return type(x).__name__, *map(shapes_of, x)


def describe_shapes(x: Inputs) -> str:
    """The shapes for a message, such as "(4, 3)" or "{'tokens': (4, 3)}"."""
    return str(map_tensors(lambda tensor: tuple(tensor.shape), x))


def checked(episode: object) -> Episode:
    """Check that four parts make a task, and return them as an `Episode` whose mappings are plain dicts."""
    if not isinstance(episode, tuple | list) or len(episode) != 4:
        raise FewstepError(
            f"A task must be a fewstep.Episode(support_x, support_y, query_x, query_y), not a {type(episode).__name__}."
        )
    if isinstance(episode, Stacked):
        raise FewstepError("This is a DataLoader's stack of tasks, and not one task. Give it batch_size=None.")
    support_x, support_y, query_x, query_y = episode
    support, query = check_examples("support", support_x, support_y), check_examples("query", query_x, query_y)
    if support is support_x and query is query_x and isinstance(episode, Episode):
        return episode
    return Episode(support, support_y, query, query_y)


def check_examples(part: str, x: Inputs, y: object) -> Inputs:
    """Check that there is one target for each example, and return `x` with its mappings as plain dicts."""
    if not isinstance(y, Tensor):
        raise FewstepError(f"Targets must be tensors, but {part}_y is a {type(y).__name__}. Use torch.as_tensor.")
    if isinstance(x, Tensor) and x.ndim and y.ndim and x.shape[0] == y.shape[0] != 0:
        return x
    if not (named := list(_named_tensors(f"{part}_x", x))):
        raise FewstepError(f"{part}_x holds no tensor. Give it the examples.")
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            raise FewstepError(
                f"Inputs must be tensors, or dicts or tuples of tensors, but {name} is a {type(tensor).__name__}. "
                "Convert them with torch.as_tensor, or give a tokenizer return_tensors='pt'."
            )
        if tensor.ndim == 0 or y.ndim == 0 or tensor.shape[0] != y.shape[0] or tensor.shape[0] == 0:
            raise FewstepError(
                f"{name} has shape {tuple(tensor.shape)} and {part}_y has shape {tuple(y.shape)}. "
                "They need the same number of examples, at least one, along the first dimension."
            )
    return map_tensors(lambda tensor: tensor, x)


def _named_tensors(name: str, x: Inputs) -> Iterator[tuple[str, object]]:
    if not isinstance(x, tuple | list | Mapping):
        yield name, x
        return
    for key, part in x.items() if isinstance(x, Mapping) else enumerate(x):
        yield from _named_tensors(f"{name}[{key!r}]", part)
