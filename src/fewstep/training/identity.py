"""Telling whether a checkpoint was trained with this loss, this schedule and these tasks.

Functions and data cannot be saved, so each is reduced to a few numbers. They are compared to a tolerance, because
another machine rounds differently.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fewstep import randomness
from fewstep.data.episode import Episode
from fewstep.errors import FewstepError
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.learners.classical import Classical
from fewstep.learners.functional import holding, tensors_of
from fewstep.training.schedules import Schedule

Numbers = Sequence[float | None]  # None for what is not finite, or could not be computed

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
        tolerance = 2e-5 if name == "loss" else 1e-6  # a loss is summed in the model's own type
        pairs = itertools.zip_longest(saved[name], own[name], fillvalue=math.nan)
        if not all(_close(*pair, tolerance) for pair in pairs):
            raise FewstepError(
                f"{folder} was trained with {_WHAT[name]}. Use the same to resume, or choose another folder. "
                "To go on from its weights, call fewstep.load_weights first."
            )


def of_schedule(schedule: Schedule | None) -> Numbers:
    return [_attempt(schedule or (lambda _: 1.0), iteration) for iteration in _ITERATIONS]


def of_tasks(episodes: Iterable[Episode], places: Iterable[int] | None = None) -> list[float]:
    """Sums over the tasks, so the parts that several processes hold can be added. `places` number them."""
    sums = torch.zeros(1 + 3 * len(Episode._fields), dtype=torch.float64, device="cpu")
    for place, episode in zip(places or itertools.count(), episodes, strict=False):
        parts = [torch.ones(1, device="cpu"), *(_sums(tensor) for tensor in episode)]
        sums += torch.cat(parts) * (2 + math.sin(place))
    return sums.tolist()


def of_loss(learner: Learner, episode: Episode) -> Numbers:
    """Its values on made-up predictions, while the parameters are made up too, for the sake of a penalty on them."""
    try:
        return _of_loss(learner, episode)
    except Exception:  # a subclass may use its loss in a way of its own, and training will report a mistake
        return []


def _of_loss(learner: Learner, episode: Episode) -> Numbers:
    with randomness.set_apart(episode.query_x.device), learner._testing():
        if isinstance(learner, Classical):
            both: Any = learner._extractor().with_output
            outputs = learner._run(learner._scratch(), torch.cat(episode[::2]), how=both)[0]
        else:
            ((outputs,),) = learner._judge_each([episode], [0], Batch(1), lambda predictions, _: predictions)
        weights = {name: _made_up(weight, 0.1, 0.3) for name, weight in learner.named_parameters()}

        def value(limits: tuple[float, float]) -> Tensor:
            given = tree_map_only(Tensor, lambda output: _made_up(output, *limits), outputs)
            if isinstance(learner, Classical):
                return learner._loss_through(lambda *_: given, episode)
            return learner._loss(given, episode.query_y)

        with holding(learner, tensors_of(learner) | weights):
            return [_attempt(value, limits) for limits in ((0.05, 0.95), (-8.0, 8.0))]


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
    except Exception:  # the user's function need not be defined there
        return None
    return value if math.isfinite(value) else None


def _close(one: float | None, other: float | None, tolerance: float) -> bool:
    return one is other if one is None or other is None else math.isclose(one, other, rel_tol=tolerance, abs_tol=1e-12)
