"""Simple baselines on test tasks, which show whether meta-learning helps."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.analysis.mixed_model import MixedModel
from fewstep.analysis.uncertainty import Estimate, estimate
from fewstep.data.digests import digest_of
from fewstep.data.episode import Episode
from fewstep.data.groups import Groups
from fewstep.data.stream import TaskStream
from fewstep.data.tables.table_set import TableSet
from fewstep.data.tables.table_tasks import TableTasks
from fewstep.devices import exact_cudnn
from fewstep.engine.inference import fast_inference
from fewstep.heads import Prototypes
from fewstep.heads.balanced import centred, ridge
from fewstep.heads.choices import fit_default
from fewstep.heads.fitted import LinearMap

PENALTIES = tuple(10.0**power for power in range(-3, 6))
_MOST_MIXED_INPUTS = 500
Predict = Callable[[Episode], Tensor]


@dataclass(frozen=True)
class Baseline:
    name: str
    score: Estimate
    gain: Estimate  # the learner's gain in accuracy, or the logarithm of the baseline's MSE over the learner's
    wins: int  # the tasks on which the learner is better
    tasks: int

    @property
    def verdict(self) -> str:
        if self.tasks == 1:
            return "one task is too few to tell"
        if not self.gain.excludes_zero:
            return "too close to tell"
        return "meta-learning is better" if self.gain.mean > 0 else "the baseline is better"


def baseline_scores(
    groups: Groups, validation: TaskStream, test: TaskStream, tuning: int, episodes: int
) -> dict[str, list[float]]:
    """Score each baseline on each test episode. Penalties are chosen on the first `tuning` validation episodes."""
    tuning_episodes = list(_unscaled_episodes(groups, validation, tuning))
    numeric = tuning_episodes[0].support_y.is_floating_point()
    candidates: dict[str, list[Predict]] = {}
    if groups.by_task:
        candidates["support mean" if numeric else "commonest support class"] = [_constant]
    else:
        candidates["nearest class mean"] = [lambda e: centred(Prototypes(), e.support_x, e.support_y)(e.query_x)]
    candidates["ridge on the support set"] = [partial(_support_ridge, penalty) for penalty in PENALTIES]
    if groups.by_task:
        pooled = _ridge_path(*_rows(groups, np.concatenate(list(groups.rows_of("train").values()))))
        candidates["one pooled ridge model"] = [partial(_pooled, rule, False) for rule in pooled]
        if numeric:
            candidates["pooled, moved to the support mean"] = [partial(_pooled, rule, True) for rule in pooled]
            if groups.values.shape[1] <= _MOST_MIXED_INPUTS:
                candidates["linear mixed model"] = [partial(_mixed, model) for model in _mixed_models(groups)]
    best = min if numeric else max
    chosen = {
        name: best(each, key=lambda predict: sum(_score(predict, e) for e in tuning_episodes))
        for name, each in candidates.items()
    }
    rows = [
        [_score(predict, episode) for predict in chosen.values()]
        for episode in _unscaled_episodes(groups, test, episodes)
    ]
    return {name: list(values) for name, values in zip(chosen, zip(*rows, strict=True), strict=True)}


@torch.no_grad()
def frozen_accuracies(extractor: nn.Module, head: str, episodes: Iterable[Episode]) -> list[float]:
    """Score one of `ADAPT_HEADS` on a fixed extractor's features. An example that comes again is not embedded again."""
    known, device = dict[int, Tensor](), next(extractor.parameters()).device

    def features(x: Tensor) -> Tensor:
        keys = [digest_of(each.cpu().numpy().tobytes()) for each in x]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            with exact_cudnn(), fast_inference():
                known.update(zip((keys[row] for row in new), extractor(x[new].to(device)).cpu(), strict=True))
        return torch.stack([known[key] for key in keys])

    def accuracy(episode: Episode) -> float:
        fitted = fit_default(head, features(episode.support_x), episode.support_y.cpu())
        return float((fitted(features(episode.query_x)).values.argmax(1) == episode.query_y.cpu()).double().mean())

    return list(map(accuracy, episodes))


