"""Reptile, and weight clustering."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, Inputs, checked, take_examples
from fewstep.data.labels import interleaved
from fewstep.devices import to_float64
from fewstep.errors import FewstepError, check_count, check_rate
from fewstep.learners.base import Loss, Tensors
from fewstep.learners.batch import Batch
from fewstep.learners.functional import batch_norms, evaluating, tensors_of
from fewstep.learners.kernels import differentiable_kernels
from fewstep.learners.normalization import Normalization
from fewstep.learners.stepping import AdaptationData, SteppingLearner
from fewstep.learners.wrapping import adapted_names, check_same_shape
from fewstep.models.mlp import MLP

_BETA2, _EPSILON = 0.999, 1e-8


class _TaskState(NamedTuple):
    """One task's model while it is fine-tuned."""

    tensors: Tensors
    squares: Sequence[Tensor]  # Adam's second moments


class Reptile(SteppingLearner):
    """Fine-tune a copy of the model on each task's support set, and move towards the mean of the copies.

        θ ← θ + γ·mean(θᵢ − θ)

    The gradient of `meta_loss` is θ − θᵢ, so this is SGD at the rate γ, which `Trainer` takes by default. Its value is
    the query loss, which is reported and not trained on. The inner optimiser is Adam with β₁ = 0. Each task takes a
    copy of its state, and a training update leaves their mean in the learner's buffers, so the order of the tasks does
    not matter.

    Weight clustering adds c·d(θᵢ, θ̄)² to each inner loss in training, where θ̄ is the mean of the batch's current
    weights. The paper has no code, so these choices are ours: θ̄ is constant in the gradient, each filter's or row's
    difference is divided by its norm in θ̄, and vectors are left out.

    Args:
        model: maps examples to predictions. It is used as it is, not copied.
        loss: maps (predictions, targets) to one number.
        steps: how many inner steps to take.
        lr: the inner rate.
        inner_batch: support examples per inner step. They are taken in turn, with the classes interleaved, so adapting
            is deterministic. Keep it at least the number of classes.
        clustering: c. With 0, or with one task in a batch, this is plain Reptile.
        normalization: as for `MAML`.

    References: Nichol et al. 2018, "On First-Order Meta-Learning Algorithms"; Goldblum et al. 2020.
    """

    default_optimizer = "sgd", 1.0
    default_clip = None  # its gradient is a distance to travel
    tasks_interact = True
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
        self.compiles_by_default = type(model) is MLP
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
        self.check_model()
        if not torch.is_grad_enabled():
            return torch.stack([self._tested_loss(checked(each)) for each in episodes]).mean()
        return self._interacting_loss(episodes, Batch(len(episodes))) / len(episodes)

    def check_model(self) -> None:
        super().check_model()
        for name, square in zip(self._adapted, self.adam_squares.buffers(), strict=True):
            check_same_shape(self.model, name, square.shape)

    def batch_loss(self, episodes: Sequence[Episode], batch: Batch) -> Tensor:
        if not self.is_overridden("meta_loss"):
            return self._interacting_loss(episodes, batch)
        if batch.size > len(episodes):
            raise FewstepError("Reptile with a meta_loss of your own needs the whole batch. Train in one process.")
        return self.meta_loss(*episodes) * len(episodes)

    def _interacting_loss(self, episodes: Sequence[Episode], batch: Batch) -> Tensor:
        episodes = [checked(episode) for episode in episodes]
        if self.clustering and batch.size == 1:
            warnings.warn(
                "Weight clustering does nothing on one task. Raise the batch size, or call meta_loss(*episodes).",
                stacklevel=1,
            )
        with torch.no_grad(), evaluating(batch_norms(self.model)), differentiable_kernels(self.model):
            walk = self._fine_tune([episode[:2] for episode in episodes], batch, bool(self.clustering))
            copies = next(itertools.islice(walk, self.steps, None))
            losses = batch.each(self._query_loss, [(c.tensors, e) for c, e in zip(copies, episodes, strict=True)])
            own = tensors_of(self.model)
            shift = {name: sum(own[name] - copy.tensors[name] for copy in copies) for name in self._adapted}
            if self.training:
                self._store_mean_state(copies, batch)
        zero_with_gradient = sum(((own[name] - own[name].detach()) * shift[name]).sum() for name in self._adapted)
        return torch.as_tensor(sum(losses) + zero_with_gradient)

    def resume_settings(self) -> dict[str, object]:
        own = {"steps": self.steps, "inner_lr": self.lr, "inner_batch": self.inner_batch, "clustering": self.clustering}
        return {"learner": "Reptile", "normalization": self.normalization, **own}

    def _walk(self, supports: Sequence[AdaptationData], batch: Batch) -> Iterator[list[Tensors]]:
        return ([copy.tensors for copy in copies] for copies in self._fine_tune(supports, batch, clustered=False))

    def _fine_tune(
        self, supports: Sequence[AdaptationData], batch: Batch, clustered: bool
    ) -> Iterator[list[_TaskState]]:
        """The tasks' copies after 0, 1, 2, … steps."""
        copies = [_TaskState(self.copy_tensors(), list(self.adam_squares.buffers())) for _ in supports]
        examples = [_batches(x, y, self.inner_batch) for x, y in supports]
        for step in itertools.count(1):
            yield copies
            debias = (1 - _BETA2 ** to_float64(self.adam_steps + step)).rsqrt()
            centre = self._centre(copies, batch) if clustered else {}
            rows = [(copy, *next(some), debias, centre) for copy, some in zip(copies, examples, strict=True)]
            copies = batch.each(self._step, rows)

    def _centre(self, copies: Sequence[_TaskState], batch: Batch) -> Tensors:
        """Return θ̄, the mean of the tasks' weights, for those with at least two dimensions."""
        own = tensors_of(self.model)
        names = [name for name in self._adapted if own[name].ndim >= 2]
        sums = [sum((copy.tensors[name] for copy in copies), torch.zeros_like(own[name])) for name in names]
        return {name: total / batch.size for name, total in zip(names, batch.total(sums), strict=True)}

    def _step(self, copy: _TaskState, x: Inputs, y: Tensor, debias: Tensor, centre: Tensors) -> _TaskState:
        weights = {name: copy.tensors[name].detach().requires_grad_() for name in self._adapted}
        with torch.enable_grad():
            loss = self._support_loss(copy.tensors | weights, x, y, fused=True)
        if not loss.requires_grad:  # this task's examples reach none of the weights
            return copy
        own = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        tensors, squares = dict(copy.tensors), []
        for name, gradient, square in zip(weights, own, copy.squares, strict=True):
            if name in centre:  # the gradient of c·d(θᵢ, θ̄)²
                gradient = gradient + (tensors[name] - centre[name]) * (
                    2 * self.clustering * filter_weights(centre[name])
                )
            squares.append(torch.addcmul(square * _BETA2, gradient, gradient, value=1 - _BETA2))
            root = squares[-1].sqrt() * debias.to(gradient.dtype) + _EPSILON
            tensors[name] = torch.addcdiv(tensors[name], gradient, root, value=-self.lr)
        return _TaskState(tensors, squares)

    def _store_mean_state(self, copies: Sequence[_TaskState], batch: Batch) -> None:
        self.adam_steps.add_(self.steps)
        kept = list(self.adam_squares.buffers())
        sums = [sum((copy.squares[index] for copy in copies), torch.zeros_like(old)) for index, old in enumerate(kept)]
        for old, total in zip(kept, batch.total(sums), strict=True):
            old.copy_(total / batch.size)
        for name, buffer in self.model.named_buffers() if copies else ():  # such as spectral norm's
            buffer.copy_(copies[0].tensors[name])


def filter_weights(weight: Tensor) -> Tensor:
    """1/‖filter‖² for each output filter or row, and 0 for one that is all zero."""
    squared = weight.square().sum(list(range(1, weight.ndim)), keepdim=True)
    return torch.where(squared == 0, 0, 1 / squared)


def _batches(x: Inputs, y: Tensor, size: int) -> Iterator[AdaptationData]:
    """Cycle through the support set in batches of `size`, with the classes interleaved."""
    if len(y) <= size:
        yield from itertools.repeat((x, y))
    places = torch.arange(size, device=y.device)
    order = interleaved(y) if y.ndim == 1 and not y.is_floating_point() else torch.arange(len(y), device=y.device)
    for start in itertools.count(0, size):
        rows = order[(start + places) % len(y)]
        yield take_examples(x, rows), y[rows]
