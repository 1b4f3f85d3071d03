"""Telling whether a checkpoint was trained with this loss, this schedule and these tasks.

Functions and data cannot be saved, so each is reduced to a few numbers. They are compared to a tolerance, because
another machine rounds differently.
"""

import contextlib
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import TensorDataset

from fewstep import randomness
from fewstep.data.episode import Episode
from fewstep.engine.errors import UntraceableError
from fewstep.engine.guard import undoing
from fewstep.errors import FewstepError
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.learners.classical import Classical
from fewstep.learners.functional import holding
from fewstep.training.schedules import Schedule

Numbers = Sequence[float | None]  # None for what is not finite, or could not be computed

TOLERANCE, LOSS_TOLERANCE = 1e-6, 2e-5  # a loss is summed in the model's own type
SAMPLED_ITEMS = 64  # of a DataLoader's data set
MAX_SUMMED = 4096  # about this many of a tensor's values

_ITERATIONS = sorted({0, *(round(1.3**power) for power in range(62))})  # up to about ten million
_WHAT = {
    "tasks": "other tasks (if they are drawn at random, seed them)",
    "loss": "another loss",
    "schedule": "another schedule",
    "validation": "other validation tasks or steps, which chose its best checkpoint",
}


def check_same(folder: Path, saved: Mapping[str, Numbers], own: Mapping[str, Numbers]) -> None:
    for name in (name for name in _WHAT if saved.get(name) and own.get(name)):
        if not agree(saved[name], own[name], LOSS_TOLERANCE if name == "loss" else TOLERANCE):
            raise FewstepError(
                f"{folder} was trained with {_WHAT[name]}. Use the same to resume, or choose another folder. "
                "To go on from its weights, call fewstep.load_weights first."
            )


def agree(one: Numbers, other: Numbers, tolerance: float) -> bool:
    return len(one) == len(other) and all(
        a is b if a is None or b is None else math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-12)
        for a, b in zip(one, other, strict=True)
    )


def of_schedule(schedule: Schedule | None) -> Numbers:
    return _values([schedule], schedule or (lambda _: 1.0), _ITERATIONS)


def of_dataset(dataset: Any) -> Numbers:
    """Of all the tensors of a `TensorDataset`, and otherwise of some items."""
    with randomness.set_apart(torch.device("cpu")):
        places = range(0, len(dataset), len(dataset) // SAMPLED_ITEMS | 1)
        try:
            parts = dataset.tensors if type(dataset) is TensorDataset else [dataset[place] for place in places]
        except (LookupError, TypeError):  # its sampler gives keys of another kind
            parts = []
    numbers = [torch.as_tensor(part) for part in tree_leaves(parts) if isinstance(part, Tensor | int | float)]
    return sum((_sums(part) * (2 + math.sin(place)) for place, part in enumerate(numbers)), torch.zeros(3)).tolist()


def of_tasks(episodes: Iterable[Episode], places: Iterable[int] | None = None) -> list[float]:
    """Sums over the tasks, so the parts that several processes hold can be added. `places` number them."""
    sums = torch.zeros(1 + 3 * len(Episode._fields), dtype=torch.float64, device="cpu")
    for place, episode in zip(places or itertools.count(), episodes, strict=False):
        parts = [torch.ones(1, device="cpu"), *(_sums(tensor) for tensor in episode)]
        sums += torch.cat(parts) * (2 + math.sin(place))
    return sums.tolist()


class LossProbe:
    """Calls the loss on made-up predictions. The parameters are made up too, for the sake of a penalty on them."""

    def __init__(self, learner: Learner, episode: Episode) -> None:
        self._learner, self._episode, self._outputs = learner, episode, None
        # A subclass may use its loss in a way of its own, and training will report a mistake.
        with contextlib.suppress(Exception), randomness.set_apart(episode.query_x.device), learner.testing_mode():
            if isinstance(learner, Classical):
                both: Any = learner.feature_extractor().with_output
                self._outputs = learner.run_model(learner.copy_tensors(), torch.cat(episode[::2]), how=both)[0]
            else:
                ((self._outputs,),) = learner.score_each([episode], [0], Batch(1), lambda outputs, _: outputs)

    def numbers(self) -> Numbers:
        learner = self._learner
        tensors = {name: buffer.clone() for name, buffer in learner.named_buffers()}
        tensors |= {name: _made_up(weight, 0.1, 0.3) for name, weight in learner.named_parameters()}
        functions = [learner.loss, getattr(learner, "regularizer", None)]
        with randomness.set_apart(self._episode.query_x.device), torch.no_grad(), holding(learner, tensors):
            values = _values(functions, self._loss, [(0.05, 0.95), (-8.0, 8.0)])
        own = vars(learner).values() if learner.is_overridden("meta_loss") else ()
        return [*values, *(float(value) for value in own if type(value) in (int, float))]

    def _loss(self, limits: tuple[float, float]) -> Tensor:
        given: Any = tree_map_only(Tensor, lambda output: _made_up(output, *limits), self._outputs)
        if isinstance(self._learner, Classical):
            return self._learner.loss_through(lambda *_: given, self._episode)
        return self._learner.compute_loss(given, self._episode.query_y)


def _values(users: list[Any], function: Callable[[Any], Any], arguments: Sequence[Any]) -> Numbers:
    """Trying the user's functions must not change them. Where it might, they are known by their names."""
    try:
        with undoing(*users):
            return [_attempt(function, argument) for argument in arguments]
    except UntraceableError:
        return [zlib.crc32(getattr(each, "__name__", type(each).__name__).encode()) % 10_000 for each in users]


def _made_up(like: Tensor, low: float, high: float) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros_like(like)
    return (low + (high - low) * _spread(like.numel())).to(like.dtype).to(like.device).reshape(like.shape)


def _spread(count: int) -> Tensor:
    """Numbers from 0 to 1 with no short period."""
    return (torch.arange(1, count + 1, dtype=torch.float64, device="cpu") * 0.6180339887498949) % 1


def _sums(tensor: Tensor) -> Tensor:
    """Its size, and its positive and negative values weighted by their places. Nothing cancels, so little is lost."""
    flat = tensor.detach().flatten()
    values = flat[:: len(flat) // MAX_SUMMED | 1].cpu().real.double().nan_to_num(0, 0, 0)
    weights = 1 + _spread(len(values))
    return torch.stack([weights.new_tensor(len(flat)), weights @ values.clamp_min(0), weights @ values.clamp_max(0)])


def _attempt(function: Any, argument: object) -> float | None:
    try:
        value = float(function(argument))
    except UntraceableError:
        raise
    except Exception:  # the user's function need not be defined there
        return None
    return value if math.isfinite(value) else None
