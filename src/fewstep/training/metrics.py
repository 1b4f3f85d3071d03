"""What a task's predictions score. Accuracy is given only where the loss shows that they are scores of classes."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode
from fewstep.errors import FewstepError
from fewstep.learners.base import Learner, Loss
from fewstep.learners.losses import checked_loss


class ScaledMSE(nn.MSELoss):
    """For targets that were divided by `scale`. Training sees them so, and a score is in their own units."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale


class Measured(NamedTuple):
    """One task."""

    loss_name: str = "loss"
    loss: float | None = None
    right: int | None = None  # None where the predictions are not known to be scores of classes
    counted: int = 0  # the labels that the loss does not ignore


def measure(learner: Learner, predictions: Any, episode: Episode) -> Measured:
    """For the output of the user's own model."""
    targets, function = episode.query_y, learner.loss
    is_module = type(function) in (nn.MSELoss, ScaledMSE)  # a subclass may compute anything
    squared = function is F.mse_loss or (is_module and vars(function)["reduction"] == "mean")
    unit = function.scale**2 if isinstance(function, ScaledMSE) else 1
    measured = Measured("mse" if squared else "loss", unit * learner.compute_loss(predictions, targets).item())
    if (reading := _as_classes(function, predictions, targets)) is None:
        return measured
    return _counted(measured, predictions, targets, *reading)


def measure_head(learner: Learner, predictions: Tensor, episode: Episode) -> Measured:
    """For the output of a head, which is known to score classes or to regress, whatever the training loss was."""
    targets = episode.query_y
    if not episode.support_y.is_floating_point():
        if targets.is_floating_point() or targets.shape != predictions.shape[:1]:
            raise FewstepError(
                f"The support set has one class label for each example, and the queries' labels are {targets.dtype} "
                f"of shape {tuple(targets.shape)}. Give both in the same form."
            )
        counts = (targets >= 0) & (targets != getattr(learner.loss, "ignore_index", -1))
        return _counted(Measured(), predictions, targets, 1, counts)
    if learner.labels_are_global or learner.loss is F.cross_entropy:
        return Measured("mse", checked_loss(F.mse_loss, predictions, targets).item())
    return measure(learner, predictions, episode)


def agreed(tasks: list[Measured]) -> tuple[str, list[float]]:
    """One metric for all the tasks, and their values. A task whose every label is ignored has no accuracy."""
    if all(task.right is not None for task in tasks) and any(task.counted for task in tasks):
        return "accuracy", [task.right / task.counted for task in tasks if task.counted and task.right is not None]
    losses = [task.loss for task in tasks if task.loss is not None]
    if len(losses) < len(tasks):
        raise FewstepError("These tasks have no one score: some have no class label to predict. Evaluate them apart.")
    return tasks[0].loss_name, losses


def _counted(measured: Measured, predictions: Tensor, targets: Tensor, dimension: int, counts: Tensor) -> Measured:
    has_answer = ~predictions.isnan().any(dimension) & predictions.amax(dimension).isfinite()
    right = (predictions.argmax(dimension) == targets) & has_answer & counts
    return measured._replace(right=int(right.sum()), counted=int(counts.sum()))


def _as_classes(loss: Loss, predictions: Any, targets: Tensor) -> tuple[int, Tensor] | None:
    """The dimension of the classes and which labels count, if the loss treats the predictions as scores of classes.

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
    """None unless the loss takes this dimension for the classes."""
    classes = like.shape[dimension]

    def descent(labels: Tensor, offset: Tensor | float = 0.0) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            scores = ((torch.ones_like(like) + offset) / classes).requires_grad_()
            return -torch.autograd.grad(loss(scores, labels.clone()).sum(), scores)[0].movedim(dimension, -1)

    wanted = descent(targets)
    heeded, (best, places) = wanted.ne(0).any(-1), wanted.topk(2)
    is_label = (places[..., 0] == targets) & (best[..., 0] > best[..., 1].clamp_min(0))
    # If it lowers some rivals and not others, the others may not be classes of this task at all.
    spares_rivals = wanted.eq(0).any(-1) & wanted.lt(0).any(-1)
    if not (is_label & ~spares_rivals)[heeded].all():
        return None
    if heeded.all():
        return heeded
    offset = torch.arange(like.numel(), device=like.device).sin().view(like.shape).to(like.dtype) / 4
    if all(descent(targets, each).ne(0).any(-1).equal(heeded) for each in (offset, -offset)):
        return heeded
    # It picks examples by their scores, as hard mining does. Only a label that it never heeds is ignored.
    labels = [label for label in targets.unique().tolist() if 0 <= label < classes]
    labels = [label for label in labels if descent(torch.full_like(targets, label)).ne(0).any()]
    return torch.isin(targets, targets.new_tensor(labels))
