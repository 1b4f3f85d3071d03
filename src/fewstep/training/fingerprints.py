"""Fingerprints that tell whether a checkpoint was trained with this loss, metric, schedule and tasks.

Functions and data cannot be saved, so each is reduced to a few numbers. They are compared to a tolerance, because
another machine rounds differently.
"""

import contextlib
import copy
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import TensorDataset

from fewstep import randomness
from fewstep.data.episode import Episode, concatenate, tensors_in
from fewstep.engine.errors import UntraceableError
from fewstep.engine.guard import undoing
from fewstep.errors import FewstepError, advice, option
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.learners.classical import Classical
from fewstep.learners.functional import holding
from fewstep.training.checkpoints import Checkpoint
from fewstep.training.metrics import CustomMetric
from fewstep.training.schedules import Schedule

Fingerprint = Sequence[float | None]  # None for what is not finite, or could not be computed

TOLERANCE, LOSS_TOLERANCE = 1e-6, 2e-5  # a loss is summed in the model's own type
SAMPLED_ITEMS = 64  # of a DataLoader's data set
MAX_SUMMED = 4096  # about this many of a tensor's values

_ITERATIONS = sorted({0, *(round(1.3**power) for power in range(62))})  # up to about ten million
_RANGES = [(0.05, 0.95), (-8.0, 8.0)]  # of synthetic outputs: like probabilities, and like logits
_BUILT_IN_METRIC = [0.0]
_DIFFERENCES = {
    "tasks": "other tasks (if they are drawn at random, seed them)",
    "loss": "another loss",
    "schedule": "another schedule",
    "validation": "other validation tasks or steps, which chose its best checkpoint",
    "metric": "another `metric` or `higher_is_better`, which chose its best checkpoint",
}


def recorded(saved: Checkpoint) -> dict[str, Fingerprint]:
    """Return a checkpoint's fingerprints. Format 1 has none, and was always validated with a built-in metric."""
    validated = any("validation" in row for row in saved.state["history"]["rows"])
    return ({"metric": _BUILT_IN_METRIC} if validated else {}) | saved.state.get("fingerprints", {})


def check_same(saved: Checkpoint, own: Mapping[str, Fingerprint]) -> None:
    """Refuse a checkpoint whose fingerprints differ from `own`. Those that only one side has are not compared."""
    theirs = recorded(saved)
    for name in (name for name in _DIFFERENCES if theirs.get(name) and own.get(name)):
        if not agree(theirs[name], own[name], LOSS_TOLERANCE if name in ("loss", "metric") else TOLERANCE):
            raise FewstepError(
                f"{saved.path.parent} was trained with {_DIFFERENCES[name]}. Use the same to resume, or choose another "
                f"folder for {option('out')}."
                + advice("", " To go on from its weights, call fewstep.load_weights first.")
            )


def agree(one: Fingerprint, other: Fingerprint, tolerance: float) -> bool:
    return len(one) == len(other) and all(
        a is b if a is None or b is None else math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-12)
        for a, b in zip(one, other, strict=True)
    )


def of_schedule(schedule: Schedule | None) -> Fingerprint:
    return _values([schedule], schedule or (lambda _: 1.0), _ITERATIONS)


