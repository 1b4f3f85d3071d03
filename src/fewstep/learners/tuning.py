"""Tuning a pretrained network's adapters on a support set, and meta-learning how to.

benchmarks/trials.csv has trials of the rates and the steps.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, Inputs, check_examples, checked
from fewstep.data.images.augmentation import random_views, shrink
from fewstep.data.labels import task_classes
from fewstep.devices import exact_cudnn, faster_dense_layers, mixed_precision
from fewstep.errors import check_count, check_rate
from fewstep.heads.choices import fit_default
from fewstep.learners.base import Learner, Scorer, Tensors, plain_settings
from fewstep.learners.batch import Batch
from fewstep.learners.features import Extractor
from fewstep.learners.functional import copy_with, holding, tensors_of
from fewstep.learners.predictor import HeadPredictor
from fewstep.learners.wrapping import attach_rule
from fewstep.models.adapters import Tunable
from fewstep.progress import Advance
from fewstep.rules.base import Preconditioner

Take = Callable[[Sequence[int]], Tensor]  # gives these rows of a support set, as the network takes them

_BATCH = 32
_FEWEST_VIEWS = 4  # of a class in a step, where there is room. A smaller class repeats its examples
_COSINE_SCALE = 10.0
_BETAS, _EPSILON = (0.9, 0.99), 1e-8
_SIDES = 56, 112  # images are tuned at five eighths of their side, within these pixels


class TuningLearner(Learner):
    """Adapts by steps on adapters beside a frozen network, and then fits a head to the network's features.

        θₖ₊₁ = θₖ − α·(1 − k/K)·r ⊙ P(Adam(∇L))        θ′ = θ₀ + (θ_K − θ₀)/2

    L is `prototype_loss` on a batch of the support set, whose images are random views at a smaller size. Going back
    halfway keeps most of the gain, and undoes the harm where the network was good already (Wortsman et al. 2022,
    "Robust fine-tuning of zero-shot models").

    Untrained, this is plain tuning. Training learns the start θ₀, a factor r for each weight's rate, and the
    preconditioner P. It treats Adam's directions as constants, so its cost is that of adapting.

    Args:
        model: it gets adapters of this `rank`, and is not copied.
        steps: K for up to 32 examples. More get more, in proportion to the square root of their number.
        lr: α. LayerNorm's weights take `norm_factor` times as much.
        head: the one of `ADAPT_HEADS` that is fitted last.
    """

    model: Tunable
    kept_share: Tensor

    def __init__(
        self,
        model: Tunable,
        steps: int = 15,
        lr: float = 2e-3,
        *,
        norm_factor: float = 3.0,
        rank: int = 8,
        rule: Preconditioner | None = None,
        head: str = "discriminant",
    ) -> None:
        check_count("steps", steps, minimum=0)
        check_rate("lr", lr)
        model.add_adapters(rank)
        super().__init__(model, F.cross_entropy, "running")
        self.steps, self._rate, self._norm_factor, self._head = steps, lr, norm_factor, head
        start = self._start()
        self.preconditioner = attach_rule(rule, model, list(start), None, steps, has_output_layer=False)
        like = next(iter(start.values()))
        self.lr = nn.Parameter(like.new_zeros(len(start)))  # log r. Optimisers give this name `preconditioner_lr`
        self.register_buffer("kept_share", like.new_tensor(0.5))

    def tuned(self, take: Take, members: Tensor, steps: int | None = None, advance: Advance | None = None) -> Tunable:
        """Return a copy of the network, with the tuned adapters folded in.

        `members` is (examples, classes), and true where an example has the class.
        """
        with self.testing_mode():
            weights = self._descend(take, members, steps, np.random.default_rng(0), advance)
            own = {name: nn.Parameter(each.clone(), requires_grad=False) for name, each in weights.items()}
            model = copy_with(self.model, tensors_of(self.model) | own)
            model.fold_adapters()
            return model

    def work(self, members: Tensor, steps: int | None = None) -> int:
        """How many examples the steps take in all."""
        return self._count(len(members), steps) * len(next(_batches(members, np.random.default_rng(0))))

    def adapt(self, support_x: Inputs, support_y: Tensor, *, steps: int | None = None) -> nn.Module:
        model, head = self._tuned_with_head(check_examples("support", support_x, support_y), support_y, steps)
        return HeadPredictor(model, tensors_of(model), {}, self.normalization, Extractor(), head)

    def score_each(
        self, episodes: Sequence[Episode], steps: Sequence[int | None], batch: Batch, scorer: Scorer
    ) -> list[list[Any]]:
        def score(episode: Episode, count: int | None) -> Any:
            model, head = self._tuned_with_head(episode.support_x, episode.support_y, count)
            with torch.no_grad(), exact_cudnn(), faster_dense_layers():
                return scorer(head(model(episode.query_x)).values, episode)

        return [[score(episode, count) for count in steps] for episode in episodes]

    def meta_loss(self, episode: Episode) -> Tensor:
        x, y, queries, truth = episode = checked(episode)
        if not torch.is_grad_enabled():
            return self._tested_loss(episode)
        assert isinstance(x, Tensor) and isinstance(queries, Tensor)
        members, random = F.one_hot(y).bool(), np.random.default_rng(int(torch.randint(2**62, ())))
        weights = self._descend(lambda rows: x[list(rows)], members, None, random, None)
        support, asked = (self._features(weights, _reduced(each)) for each in (x, queries))
        return F.cross_entropy(_COSINE_SCALE * asked @ F.normalize(members.T.to(support) @ support, dim=1).T, truth)

    def starting_points(self) -> Iterator[None]:
        """The frozen network and plain tuning, so that a run's best checkpoint is never worse in validation."""
        kept = self.kept_share.clone()
        try:
            self.kept_share.zero_()
            yield
        finally:
            self.kept_share.copy_(kept)
        yield

    def feature_extractor(self) -> Extractor:
        return Extractor()

    def count_classes(self, episode: Episode) -> int | None:
        return task_classes(episode.support_y, episode.query_y)

    def resume_settings(self) -> dict[str, object]:
        own = {"learner": "TuningLearner", "steps": self.steps, "inner_lr": self._rate}
        return own | plain_settings("preconditioner", self.preconditioner)

    def _start(self) -> Tensors:
        return {name: each for name, each in self.model.named_parameters() if name.startswith("adapters.")}

    def _count(self, examples: int, steps: int | None) -> int:
        wanted = (self.steps if steps is None else steps) * max(1, examples / _BATCH) ** 0.5
        return round(wanted) if self.kept_share else 0

    def _tuned_with_head(self, x: Any, y: Tensor, steps: int | None) -> tuple[Tunable, Any]:
        model = self.tuned(lambda rows: x[list(rows)], F.one_hot(y).bool(), steps)
        with torch.no_grad(), exact_cudnn(), faster_dense_layers():
            return model, fit_default(self._head, model(x).cpu(), y.cpu()).to(x.device)

    def _features(self, weights: Tensors, x: Tensor) -> Tensor:
        with holding(self.model, tensors_of(self.model) | weights), mixed_precision(x.device):
            features = self.model(x)
        return F.normalize(features.to(self.lr.dtype), dim=1)

    def _descend(
        self, take: Take, members: Tensor, steps: int | None, random: np.random.Generator, advance: Advance | None
    ) -> Tensors:
        """Return θ′, which is differentiable in what is learned if gradients are enabled."""
        weights = start = self._start()
        count, device, rule = self._count(len(members), steps), self.lr.device, self.preconditioner
        learned = rule.learned() if isinstance(rule, Preconditioner) else {}
        rates = [
            self._rate * factor * (self._norm_factor if name.endswith("offsets") else 1)
            for name, factor in zip(start, self.lr.exp(), strict=True)
        ]
        moments = {name: (torch.zeros_like(each), torch.zeros_like(each)) for name, each in start.items()}
        for step, rows in enumerate(itertools.islice(_batches(members.cpu(), random), count)):
            x = _reduced(take(rows).to(device))
            variables = {name: each.detach().requires_grad_() for name, each in weights.items()}
            with torch.enable_grad():
                features = self._features(variables, random_views(x, random) if x.ndim == 4 else x)
                loss = prototype_loss(features, members[rows].to(device))
            gradients = torch.autograd.grad(loss, list(variables.values()), materialize_grads=True)
            weights = dict(weights)
            for name, gradient, rate in zip(start, gradients, rates, strict=True):
                direction = _adam(*moments[name], gradient, step)
                if name in learned:
                    assert isinstance(rule, Preconditioner)
                    direction = rule.precondition(direction, learned[name], step)
                weights[name] = weights[name] - rate * (1 - step / count) * direction
            if advance:
                advance(len(rows))
        # A low-rank change is linear in `up`, so shortening `down` as well would leave less than the share.
        return {n: w if n.endswith("down") else start[n].lerp(w, self.kept_share) for n, w in weights.items()}


