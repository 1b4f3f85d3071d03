"""The analyses of GAP's paper: what a preconditioner costs, what it adds, and how it moves."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.learners.batch import Batch
from fewstep.learners.maml import MAML
from fewstep.rules.base import Tensors
from fewstep.rules.gap import GAP
from fewstep.rules.unfolded import UnfoldedPreconditioner
from fewstep.training.evaluation import Score


@dataclass(frozen=True)
class Cost:
    iteration_seconds: float
    task_seconds: float  # in testing
    peak_bytes: int | None  # of the process in training, or of the GPU. None where the system does not say


@dataclass(frozen=True)
class Layer:
    """Measures of one weight's gradient G (r × n) and its P (r × r). A distance is a Frobenius norm divided by √r."""

    shape: tuple[int, int]
    row_cosine: dict[int, float]  # the mean |cos| between G's rows, over this many of its columns, drawn at random
    from_identity: float
    across_tasks: float  # between two tasks' P at the first step
    across_steps: list[float]  # of P at each step from the same task's at the first


@dataclass(frozen=True)
class Preconditioning:
    model_parameters: int
    parameters: int
    parameters_by_mode: dict[int, int]  # had the gradients been unfolded along each mode
    without: Score  # tested with plain steps
    layers: dict[str, Layer]


def preconditioning(learner: MAML, without: Score, episodes: Iterable[Episode], steps: int) -> Preconditioning:
    rule = learner.rule
    assert rule is not None
    by_mode, layers = {}, {}
    if isinstance(rule, UnfoldedPreconditioner) and rule.learned():
        weights = [learner.model.get_parameter(name) for name in rule.learned()]
        for mode in range(min(weight.ndim for weight in weights)):
            by_mode[mode + 1] = sum(min(w.shape[mode], w.numel() // w.shape[mode]) for w in weights)
        layers = _layers(learner, rule, episodes, max(steps, 1))
    counts = (sum(weight.numel() for weight in part.parameters()) for part in (learner.model, rule))
    return Preconditioning(next(counts), next(counts), by_mode, without, layers)


def row_cosines(matrix: Tensor, generator: torch.Generator) -> dict[int, float]:
    """Return the mean |cos| between nonzero rows, by the number of random columns that it is measured on."""
    order, found = torch.randperm(matrix.shape[1], generator=generator), {}
    for n in (*(2**power for power in range(1, (len(order) - 1).bit_length())), len(order)):
        part = matrix[:, order[:n]]
        rows = F.normalize(part[part.any(1)], eps=1e-300)
        found[n] = (rows @ rows.T).abs()[tuple(torch.triu_indices(len(rows), len(rows), 1))].mean().item()
    return found


def _layers(learner: MAML, rule: UnfoldedPreconditioner, episodes: Iterable[Episode], steps: int) -> dict[str, Layer]:
    diagonals, generator = rule.diagonals(), torch.Generator().manual_seed(0)
    rows: dict[str, list[Layer]] = {name: [] for name in diagonals}
    previous: Tensors = {}
    for episode in episodes:
        gradients = _gradients(learner, episode, list(diagonals), steps)
        for name, diagonal in diagonals.items():
            matrices = [rule.unfolded(each[name]).cpu().double().nan_to_num(0, 0, 0) for each in gradients]
            path = [_preconditioning_matrix(rule, matrix, diagonal.cpu().double()) for matrix in matrices]
            rows[name].append(
                Layer(
                    (matrices[0].shape[0], matrices[0].shape[1]),
                    row_cosines(next((matrix for matrix in matrices if matrix.any()), matrices[0]), generator),
                    _distance(path[0], torch.eye(len(diagonal))),
                    _distance(path[0], previous[name]) if name in previous else math.nan,
                    [_distance(each, path[0]) for each in path],
                )
            )
            previous[name] = path[0]
    return {name: _mean(of_tasks) for name, of_tasks in rows.items()}


def _gradients(learner: MAML, episode: Episode, names: list[str], steps: int) -> list[Tensors]:
    x, y = episode.to(next(learner.parameters()).device)[:2]
    with learner.testing_mode():
        path = learner.weights_after([(x, y)], range(steps), Batch(1))
        return [learner.inner_task(t, (x, y)).gradients({name: t[name] for name in names}) for (t,) in path]


def _preconditioning_matrix(rule: UnfoldedPreconditioner, gradient: Tensor, diagonal: Tensor) -> Tensor:
    """Return P as a matrix. In the null space of G, U is arbitrary and P has no effect, so P is the identity there."""
    if not isinstance(rule, GAP):
        return diagonal.diag().float()
    basis, values, _ = torch.linalg.svd(gradient, full_matrices=False)
    return ((basis * torch.where(values > 1e-5 * values[0], diagonal, 1.0)) @ basis.T).float()


def _distance(first: Tensor, second: Tensor) -> float:
    return (first - second).norm().item() / len(first) ** 0.5


def _mean(tasks: Sequence[Layer]) -> Layer:
    def mean(values: Sequence[Any]) -> Any:
        return torch.tensor(values).nanmean(0).tolist()

    return Layer(
        tasks[0].shape,
        {n: mean([task.row_cosine[n] for task in tasks]) for n in tasks[0].row_cosine},
        mean([task.from_identity for task in tasks]),
        mean([task.across_tasks for task in tasks]),
        mean([task.across_steps for task in tasks]),
    )
