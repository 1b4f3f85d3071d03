"""Measuring how the features of held-out classes cluster."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from fewstep import measures
from fewstep.learners.base import Learner

ROUNDS = 20
MAX_PAIRS = 1000
PICTURED_CLASSES = 5
_CHUNK = 256


@dataclass(frozen=True)
class Clustering:
    r_fc: float  # these two are on the scale of the paper's tables
    r_hv: float
    r_fc_formula: float  # over all the classes at once
    r_hv_formula: float  # from 0 to 1


@dataclass(frozen=True)
class Theorem:
    """The one-shot theorem's quantities, averaged over pairs of classes."""

    epsilon: float
    bound: float
    one_shot_accuracy: float
    pairs: int
    pairs_with_a_bound: int


@dataclass(frozen=True)
class Projection:
    points: Tensor  # (examples, 2)
    labels: Tensor


def features_of(learner: Learner, x: Tensor) -> Tensor:
    """Extract features in float64. Any batch statistics come from a fixed sample of `x`."""
    device, extractor = next(learner.parameters()).device, learner.feature_extractor()
    sample = x[torch.randperm(len(x), generator=_generator())[:_CHUNK]].to(device)
    with learner.testing_mode():
        tensors = learner.copy_tensors()
        statistics = learner.run_model(tensors, sample, how=extractor)[1]
        chunks = [
            learner.run_model(tensors, part.to(device), statistics, how=extractor)[0].cpu() for part in x.split(_CHUNK)
        ]
    return torch.cat(chunks).double()


def clustering(features: Tensor, labels: Tensor) -> Clustering:
    return Clustering(
        r_fc=measures.quadruple_fc(features, labels, rounds=ROUNDS).item(),
        r_hv=measures.quadruple_hv(features, labels, rounds=ROUNDS).item(),
        r_fc_formula=measures.r_fc(features, labels).item(),
        r_hv_formula=measures.mean_over_quadruples(measures.r_hv, features, labels, ROUNDS).item(),
    )


def theorem(features: Tensor, labels: Tensor) -> Theorem:
    classes = [features[labels == label] for label in labels.unique()]
    pairs = list(itertools.combinations(classes, 2))
    pairs = [pairs[index] for index in torch.randperm(len(pairs), generator=_generator())[:MAX_PAIRS]]
    epsilons = torch.stack([measures.epsilon(x, y) for x, y in pairs])
    bounds = measures.one_shot_bound(epsilons)
    accuracy = sum(nearest_neighbour_accuracy(x, y) + nearest_neighbour_accuracy(y, x) for x, y in pairs) / 2
    return Theorem(
        epsilons.mean().item(), bounds.mean().item(), accuracy / len(pairs), len(pairs), int((bounds > 0).sum())
    )


def nearest_neighbour_accuracy(own: Tensor, other: Tensor) -> float:
    """Return how often an example of `own` is nearer to another of `own` than to one of `other`."""
    count = len(own)
    to_own = torch.cdist(own, own)[~torch.eye(count, dtype=torch.bool)].view(count, count - 1)
    to_other = torch.cdist(own, other).sort(1).values
    nearer = torch.searchsorted(to_other, to_own) + torch.searchsorted(to_other, to_own, right=True)  # a tie is half
    return 1 - nearer.double().mean().item() / (2 * len(other))


def discriminant_plane(features: Tensor, labels: Tensor) -> Projection:
    """Project the first few classes onto a plane by linear discriminant analysis.

    The plane is fitted to half of the examples and shows the rest. With more features than examples, the fitted half
    would look separated under any labels.
    """
    classes = [features[labels == label] for label in labels.unique()[:PICTURED_CLASSES]]
    fitted, shown = [members[::2] for members in classes], [members[1::2] for members in classes]
    means = torch.stack([members.mean(0) for members in fitted])
    centre, within = means.mean(0), torch.cat([members - members.mean(0) for members in fitted])
    # The inverse of the covariance within classes, shrunk towards its mean variance, through the small Gram matrix.
    shrinkage = within.square().sum() / min(within.shape) + 1e-9 * (means - centre).square().sum() + 1e-30
    gram = within @ within.T + shrinkage * torch.eye(len(within), dtype=within.dtype)
    between = (means - centre).T
    whitened = between - within.T @ torch.linalg.solve(gram, within @ between)
    values, vectors = torch.linalg.eigh(between.T @ whitened)
    axes = whitened @ vectors[:, [-1, -2]] / values[[-1, -2]].clamp_min(1e-9 * values[-1] + 1e-30).sqrt()
    numbers = torch.cat([torch.full((len(members),), number) for number, members in enumerate(shown)])
    return Projection((torch.cat(shown) - centre) @ axes, numbers)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
