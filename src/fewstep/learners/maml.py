"""The one inner loop."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, checked
from fewstep.data.labels import holds_values, task_classes
from fewstep.heads.base import Head
from fewstep.heads.fitted import FittedLinear
from fewstep.learners import task_head
from fewstep.learners.base import Loss, Tensors, plain_settings
from fewstep.learners.batch import Batch
from fewstep.learners.features import Extractor
from fewstep.learners.functional import batch_norms, evaluating, tensors_of
from fewstep.learners.kernels import differentiable_kernels
from fewstep.learners.normalization import Normalization, Statistics
from fewstep.learners.predictor import HeadPredictor
from fewstep.learners.selection import Patterns
from fewstep.learners.stepping import SteppingLearner, SupportSet
from fewstep.learners.wrapping import adapted_names, attach, check_attached
from fewstep.rules.base import Preconditioner, Step, descended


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
        head: how each task's own output layer starts, for a model that gives features: "zero", or fitted to the
            support set by one of `fewstep.heads`. `heads.Prototypes()` makes this Proto-MAML. That layer takes plain
            steps, and tasks may have any number of classes. With None the model has its own output layer.

    Example:
        >>> learner = MAML(nn.Linear(1, 1), loss=F.mse_loss, steps=50, lr=0.2)
        >>> x = torch.tensor([[-1.0], [1.0]])
        >>> round(learner.adapt(x, 3 * x)(torch.tensor([[2.0]])).item(), 3)
        6.0

    Reference: Finn et al. 2017, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks".
    """

    compiles_by_default = True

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
        head: task_head.HeadStart | None = None,
    ) -> None:
        super().__init__(model, loss, steps, lr, normalization)
        self.first_order = bool(first_order)
        self._adapted = adapted_names(model, adapted)
        self.preconditioner = attach(preconditioner, model, self._adapted, preconditioned, has_output=head is None)
        self.head = task_head.own_copy(head, model.get_parameter(self._adapted[0]))

    def extra_repr(self) -> str:
        return f"steps={self.steps}, lr={self.lr}, first_order={self.first_order}, normalization={self.normalization!r}"

    def meta_loss(self, episode: Episode) -> Tensor:
        episode = checked(episode)
        self.check_model()
        if holds_values(episode.support_y):
            self.count_classes(episode)
        if not torch.is_grad_enabled():
            return self._tested_loss(episode)
        with self._training():
            state = self._begin(episode)
            for step in range(self.steps):
                state = self._advance(episode, state, step)
            return self._end(episode, state)

    def check_model(self) -> None:
        super().check_model()
        if self.preconditioner is not None:
            check_attached(self.preconditioner, self.model)

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        with evaluating(batch_norms(self.model)), differentiable_kernels(self.model):
            yield

    def _begin(self, episode: Episode) -> Tensors:
        """A task's state before its first step. The steps keep its names and shapes."""
        tensors = tensors_of(self.model) if self.training else self.copy_tensors()
        features = None if self.head is None else self._support_features(tensors, episode.support_x)
        # Views, so that the inner gradients do not see the head's start.
        views = {name: w.view_as(w) if w.requires_grad else w for name, w in tensors.items()}
        return self._started(views, features, episode.support_y)

    def _started(self, tensors: Tensors, features: Tensor | None, y: Tensor) -> Tensors:
        head = {} if self.head is None or features is None else task_head.started(self.head, features, y)
        return tensors | head | ({} if self.preconditioner is None else self.preconditioner._begin(tensors))

    def _support_features(self, tensors: Tensors, x: Tensor) -> Tensor:
        if isinstance(self.head, Head):
            return self.run_model(tensors, x)[0]
        with torch.no_grad(), evaluating(self.model.modules()):  # a zero head needs only their number
            return self.run_model(tensors, x[:2])[0]

    def _advance(self, episode: Episode, state: Tensors, step: int) -> Tensors:
        return self._step(state, episode.support_x, episode.support_y, step, meta=True)

    def _end(self, episode: Episode, state: Tensors) -> Tensor:
        return self._query_loss(state, episode)

    def resume_settings(self) -> dict[str, object]:
        own = {"steps": self.steps, "inner_lr": self.lr, "first_order": self.first_order, "adapted": self._adapted}
        return own | {
            "normalization": self.normalization,
            "preconditioned": [] if self.preconditioner is None else list(self.preconditioner.learned()),
            **plain_settings("preconditioner", self.preconditioner),
            **(plain_settings("head", self.head) if isinstance(self.head, Head) else {}),
            **({"head": self.head} if isinstance(self.head, str) else {}),
        }

    def _walk(self, supports: Sequence[SupportSet], batch: Batch) -> Iterator[list[Tensors]]:
        rows = [(self.copy_tensors(), x) for x, _ in supports]
        features = [None] * len(rows) if self.head is None else batch.each(self._support_features, rows)
        adapted = [self._started(t, f, y) for (t, _), f, (_, y) in zip(rows, features, supports, strict=True)]
        for step in itertools.count():
            yield adapted
            adapted = batch.each(self._step, [(t, x, y, step) for t, (x, y) in zip(adapted, supports, strict=True)])

    def _step(self, tensors: Tensors, x: Tensor, y: Tensor, number: int, *, meta: bool = False) -> Tensors:
        """θ − α·P(g). With `meta`, the result is differentiable in θ and in P."""
        return self._descended(tensors, lambda own: self._gradients(tensors | own, list(own), x, y, meta), number)

    def _descended(self, tensors: Tensors, gradients_at: Callable[[Tensors], Tensors], number: int) -> Tensors:
        """The step, given a way to take the support loss's gradients in some weights, at other values of those."""
        gradients = gradients_at(
            {name: tensors[name] for name in (*self._adapted, *task_head.NAMES) if name in tensors}
        )
        chosen = () if self.preconditioner is None else self.preconditioner._index
        step = Step(tensors, {n: g for n, g in gradients.items() if n in chosen}, number, self.lr, gradients_at)
        stepped = tensors | descended(step, {name: g for name, g in gradients.items() if name not in chosen})
        if self.preconditioner is not None and step.gradients:
            stepped |= self.preconditioner._step(step)
        return stepped

    def _gradients(self, tensors: Tensors, names: Sequence[str], x: Tensor, y: Tensor, meta: bool) -> Tensors:
        """Of the support loss, for those of `names` that this task's examples reach."""
        weights = {name: tensors[name] for name in names}
        weights = {name: w if meta and w.requires_grad else w.detach().requires_grad_() for name, w in weights.items()}
        with torch.enable_grad():
            loss = self._support_loss(tensors | weights, x, y, fused=not meta)
            if not loss.requires_grad:
                return {}
            second_order = meta and not self.first_order
            gradients = torch.autograd.grad(
                loss, list(weights.values()), create_graph=second_order, retain_graph=meta, allow_unused=True
            )
        return {name: gradient for name, gradient in zip(weights, gradients, strict=True) if gradient is not None}

    def _outputs(self, tensors: Tensors, x: Tensor, given: Statistics | None = None, fused: bool = False) -> Tensor:
        outputs = super()._outputs(tensors, x, given, fused)
        return outputs if self.head is None else task_head.rule(tensors)(outputs)

    def _predictor(self, tensors: Tensors, statistics: Statistics) -> nn.Module:
        if self.head is None:
            return super()._predictor(tensors, statistics)
        head = FittedLinear(*task_head.rule(tensors))
        return HeadPredictor(self.model, tensors, statistics, self.normalization, Extractor(), head)

    def feature_extractor(self) -> Extractor:
        return super().feature_extractor() if self.head is None else Extractor()

    def count_classes(self, episode: Episode) -> int | None:
        if self.head is None or episode.support_y.is_floating_point():
            return None
        return task_classes(episode.support_y, episode.query_y)
