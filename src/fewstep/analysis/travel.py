"""How far a learner's weights move in adapting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.learners.batch import Batch
from fewstep.learners.reptile import filter_weights
from fewstep.learners.stepping import SteppingLearner
from fewstep.learners.tuning import TuningLearner


@dataclass(frozen=True)
class Travel:
    """One value for each task."""

    distance: Tensor  # ‖θ′ − θ‖ over all parameters
    filter_normalized: Tensor  # over all but the vectors, with each filter's difference divided by its norm in θ


def travel(learner: SteppingLearner | TuningLearner, episodes: Iterable[Episode], steps: int) -> Travel:
    episodes, rows, device = list(episodes), [], next(learner.parameters()).device
    with learner.testing_mode():
        start = dict(learner.model.named_parameters())
        if isinstance(learner, TuningLearner):  # with its adapters folded in
            start = dict(_weights_after(learner, episodes[0].to(device), 0))
        scales = {name: filter_weights(weight) for name, weight in start.items() if weight.ndim >= 2}
        for episode in episodes:
            end = _weights_after(learner, episode.to(device), steps)
            squares = {name: (end[name] - weight).square() for name, weight in start.items()}
            plain = sum(square.sum().item() for square in squares.values())
            normalized = sum((squares[name] * scale).sum().item() for name, scale in scales.items())
            rows.append((math.sqrt(plain), math.sqrt(normalized)))
    return Travel(*torch.tensor(rows).T)


def _weights_after(learner: SteppingLearner | TuningLearner, episode: Episode, steps: int) -> dict[str, Any]:
    if isinstance(learner, TuningLearner):
        tuned = learner.adapt(episode.support_x, episode.support_y, steps=steps)
        return dict(tuned.get_submodule("model").named_parameters())
    ((end,),) = learner.weights_after([episode[:2]], [steps], Batch(1))
    return end
