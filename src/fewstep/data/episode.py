"""One task."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewstep.errors import FewstepError


class Episode(NamedTuple):
    """A support set to adapt on and a query set to be judged on. Examples run along the first dimension."""

    support_x: Tensor
    support_y: Tensor
    query_x: Tensor
    query_y: Tensor

    def to(self, device: torch.device | str) -> "Episode":
        return Episode(*(tensor.to(device) for tensor in self))


class Stacked(Episode):
    """Several tasks along a first dimension, as a DataLoader makes of episodes."""

    __slots__ = ()


def checked(episode: object) -> Episode:
    """The episode, or any four tensors in its order, once they are known to make a task."""
    if not isinstance(episode, tuple | list) or len(episode) != 4:
        raise FewstepError(
            f"A task must be a fewstep.Episode(support_x, support_y, query_x, query_y), not a {type(episode).__name__}."
        )
    if isinstance(episode, Stacked):
        raise FewstepError("This is a DataLoader's stack of tasks, and not one task. Give it batch_size=None.")
    check_examples("support", episode[0], episode[1])
    check_examples("query", episode[2], episode[3])
    return episode if isinstance(episode, Episode) else Episode(*episode)


def check_examples(part: str, x: object, y: object) -> None:
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        raise FewstepError(
            f"{part}_x and {part}_y must be tensors, not {type(x).__name__} and {type(y).__name__}. "
            "Convert them with torch.as_tensor."
        )
    if x.ndim == 0 or y.ndim == 0 or x.shape[0] != y.shape[0] or x.shape[0] == 0:
        raise FewstepError(
            f"{part}_x has shape {tuple(x.shape)} and {part}_y has shape {tuple(y.shape)}. "
            "They need the same number of examples, at least one, along the first dimension."
        )
