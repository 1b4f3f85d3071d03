"""How far a learner's weights move in adapting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.learners.batch import Batch
from fewstep.learners.reptile import filter_weights
from fewstep.learners.stepping import SteppingLearner


@dataclass(frozen=True)
class Travel:
    """One value for each task."""

    distance: Tensor  # ‖θ′ − θ‖ over all parameters
    filter_normalized: Tensor  # over all but the vectors, with each filter's difference divided by its norm in θ


def travel(learner: SteppingLearner, episodes: Iterable[Episode], steps: int) -> Travel:
    start, rows = dict(learner.model.named_parameters()), []
    device = next(learner.parameters()).device
    with learner.testing_mode():
        scales = {name: filter_weights(weight) for name, weight in start.items() if weight.ndim >= 2}
        for episode in episodes:
            ((end,),) = learner.weights_after([episode.to(device)[:2]], [steps], Batch(1))
            squares = {name: (end[name] - weight).square() for name, weight in start.items()}
            plain = sum(square.sum().item() for square in squares.values())
            normalized = sum((squares[name] * scale).sum().item() for name, scale in scales.items())
            rows.append((math.sqrt(plain), math.sqrt(normalized)))
    return Travel(*torch.tensor(rows).T)
