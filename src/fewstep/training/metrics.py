"""Measuring one task's predictions. Accuracy is given only where the loss shows that they are scores of classes."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode
from fewstep.errors import FewstepError
from fewstep.learners.base import Learner, Loss
from fewstep.learners.losses import checked_loss

MetricFunction = Callable[[Any, Tensor], SupportsFloat]

HIGHER_IS_BETTER = {"accuracy": True, "return": True, "mse": False, "loss": False}  # the built-in metrics


class ScaledMSE(nn.MSELoss):
    """The loss for targets that were divided by `scale`. Scores are reported in the targets' original units."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale


class Measured(NamedTuple):
    """What was measured on one task."""

    name: str = "loss"  # of `value`
    value: float | None = None
    right: int | None = None  # None where the predictions are not known to be scores of classes
    counted: int = 0  # the labels that the loss does not ignore


class CustomMetric(NamedTuple):
    """A user's metric, with its direction if that was given."""

    function: MetricFunction
    higher_is_better: bool | None

    @property
    def name(self) -> str:
        """The function's name. It is never a built-in metric's, which would imply a direction and a unit."""
        function = getattr(self.function, "func", self.function)  # looks inside a functools.partial
        name = getattr(function, "__name__", type(function).__name__)
        return "metric" if name == "<lambda>" else f"custom {name}" if name in HIGHER_IS_BETTER else name

    def measure(self, outputs: Any, episode: Episode) -> Measured:
        """Call the function on one task's query outputs and targets."""
        with torch.no_grad():
            value = self.function(outputs, episode.query_y)
        try:
            return Measured(self.name, float(value))
        except (TypeError, ValueError, RuntimeError):
            found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise FewstepError(f"`metric` must return one number for each task, not {found}.") from None


def custom_metric(function: MetricFunction | None, higher_is_better: bool | None) -> CustomMetric | None:
    """Check the `metric` and `higher_is_better` arguments, and combine them."""
    if higher_is_better is not None and not isinstance(higher_is_better, bool):
        raise FewstepError(f"`higher_is_better` must be True or False, not {higher_is_better!r}.")
    if function is None:
        if higher_is_better is not None:
            raise FewstepError("`higher_is_better` describes a `metric` of your own. Give both, or neither.")
        return None
    if not callable(function):
        raise FewstepError(f"`metric` must be a function from (outputs, targets) to a number, not {function!r}.")
    return CustomMetric(function, higher_is_better)


def measure(learner: Learner, predictions: Any, episode: Episode) -> Measured:
    """Measure the output of the user's own model."""
    targets, function = episode.query_y, learner.loss
    is_module = type(function) in (nn.MSELoss, ScaledMSE)  # a subclass may compute anything
    squared = function is F.mse_loss or (is_module and vars(function)["reduction"] == "mean")
    unit = function.scale**2 if isinstance(function, ScaledMSE) else 1
    measured = Measured("mse" if squared else "loss", unit * learner.compute_loss(predictions, targets).item())
    if (reading := _as_classes(function, predictions, targets)) is None:
        return measured
    return _count_right(measured, predictions, targets, *reading)


def measure_head(learner: Learner, predictions: Tensor, episode: Episode) -> Measured:
    """Measure the output of a head, which scores classes or regresses whatever the training loss was."""
    targets = episode.query_y
    if not episode.support_y.is_floating_point():
        if targets.is_floating_point() or targets.shape != predictions.shape[:1]:
            raise FewstepError(
                f"The support set has one class label for each example, and the queries' labels are {targets.dtype} "
                f"of shape {tuple(targets.shape)}. Give both in the same form."
            )
        counts = (targets >= 0) & (targets != getattr(learner.loss, "ignore_index", -1))
        return _count_right(Measured(), predictions, targets, 1, counts)
    if learner.labels_are_global or learner.loss is F.cross_entropy:
        return Measured("mse", checked_loss(F.mse_loss, predictions, targets).item())
    return measure(learner, predictions, episode)


def common_metric(tasks: list[Measured]) -> tuple[str, list[float]]:
    """Choose one metric for all the tasks, and list their values. A task with only ignored labels has no accuracy."""
    if all(task.right is not None for task in tasks) and any(task.counted for task in tasks):
        return "accuracy", [task.right / task.counted for task in tasks if task.counted and task.right is not None]
    values = [task.value for task in tasks if task.value is not None]
    if len(values) < len(tasks):
        raise FewstepError("These tasks have no one score: some have no class label to predict. Evaluate them apart.")
    return tasks[0].name, values


def _count_right(measured: Measured, predictions: Tensor, targets: Tensor, dimension: int, counts: Tensor) -> Measured:
    has_answer = ~predictions.isnan().any(dimension) & predictions.amax(dimension).isfinite()
    right = (predictions.argmax(dimension) == targets) & has_answer & counts
    return measured._replace(right=int(right.sum()), counted=int(counts.sum()))


def _as_classes(loss: Loss, predictions: Any, targets: Tensor) -> tuple[int, Tensor] | None:
    """Find the dimension of the classes and the labels that count, if the loss takes predictions for class scores.

    It does if, where all scores are equal, it wants each label's own score raised more than any other.
    """
    if not isinstance(predictions, Tensor) or targets.is_floating_point() or not predictions.is_floating_point():
        return None
    if loss is F.cross_entropy or type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss):
        counts, weight = targets != getattr(loss, "ignore_index", -100), getattr(loss, "weight", None)
        return 1, counts if weight is None else counts & (weight[(targets * counts).long()] != 0)
    shape, readings = predictions.shape, []
    for dimension in range(1, len(shape)):
        if shape[dimension] > 1 and (*shape[:dimension], *shape[dimension + 1 :]) == targets.shape:
            with contextlib.suppress(RuntimeError, ValueError, IndexError):  # it has no derivative there
                if (counts := _labels_that_count(loss, predictions, targets, dimension)) is not None:
                    readings.append((dimension, counts))
    return readings[0] if len(readings) == 1 or (readings and not readings[0][1].any()) else None


def _labels_that_count(loss: Loss, like: Tensor, targets: Tensor, dimension: int) -> Tensor | None:
    """Return which labels the loss uses, or None if it does not take this dimension for the classes."""
    classes = like.shape[dimension]

    def descent(labels: Tensor, offset: Tensor | float = 0.0) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            scores = ((torch.ones_like(like) + offset) / classes).requires_grad_()
            return -torch.autograd.grad(loss(scores, labels.clone()).sum(), scores)[0].movedim(dimension, -1)

    wanted = descent(targets)
    used, (best, places) = wanted.ne(0).any(-1), wanted.topk(2)
    is_label = (places[..., 0] == targets) & (best[..., 0] > best[..., 1].clamp_min(0))
    # If it lowers only some of the wrong classes, the rest may not be classes of this task at all.
    spares_others = wanted.eq(0).any(-1) & wanted.lt(0).any(-1)
    if not (is_label & ~spares_others)[used].all():
        return None
    if used.all():
        return used
    offset = torch.arange(like.numel(), device=like.device).sin().view(like.shape).to(like.dtype) / 4
    if all(descent(targets, each).ne(0).any(-1).equal(used) for each in (offset, -offset)):
        return used
    # It picks examples by their scores, as hard mining does. Only a label that it never uses is ignored.
    labels = [label for label in targets.unique().tolist() if 0 <= label < classes]
    labels = [label for label in labels if descent(torch.full_like(targets, label)).ne(0).any()]
    return torch.isin(targets, targets.new_tensor(labels))
