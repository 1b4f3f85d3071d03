"""MAML: the inner loop that every gradient-based method shares."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, Inputs, checked, take_examples
from fewstep.data.labels import holds_values, task_classes
from fewstep.errors import FewstepError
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
from fewstep.learners.stepping import AdaptationData, SteppingLearner
from fewstep.learners.wrapping import adapted_names, attach_rule, check_same_shape, learned_rate
from fewstep.rules.base import InnerRule, Preconditioner, State, only_preconditions
from fewstep.rules.checking import checked_init, checked_update
from fewstep.rules.task import InnerTask, TaskFunctions

Gradients = Callable[[Tensors, Sequence[str]], Tensors]  # (the model's tensors, some names) → the support gradients


class TaskState(NamedTuple):
    """What one task carries from step to step. The steps keep its keys and shapes."""

    tensors: Tensors  # the model's, and the learner's own under names that start with a dot
    rule_state: State = None


class MAML(SteppingLearner):
    """Adapt any module by a few gradient steps on the support set, and meta-learn where those steps start.

        θ₀ = θ        θₖ₊₁ = θₖ − α·∇ L_support(θₖ)

    Args:
        model: maps a batch of examples to predictions. It is used as it is, not copied.
        loss: maps (predictions, targets) to one number.
        steps: how many inner steps to take.
        lr: the inner rate α. Give an `nn.Parameter` with one number to meta-learn it. It is moved to the model's
            device and type, and nothing keeps it positive.
        rule: an `InnerRule` that takes the steps, such as `GAP()` or `ALFA()`. None is plain MAML.
        preconditioner: another name for `rule`.
        first_order: treat the inner gradients as constants. The rule's own parameters still get a gradient.
        normalization: where BatchNorm takes its statistics from. "support": the support set, for queries too.
            "transductive": each batch's own. "running": those stored in the model, which stay as they are.
        adapted: name patterns for the parameters that the inner loop changes. By default, all that are not frozen.
        preconditioned: name patterns for the adapted parameters that the rule acts on. By default the rule decides.
            The others take plain steps.
        head: how each task's own output layer starts, for a model that gives features: "zero", or fitted to the
            support set by one of `fewstep.heads`. `heads.Prototypes()` makes this Proto-MAML. That layer takes plain
            steps, and tasks may have any number of classes. With None the model has its own output layer.

    Examples:
        >>> learner = MAML(nn.Linear(1, 1), loss=F.mse_loss, steps=50, lr=0.2)
        >>> x = torch.tensor([[-1.0], [1.0]])
        >>> round(learner.adapt(x, 3 * x)(torch.tensor([[2.0]])).item(), 3)
        6.0

    Reference: Finn et al. 2017, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks".
    """

    compiles_by_default = True
    lr: float | Tensor  # type: ignore[assignment]  # the other stepping learners cannot learn it

    def __init__(
        self,
        model: nn.Module,
        loss: Loss = F.cross_entropy,
        steps: int = 5,
        lr: float | nn.Parameter = 0.01,
        *,
        rule: InnerRule | None = None,
        preconditioner: InnerRule | None = None,
        first_order: bool = False,
        normalization: Normalization = "support",
        adapted: Patterns | None = None,
        preconditioned: Patterns | None = None,
        head: task_head.HeadStart | None = None,
    ) -> None:
        if rule is not None and preconditioner is not None:
            raise FewstepError("`rule` and `preconditioner` are two names for one argument. Give only one of them.")
        super().__init__(model, loss, steps, 0.0 if isinstance(lr, Tensor) else lr, normalization)
        self.first_order = bool(first_order)
        self._adapted = adapted_names(model, adapted)
        weight = model.get_parameter(self._adapted[0])
        if isinstance(lr, Tensor):
            self.lr = learned_rate(lr, weight)
        # Checkpoints hold the rule's tensors under this name.
        self.preconditioner = attach_rule(
            preconditioner if rule is None else rule, model, self._adapted, preconditioned, self.steps, head is None
        )
        self.head = task_head.own_copy(head, weight)

    @property
    def rule(self) -> InnerRule | None:
        """The inner rule, which is also `preconditioner`. Set it to None to take plain steps."""
        return self.preconditioner

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("preconditioner" if name == "rule" else name, value)  # a module would bypass a setter

    @property
    def adapted_names(self) -> list[str]:
        """The names of the model's parameters that the inner loop changes."""
        return list(self._adapted)

    @property
    def transductive(self) -> bool:
        return super().transductive or self._reads_queries()

    def extra_repr(self) -> str:
        lr = "learned" if isinstance(self.lr, Tensor) else self.lr
        return f"steps={self.steps}, lr={lr}, first_order={self.first_order}, normalization={self.normalization!r}"

    def check_model(self) -> None:
        super().check_model()
        if self.rule is not None:
            for name, shape in self.rule.weight_shapes.items():
                check_same_shape(self.model, name, shape)

    def resume_settings(self) -> dict[str, object]:
        rule = self.rule
        names = () if rule is None else rule.learned() if isinstance(rule, Preconditioner) else rule.weight_shapes
        return {
            "steps": self.steps,
            "inner_lr": "learned" if isinstance(self.lr, Tensor) else self.lr,
            "first_order": self.first_order,
            "adapted": self._adapted,
            "normalization": self.normalization,
            "preconditioned": list(names),
            **plain_settings("preconditioner", rule),
            **(plain_settings("head", self.head) if isinstance(self.head, Head) else {}),
            **({"head": self.head} if isinstance(self.head, str) else {}),
        }

    def meta_loss(self, episode: Episode) -> Tensor:
        episode = checked(episode)
        self.check_model()
        if holds_values(episode.support_y):
            self.count_classes(episode)
        if not torch.is_grad_enabled():
            return self._tested_loss(episode)
        with self.training_mode():
            state = self.start_episode(episode)
            for step in range(self.steps):
                state = self.step_episode(episode, state, step)
            return self.finish_episode(episode, state)

    # The parts of `meta_loss`, which the engine compiles one at a time.

    @contextlib.contextmanager
    def training_mode(self) -> Iterator[None]:
        """Keep BatchNorm's stored statistics fixed, and use only kernels that have a second derivative."""
        with evaluating(batch_norms(self.model)), differentiable_kernels(self.model):
            yield

    def start_episode(self, episode: Episode) -> TaskState:
        """Return a training task's state before its first step."""
        tensors = tensors_of(self.model) if self.training else self.copy_tensors()
        features = None if self.head is None else self._support_features(tensors, episode.support_x)
        # Views, so that the inner gradients do not see the head's start.
        views = {name: w.view_as(w) if w.requires_grad else w for name, w in tensors.items()}
        return self.inner_init(self._with_head(views, features, episode.support_y), self.adaptation_data(episode))

    def step_episode(self, episode: Episode, state: TaskState, step: int) -> TaskState:
        """Return a training task's state after one more step."""
        return self.inner_step(state, self.adaptation_data(episode), step)

    def finish_episode(self, episode: Episode, state: TaskState) -> Tensor:
        """Return the meta-loss, given the state after the last step."""
        return self._query_loss(state.tensors, episode)

    # The inner loop on any data. Reinforcement learning gives it new data at each step.

    def adaptation_data(self, episode: Episode) -> AdaptationData:
        return episode[:3] if self._reads_queries() else episode[:2]

    def inner_init(self, tensors: Tensors, data: AdaptationData) -> TaskState:
        """Return the state that the rule's `init` makes from a task's starting tensors."""
        if self.rule is None:
            return TaskState(tensors)
        weights = {name: tensors[name] for name in self.rule.weight_shapes}
        weights, rule_state = checked_init(self.rule, weights, self.inner_task(tensors, data))
        return TaskState(tensors | weights, rule_state)

    def inner_step(
        self, state: TaskState, data: AdaptationData, step: int, gradients: Gradients | None = None
    ) -> TaskState:
        """Take one step, which is differentiable if gradients are enabled. `gradients` may stand in for autograd."""
        rule, task = self.rule, self.inner_task(state.tensors, data, gradients)
        if rule is None:
            return TaskState(task.plain_step())
        weights = {name: state.tensors[name] for name in rule.weight_shapes}
        weights, rule_state = checked_update(rule, weights, state.rule_state, task, step)
        return TaskState(task.plain_step() | weights, rule_state)

    def inner_task(self, tensors: Tensors, data: AdaptationData, gradients: Gradients | None = None) -> InnerTask:
        """Return the rule's view of a task whose model has these tensors."""
        (x, y, *queries), rule, fused = data, self.rule, not torch.is_grad_enabled()

        def outputs(tensors: Tensors) -> Any:
            return self._outputs(tensors, x, fused=fused)

        def loss(tensors: Tensors, predictions: Any) -> Tensor:
            return self._support_loss(tensors, x, y, fused, predictions)

        def query_outputs(tensors: Tensors) -> Any:
            return self._predict(tensors, x, *queries) if queries else outputs(tensors)

        of_rule = () if rule is None else rule.weight_shapes
        return InnerTask(
            self.lr,
            y,
            tensors,
            TaskFunctions(outputs, loss, query_outputs if self._reads_queries() else None, gradients),
            other_weights=[n for n in (*self._adapted, *task_head.NAMES) if n in tensors and n not in of_rule],
            first_order=self.first_order,
            independent=only_preconditions(rule),
        )

    def _reads_queries(self) -> bool:
        return self.rule is not None and bool(self.rule.transductive)

    def _walk(self, supports: Sequence[AdaptationData], batch: Batch) -> Iterator[list[Tensors]]:
        rows = [(self.copy_tensors(), data[0]) for data in supports]
        features = [None] * len(rows) if self.head is None else batch.each(self._support_features, rows)
        starts = [(self._with_head(t, f, d[1]), d) for (t, _), f, d in zip(rows, features, supports, strict=True)]
        if only_preconditions(self.rule):  # their `init` is not worth a trace
            states = list(itertools.starmap(self.inner_init, starts))
        else:
            states = batch.each(self.inner_init, starts)
        for step in itertools.count():
            yield [state.tensors for state in states]
            states = batch.each(self.inner_step, [(*pair, step) for pair in zip(states, supports, strict=True)])

    def _with_head(self, tensors: Tensors, features: Tensor | None, y: Tensor) -> Tensors:
        return tensors if self.head is None or features is None else tensors | task_head.start(self.head, features, y)

    def _support_features(self, tensors: Tensors, x: Inputs) -> Tensor:
        if isinstance(self.head, Head):
            return self.run_model(tensors, x, how=Extractor())[0]
        with torch.no_grad(), evaluating(self.model.modules()):  # a zero head needs only their number
            return self.run_model(tensors, take_examples(x, slice(2)), how=Extractor())[0]

    def _outputs(self, tensors: Tensors, x: Inputs, given: Statistics | None = None, fused: bool = False) -> Tensor:
        if self.head is None:
            return super()._outputs(tensors, x, given, fused)
        return task_head.layer(tensors)(self.run_model(tensors, x, given, how=Extractor(), fused=fused)[0])

    def _predictor(self, tensors: Tensors, statistics: Statistics) -> nn.Module:
        if self.head is None:
            return super()._predictor(tensors, statistics)
        head = FittedLinear(*task_head.layer(tensors))
        return HeadPredictor(self.model, tensors, statistics, self.normalization, Extractor(), head)

    def feature_extractor(self) -> Extractor:
        return super().feature_extractor() if self.head is None else Extractor()

    def count_classes(self, episode: Episode) -> int | None:
        if self.head is None or episode.support_y.is_floating_point():
            return None
        return task_classes(episode.support_y, episode.query_y)
