"""Reptile, and weight clustering."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, checked
from fewstep.data.labels import interleaved
from fewstep.errors import check_count, check_rate
from fewstep.learners.base import Loss, Tensors
from fewstep.learners.functional import batch_norms, evaluating, tensors_of
from fewstep.learners.kernels import differentiable_kernels
from fewstep.learners.normalization import Normalization
from fewstep.learners.stepping import SteppingLearner
from fewstep.learners.wrapping import adapted_names

_BETA2, _EPSILON = 0.999, 1e-8


@dataclass
class _Copy:
    """One task's model while it is fine-tuned."""

    tensors: Tensors
    squares: Sequence[Tensor]  # Adam's second moments
    batches: Iterator[tuple[Tensor, Tensor]]


class Reptile(SteppingLearner):
    """Fine-tune a copy of the model on each task's support set, and move towards the mean of the copies.

        θ ← θ + γ·mean(θᵢ − θ)

    The gradient of `meta_loss` is θ − θᵢ, so this is SGD at the rate γ, which `Trainer` takes by default. Its value is
    the query loss, which is reported and not trained on. The inner optimiser is Adam with β₁ = 0. Each task takes a
    copy of its state, and a training update leaves their mean in the learner's buffers.

    Weight clustering adds c·d(θᵢ, θ̄)² to each inner loss in training, where θ̄ is the mean of the batch's current
    weights. The paper has no code, so these choices are ours: θ̄ is constant in the gradient, each filter's or row's
    difference is divided by its norm in θ̄, and vectors are left out.

    Args:
        model: maps one tensor of examples to predictions. It is used as it is, not copied.
        loss: maps (predictions, targets) to one number.
        steps: how many inner steps to take.
        lr: the inner rate.
        inner_batch: support examples per inner step. They are taken in turn, with the classes interleaved.
        clustering: c. With 0, or with one task in a batch, this is plain Reptile.
        normalization: as for `MAML`.

    References: Nichol et al. 2018, "On First-Order Meta-Learning Algorithms"; Goldblum et al. 2020.
    """

    _outer = "sgd", 1.0
    _tasks_interact = True
    adam_steps: Tensor

    def __init__(
        self,
        model: nn.Module,
        loss: Loss = F.cross_entropy,
        steps: int = 5,
        lr: float = 1e-3,
        *,
        inner_batch: int = 10,
        clustering: float = 0.0,
        normalization: Normalization = "support",
    ) -> None:
        super().__init__(model, loss, steps, lr, normalization)
        check_count("inner_batch", inner_batch)
        check_rate("clustering", clustering)
        self.inner_batch = int(inner_batch)
        self.clustering = float(clustering)
        self._adapted = adapted_names(model, None)
        self.register_buffer("adam_steps", torch.zeros((), dtype=torch.int64, device=next(model.parameters()).device))
        self.adam_squares = nn.Module()
        for index, name in enumerate(self._adapted):
            self.adam_squares.register_buffer(str(index), torch.zeros_like(model.get_parameter(name)))

    def meta_loss(self, episode: Episode, *others: Episode) -> Tensor:
        """The mean over one or more tasks, which run in lockstep. Weight clustering needs a whole batch in one call."""
        episodes = [episode, *others]
        if not torch.is_grad_enabled():
            losses = [self._loss(self._predictions(each, [None])[0], checked(each).query_y) for each in episodes]
            return torch.stack(losses).mean()
        return self._batch_loss(episodes) / len(episodes)

    def _batch_loss(self, episodes: Sequence[Episode]) -> Tensor:
        episodes = [checked(episode) for episode in episodes]
        if self.clustering and len(episodes) == 1:
            warnings.warn(
                "Weight clustering does nothing on one task. Raise the batch size, or call meta_loss(*episodes).",
                stacklevel=1,
            )
        with torch.no_grad(), evaluating(batch_norms(self.model)), differentiable_kernels(self.model):
            copies = [self._copy(episode.support_x, episode.support_y) for episode in episodes]
            for step in range(self.steps):
                for copy, pull in zip(copies, self._pulls(copies), strict=True):
                    self._step(copy, step, pull)
            losses = [
                self._loss(self._predict(copy.tensors, support_x, query_x), query_y)
                for copy, (support_x, _, query_x, query_y) in zip(copies, episodes, strict=True)
            ]
            own = tensors_of(self.model)
            travel = {name: sum(own[name] - copy.tensors[name] for copy in copies) for name in self._adapted}
            if self.training:
                self._keep_state(copies)
        zero_with_gradient = sum(((own[name] - own[name].detach()) * travel[name]).sum() for name in self._adapted)
        return torch.stack(losses).sum() + zero_with_gradient

    def _settings(self) -> dict[str, object]:
        own = {"steps": self.steps, "inner_lr": self.lr, "inner_batch": self.inner_batch, "clustering": self.clustering}
        return {"learner": "Reptile", "normalization": self.normalization, **own}

    def _walk(self, x: Tensor, y: Tensor) -> Iterator[Tensors]:
        copy = self._copy(x, y)
        for step in itertools.count():
            yield copy.tensors
            self._step(copy, step, {})

    def _copy(self, x: Tensor, y: Tensor) -> _Copy:
        return _Copy(self._scratch(), list(self.adam_squares.buffers()), _batches(x, y, self.inner_batch))

    def _pulls(self, copies: Sequence[_Copy]) -> list[Tensors]:
        """For each copy, the gradient of c·d(θᵢ, θ̄)²."""
        pulls: list[Tensors] = [{} for _ in copies]
        for name in self._adapted if self.clustering else ():
            if copies[0].tensors[name].ndim >= 2:
                weights = torch.stack([copy.tensors[name] for copy in copies])
                centre = weights.mean(0)
                gradients = (weights - centre) * (2 * self.clustering * filter_weights(centre))
                for pull, gradient in zip(pulls, gradients, strict=True):
                    pull[name] = gradient
        return pulls

    def _step(self, copy: _Copy, step: int, pull: Tensors) -> None:
        x, y = next(copy.batches)
        weights = {name: copy.tensors[name].detach().requires_grad_() for name in self._adapted}
        with torch.enable_grad():
            loss = self._loss(self._run(copy.tensors | weights, x, fused=True)[0], y)
        if not loss.requires_grad:  # this task's examples reach none of the weights
            return
        own = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        gradients = [g + pull[name] if name in pull else g for name, g in zip(weights, own, strict=True)]
        decayed = torch._foreach_mul(list(copy.squares), _BETA2)
        copy.squares = torch._foreach_addcmul(decayed, gradients, gradients, 1 - _BETA2)
        debias = (1 - _BETA2 ** (self.adam_steps + step + 1).double()).rsqrt().to(gradients[0].dtype)
        roots = torch._foreach_add(torch._foreach_mul(torch._foreach_sqrt(copy.squares), debias), _EPSILON)
        stepped = torch._foreach_addcdiv([copy.tensors[name] for name in weights], gradients, roots, -self.lr)
        copy.tensors = copy.tensors | dict(zip(weights, stepped, strict=True))

    def _keep_state(self, copies: Sequence[_Copy]) -> None:
        self.adam_steps.add_(self.steps)
        for index, kept in enumerate(self.adam_squares.buffers()):
            kept.copy_(torch.stack([copy.squares[index] for copy in copies]).mean(0))
        for name, buffer in self.model.named_buffers():  # such as spectral norm's, which a forward pass updates
            buffer.copy_(copies[0].tensors[name])


def filter_weights(weight: Tensor) -> Tensor:
    """1/‖filter‖² for each output filter or row, and 0 for one that is all zero."""
    squared = weight.square().sum(list(range(1, weight.ndim)), keepdim=True)
    return torch.where(squared == 0, 0, 1 / squared)


def _batches(x: Tensor, y: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    if len(x) <= size:
        yield from itertools.repeat((x, y))
    places = torch.arange(size, device=y.device)
    order = interleaved(y) if y.ndim == 1 and not y.is_floating_point() else torch.arange(len(y), device=y.device)
    for start in itertools.count(0, size):
        rows = order[(start + places) % len(x)]
        yield x[rows], y[rows]
