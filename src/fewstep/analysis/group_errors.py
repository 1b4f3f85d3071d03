"""The errors of predictions for a table's groups, in the target's own units. Each group counts equally."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fewstep.data.tables.table_tasks import TableTasks
from fewstep.engine.predictions import CHUNK_TASKS, predictions
from fewstep.learners.base import Learner
from fewstep.learners.prior_learner import PriorLearner
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.intervals import ci95

COVERAGE = 0.9  # of the intervals that are checked


@dataclass(frozen=True, kw_only=True)
class Errors:
    """How far predictions were from the truth. What does not apply is None.

    Attributes:
        metric: "mse" or "accuracy".
        mean: of that metric, over the groups.
        ci95: half the width of the mean's 95% interval.
        rmse, mae: the root mean squared error and the mean absolute error.
        coverage: the share of targets inside their 90% interval.
        log_loss: the mean negative log probability of the true class.
        in_order: in a run's test, whether the known rows were each group's first, and not random ones.
    """

    metric: str
    mean: float
    ci95: float
    groups: int
    rows: int
    rmse: float | None = None
    mae: float | None = None
    coverage: float | None = None
    log_loss: float | None = None
    in_order: bool | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of_numbers(
        cls, predicted: Tensor, y: Tensor, group: Tensor, bounds: Sequence[Tensor] = (), **more: Any
    ) -> Self:
        squares, slack = _by_group((predicted - y).square(), group), 1e-9 * y.abs().max()
        if bounds:
            more["coverage"] = _by_group((bounds[0] - slack <= y) & (y <= bounds[1] + slack), group).mean().item()
        mae = _by_group((predicted - y).abs(), group).mean().item()
        return cls._of("mse", squares, len(y), rmse=squares.mean().sqrt().item(), mae=mae, **more)

    @classmethod
    def of_classes(cls, logits: Tensor, y: Tensor, group: Tensor, calibrated: bool = True, **more: Any) -> Self:
        if calibrated:
            more["log_loss"] = _by_group(F.cross_entropy(logits, y, reduction="none"), group).mean().item()
        return cls._of("accuracy", _by_group(logits.argmax(1) == y, group), len(y), **more)

    @classmethod
    def _of(cls, metric: str, scores: Tensor, rows: int, **more: Any) -> Self:
        return cls(
            metric=metric, mean=scores.mean().item(), ci95=ci95(scores.numpy()), groups=len(scores), rows=rows, **more
        )

    def record(self) -> dict[str, Any]:
        """What `--json` prints."""
        return finite_or_null(
            {name: value for name, value in dataclasses.asdict(self).items() if value not in (None, (), [])}
        )

    def figures(self) -> dict[str, str]:
        """The figures as text, by their headings."""
        forms = {
            "RMSE": (self.rmse, ".4g"),
            "MAE": (self.mae, ".4g"),
            f"inside the {COVERAGE:.0%} interval": (self.coverage, ".0%"),
            "accuracy": (self.mean if self.metric == "accuracy" else None, ".1%"),
            "log loss": (self.log_loss, ".3f"),
        }
        return {heading: format(value, form) for heading, (value, form) in forms.items() if value is not None}

    def __str__(self) -> str:
        figures = ", ".join(f"{heading} {text}" for heading, text in self.figures().items())
        return "\n".join(
            [f"On {self.rows:,} rows of {self.groups:,} group(s), each group counting equally: {figures}.", *self.notes]
        )


def use_of(in_order: bool | None) -> str:
    """What a test stands for."""
    return "predicting later rows" if in_order else "filling in rows among the known ones"


def errors_table(errors: Sequence[Errors], shots: int) -> list[list[str]]:
    header = ["known rows", "stands for", *errors[0].figures()]
    known = {True: f"the first {shots}", False: f"{shots} at random"}
    return [header, *([known[bool(each.in_order)], use_of(each.in_order), *each.figures().values()] for each in errors)]


def errors_on(learner: Learner, tasks: TableTasks, episodes: int, steps: int, scale: float | None) -> Errors:
    """Score a learner on held-out episodes, whose numeric targets were divided by `scale`."""
    chosen = list(itertools.islice(tasks, episodes))
    y = torch.cat([episode.query_y for episode in chosen]).flatten()
    group = (torch.arange(len(chosen)) % len(tasks.names)).repeat_interleave(tasks.queries)
    if scale is not None and isinstance(learner, PriorLearner):
        parts = [
            learner.intervals(chosen[at : at + CHUNK_TASKS], COVERAGE) for at in range(0, len(chosen), CHUNK_TASKS)
        ]
        low, mean, high = (scale * torch.cat(each).flatten().cpu() for each in zip(*parts, strict=True))
        return Errors.of_numbers(mean, scale * y, group, (low, high), in_order=tasks.in_order)
    found = predictions(learner, chosen, lambda some, batch: learner.predict_each(some, [steps], batch), True)
    outputs = [each[0].cpu().double() for each in found]
    if scale is not None:
        return Errors.of_numbers(scale * torch.cat(outputs)[:, 0], scale * y.double(), group, in_order=tasks.in_order)
    width = max(each.shape[1] for each in outputs)  # a head has an output for each of its own task's classes
    logits = torch.cat([F.pad(each, (0, width - each.shape[1]), value=-math.inf) for each in outputs])
    return Errors.of_classes(logits, y, group, isinstance(learner, PriorLearner), in_order=tasks.in_order)


def expected_errors(held_out: Sequence[Mapping[str, Any]], counts: Sequence[int]) -> list[dict[str, Any]]:
    """The errors to expect of groups with so many known rows, for each use that a run's held-out groups were tested on.

    They are interpolated in the logarithm of the number of rows. Past the most that was tested, they stay as there.
    """
    found = []
    for in_order in dict.fromkeys(row["in_order"] for row in held_out):
        rows = [row for row in held_out if row["in_order"] == in_order]
        places, wanted = np.log1p([row["rows"] for row in rows]), np.log1p(counts)
        means = {
            name: float(np.interp(wanted, places, [row[name] for row in rows]).mean())
            for name in ("mse", "accuracy", "log_loss")
            if name in rows[0]
        }
        groups = int(np.interp(wanted, places, [row["groups"] for row in rows]).min())
        found.append({"in_order": in_order, **means, "groups": groups, "most_rows": rows[-1]["rows"]})
    return found


def _by_group(values: Tensor, group: Tensor) -> Tensor:
    counts = torch.bincount(group)
    return (torch.bincount(group, values.double()) / counts)[counts > 0]