def against(metric: str, own: Sequence[float], name: str, theirs: Sequence[float]) -> Baseline:
    """Compare the learner with a baseline. Errors are compared as ratios, so that a few large ones do not dominate."""
    floor = 1e-6 * max(*own, *theirs) + 1e-300
    gains = np.subtract(own, theirs) if metric == "accuracy" else np.log(np.add(theirs, floor) / np.add(own, floor))
    return Baseline(name, estimate([theirs]), estimate([gains]), int((gains > 0).sum()), len(gains))


def _unscaled_episodes(table: Groups, tasks: TaskStream, count: int) -> Iterable[Episode]:
    """Return the same episodes as the learner gets, but with the table's unscaled targets."""
    if not isinstance(tasks, TableTasks):
        return itertools.islice(tasks, count)
    pairs: Iterator[tuple[np.ndarray, np.ndarray]] = map(tasks.rows, range(count))
    return (Episode(*_rows(table, support), *_rows(table, query)) for support, query in pairs)


def _rows(table: Groups, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    assert isinstance(table, TableSet)  # only a table has tasks that share their target
    x, y = torch.from_numpy(table.values[rows]), torch.from_numpy(table.answers[rows])
    return (x, y.long()) if table.schema.target_scale is None else (x.double(), y)


def _constant(episode: Episode) -> Tensor:
    y = episode.support_y
    mean = (y if y.is_floating_point() else F.one_hot(y).double()).mean(0)
    return mean.expand(len(episode.query_y), *mean.shape)


def _support_ridge(penalty: float, episode: Episode) -> Tensor:
    return ridge(penalty, episode.support_x, episode.support_y, balanced=False)(episode.query_x)


def _ridge_path(x: Tensor, y: Tensor) -> list[LinearMap]:
    """Fit ridge for each of `PENALTIES` from one Gram matrix, since categories can give thousands of inputs."""
    targets = y[:, None] if y.is_floating_point() else F.one_hot(y).double()
    centre, offset = x.double().mean(0), targets.mean(0)
    features, targets, dual = x - centre, targets - offset, len(x) < x.shape[1]
    gram, right = (features @ features.T, targets) if dual else (features.T @ features, features.T @ targets)
    diagonal, rules = gram.diagonal().clone(), []
    unit = float(diagonal.sum()) / len(x) or 1.0  # the mean squared norm, as in `ridge`
    for penalty in PENALTIES:
        gram.diagonal().copy_(diagonal + penalty * unit)
        solved = torch.cholesky_solve(right, torch.linalg.cholesky(gram))
        weight = features.T @ solved if dual else solved
        bias = offset - centre @ weight
        rules.append(LinearMap(weight.to(x), (bias[0] if y.is_floating_point() else bias).to(x)))
    return rules


def _mixed_models(table: Groups) -> list[MixedModel]:
    """With a random intercept, with a random slope too, and with several. Slopes go to time, or to what varies most."""
    assert isinstance(table, TableSet)
    rows, schema = list(table.rows_of("train").values()), table.schema
    x, y = _rows(table, np.concatenate(rows))
    numbers = [column.name for column in schema.columns if column.kind != "category"]
    within = torch.cat([part - part.mean(0) for part in x[:, : len(numbers)].split([len(each) for each in rows])])
    varying = [at for at in range(len(numbers)) if within[:, at].std() > 0.1]
    varying.sort(key=lambda at: (numbers[at] != schema.time, -abs(float(within[:, at] @ y))))
    group = torch.repeat_interleave(torch.tensor([len(each) for each in rows]))
    counts = sorted({min(count, len(varying)) for count in (0, 1, 5)})
    return [MixedModel.fit(x, y, group, varying[:count]) for count in counts]


def _mixed(model: MixedModel, episode: Episode) -> Tensor:
    return model.predict(episode.support_x, episode.support_y, episode.query_x)


def _pooled(rule: LinearMap, shifted: bool, episode: Episode) -> Tensor:
    return rule(episode.query_x) + ((episode.support_y - rule(episode.support_x)).mean() if shifted else 0)


def _score(predict: Predict, episode: Episode) -> float:
    outputs, y = predict(episode), episode.query_y
    return float((outputs - y).square().mean() if y.is_floating_point() else (outputs.argmax(1) == y).double().mean())