def prototype_loss(features: Tensor, members: Tensor) -> Tensor:
    """The cross-entropy of the scaled cosines between each example and the class means without it."""
    members = members[:, members.any(0)].to(features)
    others = members.T @ features - members[:, :, None] * features[:, None]  # (examples, classes, width)
    cosines = (features[:, None] * F.normalize(others, dim=2, eps=1e-3)).sum(2)
    return F.cross_entropy(_COSINE_SCALE * cosines, F.normalize(members, p=1, dim=1))


def _batches(members: Tensor, random: np.random.Generator) -> Iterator[list[int]]:
    """Rows for each step, without end. Each class that takes part has equally many, and at least two."""
    classes = [rows for column in members.T if len(rows := column.nonzero()[:, 0].numpy())]
    ways = min(len(classes), _BATCH // 2)
    size = min(_BATCH // ways, max(_FEWEST_VIEWS, *map(len, classes)))
    turns = [itertools.cycle(random.permutation(rows).tolist()) for rows in classes]
    while True:
        yield [row for at in random.choice(len(classes), ways, False) for row in itertools.islice(turns[at], size)]


def _adam(mean: Tensor, square: Tensor, gradient: Tensor, step: int) -> Tensor:
    """Update Adam's moments in place, and return its direction."""
    mean.lerp_(gradient, 1 - _BETAS[0])
    square.lerp_(gradient.square(), 1 - _BETAS[1])
    return mean / (1 - _BETAS[0] ** (step + 1)) / ((square / (1 - _BETAS[1] ** (step + 1))).sqrt() + _EPSILON)


def _reduced(x: Tensor) -> Tensor:
    return shrink(x, min(x.shape[-1], max(_SIDES[0], min(5 * x.shape[-1] // 8, _SIDES[1])))) if x.ndim == 4 else x
