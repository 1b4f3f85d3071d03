"""The registry of methods. Each is one entry: its name, how its learner is built, and what it can do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from torch import nn

from fewstep import measures
from fewstep.errors import FewstepError, advice, check_choice, option
from fewstep.experiments.settings import LearnerSettings
from fewstep.heads import SVM, GaussianProcess, Prototypes, Ridge, RidgeMixture
from fewstep.heads.base import Head
from fewstep.heads.choices import FINE_TUNERS
from fewstep.inputs.kind import Problem
from fewstep.learners.base import Learner
from fewstep.learners.classical import Classical
from fewstep.learners.head_learner import HeadLearner
from fewstep.learners.maml import MAML
from fewstep.learners.maml_plus_plus import MAMLPlusPlus
from fewstep.learners.prior_learner import PriorLearner
from fewstep.learners.reptile import Reptile
from fewstep.learners.tuning import TuningLearner
from fewstep.models.adapters import Tunable
from fewstep.models.mlp import MLP
from fewstep.rules.alfa import ALFA
from fewstep.rules.approximate_gap import ApproximateGAP
from fewstep.rules.base import InnerRule
from fewstep.rules.cavia import CAVIA
from fewstep.rules.gap import GAP
from fewstep.rules.l2f import L2F
from fewstep.rules.meta_curvature import MetaCurvature
from fewstep.rules.meta_sgd import MetaSGD
from fewstep.rules.metal import MeTAL
from fewstep.rules.modgrad import ModGrad
from fewstep.rules.mt_net import MTNet
from fewstep.rules.pamela import PAMELA
from fewstep.rules.sparse import SparseMAML
from fewstep.rules.t_net import TNet
from fewstep.settings import normal_spelling

MakeRule = Callable[[LearnerSettings], InnerRule]
Patterns = Callable[[nn.Module], list[str] | None]
HeadStart = Literal["learned", "zero", "prototypes"]

_STEP_SETTINGS = ("steps", "test_steps", "inner_lr")


@dataclass(frozen=True)
class Method:
    name: str
    title: str
    family: Literal["maml", "head", "classical", "reptile", "tuning"]
    build: Callable[[LearnerSettings, Problem], Learner]
    settings: tuple[str, ...]  # those that it reads, and some other method does not
    defaults: Mapping[str, Any] = field(default_factory=dict)  # in every recipe
    head: HeadStart = "learned"  # how the output layer starts in each task
    regresses: bool = True
    trains_policies: bool = False
    learns_each_step: bool = False  # it has parameters for each inner step
    is_users: bool = False
    has_prior: bool = False  # where tasks share their target, it is fitted to the data itself, by likelihood
    with_adapters: "Method | None" = None  # what it becomes on a pretrained backbone, with a `rank`

    @property
    def takes_steps(self) -> bool:
        return self.family in ("maml", "reptile", "tuning")

    @property
    def any_ways(self) -> bool:
        """Whether its output layer is made for each task, so that tasks may differ in their number of classes."""
        return self.family not in ("maml", "reptile") or self.head != "learned"


def _maml(
    name: str,
    title: str,
    rule: MakeRule | None = None,
    reads: tuple[str, ...] = (),
    *,
    adapted: Patterns = lambda model: None,
    head: HeadStart = "learned",
    own_selection: bool = False,
    tunes: bool = False,
    **traits: Any,
) -> Method:
    """MAML's family differs in the rule, in which weights adapt, and in how the head starts.

    With `own_selection`, the rule chooses the weights that it acts on, whatever the kind of input suggests. With
    `tunes`, it can also meta-learn the tuning of a pretrained backbone.
    """

    def build(settings: LearnerSettings, problem: Problem) -> Learner:
        model = problem.model(problem.outputs if head == "learned" else None)
        preconditioned = settings.preconditioned or (None if own_selection else problem.preconditioned)
        start: Prototypes | Literal["zero"] = Prototypes(scale=settings.logit_scale) if head == "prototypes" else "zero"
        return MAML(
            model,
            problem.loss,
            settings.steps,
            settings.inner_lr,
            rule=rule(settings) if rule else None,
            first_order=settings.first_order,
            normalization=settings.normalization,
            adapted=settings.adapted or adapted(model),
            preconditioned=(preconditioned or None) if rule else None,
            head=None if head == "learned" else start,
        )

    if tunes:
        traits["with_adapters"] = _tuning(name, title, rule, reads)
    reads += (*_STEP_SETTINGS, "first_order", "adapted")
    if rule:
        reads += ("preconditioned", "preconditioner_lr")
    if head == "prototypes":
        reads += ("logit_scale",)
    return Method(name, title, "maml", build, reads, head=head, regresses=head != "prototypes", **traits)


def _tuning(name: str, title: str, rule: Callable[[LearnerSettings], Any] | None, reads: tuple[str, ...]) -> Method:
    def build(settings: LearnerSettings, problem: Problem) -> Learner:
        model, made = problem.model(None), rule(settings) if rule else None
        assert isinstance(model, Tunable)
        return TuningLearner(model, settings.steps, settings.inner_lr, rank=settings.rank, rule=made, head=problem.head)

    own = ("rank", "preconditioner_lr", *_STEP_SETTINGS, *(["mode"] if "mode" in reads else []))
    return Method(name, f"Tuning learned by {title}", "tuning", build, own, regresses=False)


def _with_task_heads(prefix: str, title: str, rule: MakeRule | None, reads: tuple[str, ...]) -> list[Method]:
    first_order = {"first_order": True}
    return [
        _maml(f"{prefix}zero-maml", f"MAML from a zero head{title}", rule, reads, head="zero", defaults=first_order),
        _maml(f"{prefix}proto-maml", f"Proto-MAML{title}", rule, reads, head="prototypes"),
    ]


def _maml_plus_plus(settings: LearnerSettings, problem: Problem) -> Learner:
    return MAMLPlusPlus(
        problem.model(problem.outputs),
        problem.loss,
        settings.steps,
        settings.inner_lr,
        anneal=settings.anneal,
        first_order=settings.first_order,
        normalization=settings.normalization,
        adapted=settings.adapted or None,
    )


def _with_head(
    name: str, title: str, head: Callable[[LearnerSettings, Problem], Head], reads: tuple[str, ...], regresses: bool
) -> Method:
    def build(settings: LearnerSettings, problem: Problem) -> Learner:
        return HeadLearner(
            problem.model(None), head(settings, problem), problem.loss, normalization=settings.normalization
        )

    return Method(name, title, "head", build, ("logit_scale", *reads), regresses=regresses)


def _classical(name: str, title: str, regularizer: Any = None) -> Method:
    def build(settings: LearnerSettings, problem: Problem) -> Learner:
        return Classical(
            problem.model(problem.training_classes),
            regularizer=regularizer,
            coefficient=settings.coefficient,
            head=FINE_TUNERS[settings.head](),
            class_probabilities=settings.class_probabilities,
            normalization=settings.normalization,
        )

    reads = ("head", "class_probabilities", *(("coefficient",) if regularizer else ()))
    return Method(name, title, "classical", build, reads, regresses=False)


def _reptile(name: str, title: str, clustering: bool) -> Method:
    def build(settings: LearnerSettings, problem: Problem) -> Learner:
        return Reptile(
            problem.model(problem.outputs),
            problem.loss,
            settings.steps,
            settings.inner_lr,
            inner_batch=settings.inner_batch,
            clustering=settings.coefficient if clustering else 0.0,
            normalization=settings.normalization,
        )

    reads = (*_STEP_SETTINGS, "inner_batch")
    return Method(name, title, "reptile", build, (*reads, "coefficient") if clustering else reads)


def _gap(settings: LearnerSettings) -> GAP:
    return GAP(gradient=settings.gradient, tau=settings.tau, mode=settings.mode)


def _approximate_gap(settings: LearnerSettings) -> ApproximateGAP:
    return ApproximateGAP(mode=settings.mode)


def _ridge(settings: LearnerSettings, problem: Problem) -> Head:
    return Ridge(settings.ridge_penalty, scale=settings.logit_scale)


def _ridge_mixture(settings: LearnerSettings, problem: Problem) -> Head:
    return RidgeMixture(
        _feature_count(problem), settings.experts, penalty=settings.ridge_penalty, scale=settings.logit_scale
    )


def _gaussian_process(settings: LearnerSettings, problem: Problem) -> Learner:
    if problem.prior is not None:
        return PriorLearner(problem.prior(), problem.loss)
    head = GaussianProcess(_feature_count(problem))
    return HeadLearner(problem.model(None), head, problem.loss, normalization=settings.normalization)


def _feature_count(problem: Problem) -> int:
    return problem.model(1).get_parameter("head.weight").shape[1]


def _body_weights(model: nn.Module, dimensions: int) -> list[str]:
    weights = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    return [name for name, each in weights if each.ndim == dimensions and not name.startswith("head.")]


def _context_layer(model: nn.Module) -> list[str] | None:
    """Where CAVIA's context enters: at an MLP's input, or at the normalisation that ends a net's third quarter."""
    if isinstance(model, MLP):
        return ["body.0.bias"]
    norms = [name.removesuffix(".weight") for name in _body_weights(model, 1) if name.endswith(".weight")]
    return norms[max(3 * len(norms) // 4 - 1, 0) :][:1] or None


def _later_convolutions(model: nn.Module) -> list[str] | None:
    convolutions = _body_weights(model, 4)
    return convolutions[len(convolutions) // 2 :] or None


_GAP_SETTINGS = ("mode", "gradient", "tau")
_ENTRIES = [
    _maml("maml", "MAML", tunes=True, trains_policies=True),
    _maml("gap", "GAP", _gap, _GAP_SETTINGS, tunes=True, trains_policies=True),
    _maml("approx-gap", "Approximate GAP", _approximate_gap, ("mode",), tunes=True, trains_policies=True),
    _maml("meta-sgd", "Meta-SGD", lambda _: MetaSGD(), tunes=True),
    _maml("meta-sgd-pd", "Positive-definite Meta-SGD", lambda _: MetaSGD(positive=True)),
    _maml("meta-curvature", "Meta-Curvature", lambda _: MetaCurvature(), tunes=True),
    _maml("t-net", "T-Net", lambda _: TNet()),
    _maml("mt-net", "MT-Net", lambda _: MTNet()),
    _maml(
        "modgrad",
        "ModGrad",
        lambda settings: ModGrad(settings.context),
        ("context",),
        adapted=_later_convolutions,
        defaults={"context": 300},
        trains_policies=True,
    ),
    _maml("sparse-maml", "Sparse-MAML", lambda _: SparseMAML(), defaults={"first_order": True}),
    _maml("pamela", "PAMELA", lambda settings: PAMELA(settings.steps), learns_each_step=True),
    replace(
        _maml("maml++", "MAML++", None, ("preconditioner_lr", "anneal"), learns_each_step=True), build=_maml_plus_plus
    ),
    _maml("alfa", "ALFA", lambda _: ALFA(), defaults={"preconditioner_lr": 1e-4}),  # higher rates can diverge
    _maml("l2f", "L2F", lambda _: L2F()),
    _maml("metal", "MeTAL", lambda settings: MeTAL(transductive=settings.query_loss), ("query_loss",)),
    _maml("anil", "ANIL", adapted=lambda _: ["head"]),
    _maml("boil", "BOIL", adapted=lambda _: ["!head"]),
    _maml(
        "cavia",
        "CAVIA",
        lambda settings: CAVIA(settings.context),
        ("context",),
        adapted=_context_layer,
        own_selection=True,
        trains_policies=True,
    ),
    *_with_task_heads("", "", None, ()),
    *_with_task_heads("gap-", ", with GAP", _gap, _GAP_SETTINGS),
    *_with_task_heads("approx-gap-", ", with Approximate GAP", _approximate_gap, ("mode",)),
    _with_head("protonet", "ProtoNet", lambda settings, _: Prototypes(scale=settings.logit_scale), (), False),
    _with_head("ridge", "R2-D2 (ridge head)", _ridge, ("ridge_penalty",), True),
    _with_head("ridge-mixture", "A mixture of ridge heads", _ridge_mixture, ("ridge_penalty", "experts"), True),
    _with_head("svm", "MetaOptNet (SVM head)", lambda s, _: SVM(s.svm_c, scale=s.logit_scale), ("svm_c",), False),
    Method("gp", "A Gaussian process", "head", _gaussian_process, (), has_prior=True),
    _classical("classical", "Classical training"),
    _classical("classical-fc", "Classical training with R_FC", measures.quadruple_fc),
    _classical("classical-hv", "Classical training with R_HV", measures.quadruple_hv),
    _reptile("reptile", "Reptile", clustering=False),
    _reptile("reptile-wc", "Reptile with weight clustering", clustering=True),
]
METHODS = {method.name: method for method in _ENTRIES}
MAML_FAMILY = [method.name for method in _ENTRIES if method.family == "maml"]


def find_method(name: str, make_rule: Callable[[], Any] | None = None) -> Method:
    """The entry for a name, or a new one for a user's rule, named as FILE.py:CLASS. No code of the user's runs here."""
    if ":" not in name:
        if name.lower().endswith(".py"):
            raise FewstepError(f"Add the name of the rule's class to {option('method')}: {name}:CLASS")
        check_choice(option("method"), normal_spelling(name), METHODS)
        return METHODS[normal_spelling(name)]
    class_name = name.rpartition(":")[2]
    if not class_name.isidentifier():
        raise FewstepError(f"{name!r} does not end in the name of a class. Write it as FILE.py:CLASS.")
    return _maml(class_name, class_name, lambda _: (make_rule or partial(_not_named, name))(), is_users=True)


def methods_that(trait: str) -> str:
    """The names of the methods with this attribute of `Method`, for a message."""
    return ", ".join(method.name for method in _ENTRIES if getattr(method, trait))


def _not_named(name: str) -> Any:
    given = advice(f"--method {name}", f"method={name.rpartition(':')[2]}")
    raise FewstepError(f"This run was trained with your own rule. Opening a run runs no code, so give {given} again.")
