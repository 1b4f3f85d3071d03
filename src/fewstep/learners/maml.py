"""The one inner loop."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, checked
from fewstep.learners.base import Loss, Tensors, plain_settings
from fewstep.learners.batch import Batch
from fewstep.learners.functional import batch_norms, evaluating, tensors_of
from fewstep.learners.kernels import differentiable_kernels
from fewstep.learners.normalization import Normalization
from fewstep.learners.selection import Patterns
from fewstep.learners.stepping import SteppingLearner, Support
from fewstep.learners.wrapping import adapted_names, attach
from fewstep.preconditioners.base import Preconditioner


class MAML(SteppingLearner):
    """Adapt any module by a few gradient steps on the support set, and meta-learn where those steps start.

        θ₀ = θ        θₖ₊₁ = θₖ − α·P(∇ L_support(θₖ))

    Args:
        model: maps one tensor of examples to predictions. It is used as it is, not copied.
        loss: maps (predictions, targets) to one number.
        steps: how many inner steps to take.
        lr: the inner rate α.
        preconditioner: P. None is plain MAML.
        first_order: treat the inner gradients as constants. P's own parameters still get a gradient.
        normalization: where BatchNorm takes its statistics from. "support": the support set, for queries too.
            "transductive": each batch's own. "running": those stored in the model, which stay as they are.
        adapted: name patterns for the parameters that the inner loop changes. By default, all that are not frozen.
        preconditioned: name patterns for the adapted parameters that P acts on. By default P decides.

    Example:
        >>> learner = MAML(nn.Linear(1, 1), loss=F.mse_loss, steps=50, lr=0.2)
        >>> x = torch.tensor([[-1.0], [1.0]])
        >>> round(learner.adapt(x, 3 * x)(torch.tensor([[2.0]])).item(), 3)
        6.0

    Reference: Finn et al. 2017, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks".
    """

    _compiles_by_default = True

    def __init__(
        self,
        model: nn.Module,
        loss: Loss = F.cross_entropy,
        steps: int = 5,
        lr: float = 0.01,
        *,
        preconditioner: Preconditioner | None = None,
        first_order: bool = False,
        normalization: Normalization = "support",
        adapted: Patterns | None = None,
        preconditioned: Patterns | None = None,
    ) -> None:
        super().__init__(model, loss, steps, lr, normalization)
        self.first_order = bool(first_order)
        self._adapted = adapted_names(model, adapted)
        self.preconditioner = attach(preconditioner, model, self._adapted, preconditioned)

    def extra_repr(self) -> str:
        return f"steps={self.steps}, lr={self.lr}, first_order={self.first_order}, normalization={self.normalization!r}"

    def meta_loss(self, episode: Episode) -> Tensor:
        episode = checked(episode)
        if not torch.is_grad_enabled():
            return self._loss(self._predictions(episode, [None])[0], episode.query_y)
        with self._training():
            state = self._begin(episode)
            for step in range(self.steps):
                state = self._advance(episode, state, step)
            return self._end(episode, state)

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        with evaluating(batch_norms(self.model)), differentiable_kernels(self.model):
            yield

    def _begin(self, episode: Episode) -> Tensors:
        """A task's state before its first step. The steps keep its names and shapes."""
        if not self.training:
            return self._scratch()
        # Views, so that a loss which closes over the model's own weights adds nothing to the first inner gradient.
        return {name: w.view_as(w) if w.requires_grad else w for name, w in tensors_of(self.model).items()}

    def _advance(self, episode: Episode, state: Tensors, step: int) -> Tensors:
        return self._step(state, episode.support_x, episode.support_y, step, meta=True)

    def _end(self, episode: Episode, state: Tensors) -> Tensor:
        return self._query_loss(state, episode)

    def _settings(self) -> dict[str, object]:
        own = {"steps": self.steps, "inner_lr": self.lr, "first_order": self.first_order, "adapted": self._adapted}
        return own | {
            "normalization": self.normalization,
            "preconditioned": [] if self.preconditioner is None else list(self.preconditioner.learned()),
            **plain_settings("preconditioner", self.preconditioner),
        }

    def _walk(self, supports: Sequence[Support], batch: Batch) -> Iterator[list[Tensors]]:
        adapted = [self._scratch() for _ in supports]
        for step in itertools.count():
            yield adapted
            adapted = batch.each(self._step, [(t, x, y, step) for t, (x, y) in zip(adapted, supports, strict=True)])

    def _step(self, tensors: Tensors, x: Tensor, y: Tensor, step: int, *, meta: bool = False) -> Tensors:
        """θ − α·P(g). With `meta`, the result is differentiable in θ and in P."""
        weights = {name: tensors[name] for name in self._adapted}
        weights = {name: w if meta and w.requires_grad else w.detach().requires_grad_() for name, w in weights.items()}
        with torch.enable_grad():
            loss = self._loss(self._run(tensors | weights, x, fused=not meta)[0], y)
            if not loss.requires_grad:  # this task's examples reach none of the adapted weights
                return tensors
            second_order = meta and not self.first_order
            gradients = torch.autograd.grad(
                loss, list(weights.values()), create_graph=second_order, retain_graph=meta, allow_unused=True
            )
        learned = {} if self.preconditioner is None else self.preconditioner.learned()
        stepped = dict(tensors)
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            if gradient is not None:
                if self.preconditioner is not None and name in learned:
                    gradient = self.preconditioner.precondition(gradient, learned[name], step)
                stepped[name] = torch.add(weight, gradient, alpha=-self.lr)
        return stepped