def of_dataset(dataset: Any) -> Fingerprint:
    """Summarise all the tensors of a `TensorDataset`, and some items of any other data set."""
    with randomness.set_apart(torch.device("cpu")):
        indices = range(0, len(dataset), len(dataset) // SAMPLED_ITEMS | 1)
        try:
            parts = dataset.tensors if type(dataset) is TensorDataset else [dataset[index] for index in indices]
        except (LookupError, TypeError):  # its sampler gives keys of another kind
            parts = []
    numbers = [torch.as_tensor(part) for part in tree_leaves(parts) if isinstance(part, Tensor | int | float)]
    return _weighted_sums(numbers).tolist()


def of_tasks(episodes: Iterable[Episode], indices: Iterable[int] | None = None) -> list[float]:
    """Sum over the tasks, which `indices` number, so that the results of several processes can be added."""
    sums = torch.zeros(1 + 3 * len(Episode._fields), dtype=torch.float64, device="cpu")
    for index, episode in zip(indices or itertools.count(), episodes, strict=False):
        parts = [torch.ones(1, device="cpu"), *(_weighted_sums(tensors_in(part)) for part in episode)]
        sums += torch.cat(parts) * (2 + math.sin(index))
    return sums.tolist()


def of_metric(metric: CustomMetric | None, learner: Learner, episode: Episode, steps: int | None) -> Fingerprint:
    """Combine the metric's name, its direction, and its values on synthetic outputs for one task."""
    if metric is None:
        return _BUILT_IN_METRIC
    (outputs,) = learner.predict_queries(episode, [steps])

    def value(limits: tuple[float, float]) -> float | None:
        return metric.measure(_synthetic_outputs(outputs, limits), copy.deepcopy(episode)).value

    return [_hash(metric.name), metric.higher_is_better, *_values([metric.function], value, [*_RANGES, (8.0, -8.0)])]


class LossProbe:
    """Calls the loss on synthetic outputs. The parameters are synthetic too, since the loss may penalise them."""

    def __init__(self, learner: Learner, episode: Episode) -> None:
        self._learner, self._episode, self._outputs = learner, episode, None
        # A subclass may use its loss in a way of its own, and training will report any mistake.
        with contextlib.suppress(Exception), randomness.set_apart(episode.query_y.device), learner.testing_mode():
            if isinstance(learner, Classical):
                both: Any = learner.feature_extractor().with_output
                self._outputs = learner.run_model(learner.copy_tensors(), concatenate(episode[::2]), how=both)[0]
            else:
                ((self._outputs,),) = learner.score_each([episode], [0], Batch(1), lambda outputs, _: outputs)

    def fingerprint(self) -> Fingerprint:
        learner = self._learner
        tensors = {name: buffer.clone() for name, buffer in learner.named_buffers()}
        for name, weight in learner.named_parameters():  # frozen weights may be large, so they get one shared value
            constant = weight.new_ones(()).expand_as(weight)
            tensors[name] = _synthetic(weight, 0.1, 0.3) if weight.requires_grad else constant
        functions = [learner.loss, getattr(learner, "regularizer", None)]
        with randomness.set_apart(self._episode.query_y.device), torch.no_grad(), holding(learner, tensors):
            values = _values(functions, self._loss, _RANGES)
        own = vars(learner).values() if learner.is_overridden("meta_loss") else ()
        return [*values, *(float(value) for value in own if type(value) in (int, float))]

    def _loss(self, limits: tuple[float, float]) -> Tensor:
        given = _synthetic_outputs(self._outputs, limits)
        if isinstance(self._learner, Classical):
            return self._learner.loss_through(lambda *_: given, self._episode)
        return self._learner.compute_loss(given, self._episode.query_y)


def _values(owners: list[Any], function: Callable[[Any], Any], arguments: Sequence[Any]) -> Fingerprint:
    """Call `function` on each argument without changing `owners`. If that is impossible, use the owners' names."""
    try:
        with undoing(*owners):
            return [_attempt(function, argument) for argument in arguments]
    except UntraceableError:
        return [_hash(getattr(owner, "__name__", type(owner).__name__)) for owner in owners]


def _hash(name: str) -> int:
    return zlib.crc32(name.encode()) % 10_000  # small, because fingerprints are compared to a relative tolerance


def _synthetic_outputs(like: Any, limits: tuple[float, float]) -> Any:
    return tree_map_only(Tensor, lambda output: _synthetic(output, *limits), like)


def _synthetic(like: Tensor, low: float, high: float) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros_like(like)
    return (low + (high - low) * _spread(like.numel())).to(like.dtype).to(like.device).reshape(like.shape)


def _spread(count: int) -> Tensor:
    """Fingerprint from 0 to 1 with no short period."""
    return (torch.arange(1, count + 1, dtype=torch.float64, device="cpu") * 0.6180339887498949) % 1


def _weighted_sums(tensors: Sequence[Tensor]) -> Tensor:
    zero = torch.zeros(3, dtype=torch.float64, device="cpu")
    return sum((_sums(tensor) * (2 + math.sin(index)) for index, tensor in enumerate(tensors)), zero)


def _sums(tensor: Tensor) -> Tensor:
    """Return the size, and weighted sums of the positive and of the negative values, which cannot cancel."""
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
