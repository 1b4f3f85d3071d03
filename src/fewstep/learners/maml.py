"""The one inner loop."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, check_examples, checked
from fewstep.errors import FewstepError, check_count, check_rate
from fewstep.learners.base import Learner, Loss
from fewstep.learners.functional import batch_norms, evaluating, holding, tensors_of
from fewstep.learners.kernels import differentiable_kernels
from fewstep.learners.normalization import BatchStatistics, Normalization, Statistics, queries_use_support
from fewstep.learners.predictor import Predictor
from fewstep.learners.selection import Patterns
from fewstep.learners.wrapping import adapted_names, attach, check_model
from fewstep.preconditioners.base import Preconditioner

Tensors = dict[str, Tensor]


class MAML(Learner):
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
        super().__init__()
        check_count("steps", steps, minimum=0)
        check_rate("lr", lr)
        check_model(model, normalization)
        if not callable(loss):
            raise FewstepError(f"The loss must be a function, such as torch.nn.functional.mse_loss, not {loss!r}.")
        self.model = model
        self.loss = loss
        self.steps = int(steps)
        self.lr = float(lr)
        self.first_order = bool(first_order)
        self.normalization = normalization
        self._adapted = adapted_names(model, adapted)
        self.preconditioner = attach(preconditioner, model, self._adapted, preconditioned)

    def extra_repr(self) -> str:
        return f"steps={self.steps}, lr={self.lr}, first_order={self.first_order}, normalization={self.normalization!r}"

    def meta_loss(self, episode: Episode) -> Tensor:
        support_x, support_y, query_x, query_y = checked(episode)
        if not torch.is_grad_enabled():
            return self._loss(self._predictions(episode, [None])[0], query_y)
        tensors = tensors_of(self.model) if self.training else self._scratch()
        with evaluating(batch_norms(self.model)), differentiable_kernels(self.model):
            for step in range(self.steps):
                tensors = self._step(tensors, support_x, support_y, step, meta=True)
            return self._loss(self._predict(tensors, support_x, query_x), query_y)

    def adapt(self, support_x: Tensor, support_y: Tensor, *, steps: int | None = None) -> nn.Module:
        """Return a separate module that predicts for this task. The learner is unchanged, and no graph is kept.

        `steps` overrides the number trained with, and may be 0. Dropout is off, so the result is deterministic.
        """
        check_examples("support", support_x, support_y)
        with self._testing():
            *_, tensors = self._path(support_x, support_y, [steps])
            return Predictor(self.model, tensors, self._statistics(tensors, support_x), self.normalization)

    def _predictions(self, episode: Episode, steps: Sequence[int | None]) -> list[Tensor]:
        support_x, support_y, query_x, _ = checked(episode)
        wanted = self._counts(steps)
        with self._testing():
            path = zip(sorted(set(wanted)), self._path(support_x, support_y, steps), strict=True)
            predictions = {count: self._predict(tensors, support_x, query_x) for count, tensors in path}
        return [predictions[count] for count in wanted]

    def _settings(self) -> dict[str, object]:
        own = {"steps": self.steps, "inner_lr": self.lr, "first_order": self.first_order, "adapted": self._adapted}
        theirs = {} if self.preconditioner is None else vars(self.preconditioner)
        return own | {
            "normalization": self.normalization,
            "preconditioned": [] if self.preconditioner is None else list(self.preconditioner.learned()),
            "preconditioner": None if self.preconditioner is None else type(self.preconditioner).__name__,
            **{
                f"preconditioner.{k}": v
                for k, v in theirs.items()
                if isinstance(v, int | float | str) and k != "training"
            },
        }

    def _step(self, tensors: Tensors, x: Tensor, y: Tensor, step: int, *, meta: bool) -> Tensors:
        """θ − α·P(g). With `meta`, the result is differentiable in θ and in P."""
        weights = {name: tensors[name] for name in self._adapted}
        weights = {name: w if meta and w.requires_grad else w.detach().requires_grad_() for name, w in weights.items()}
        with torch.enable_grad():
            loss = self._loss(self._run(tensors | weights, x)[0], y)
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
                stepped[name] = weight - self.lr * gradient
        return stepped

    def _path(self, x: Tensor, y: Tensor, steps: Sequence[int | None]) -> Iterator[Tensors]:
        """The weights after each of the distinct step counts, in ascending order."""
        wanted = set(self._counts(steps))
        x, y = (tensor.clone() if tensor.is_inference() else tensor for tensor in (x, y))
        tensors = self._scratch()
        for step in range(max(wanted)):
            if step in wanted:
                yield tensors
            tensors = self._step(tensors, x, y, step, meta=False)
        yield tensors

    def _counts(self, steps: Sequence[int | None]) -> list[int]:
        counts = [self.steps if count is None else count for count in steps]
        for count in counts:
            check_count("steps", count, minimum=0)
        return counts

    def _predict(self, tensors: Tensors, support_x: Tensor, query_x: Tensor) -> Tensor:
        given = self._statistics(tensors, support_x) if queries_use_support(self.normalization, query_x) else None
        return self._run(tensors, query_x, given)[0]

    def _statistics(self, tensors: Tensors, support_x: Tensor) -> Statistics:
        return self._run(tensors, support_x)[1] if self._steers_batch_norm() else {}

    def _run(self, tensors: Tensors, x: Tensor, given: Statistics | None = None) -> tuple[Tensor, Statistics]:
        x = x.clone()  # the model may start with an in-place layer, and the examples are used again
        with holding(self.model, tensors):
            if not self._steers_batch_norm():
                return self.model(x), {}
            with BatchStatistics(tensors, given) as statistics:
                return self.model(x), statistics.seen

    def _steers_batch_norm(self) -> bool:
        return self.normalization != "running" and bool(batch_norms(self.model))

    def _loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        loss = self.loss(predictions, targets)
        if loss.numel() != 1:
            raise FewstepError(
                f"The loss must be one number, not a tensor of shape {tuple(loss.shape)}. Take its mean."
            )
        return loss.reshape(())

    def _scratch(self) -> Tensors:
        """The model's tensors, copied so that a forward pass may write on them. Frozen weights are not copied."""
        return {
            name: tensor if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else tensor.clone()
            for name, tensor in tensors_of(self.model).items()
        }

    @contextlib.contextmanager
    def _testing(self) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            evaluating(self.modules()),
            differentiable_kernels(self.model),
        ):
            yield
