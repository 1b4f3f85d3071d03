"""From a method's three choices to its learner: the preconditioner, what adapts, and how the head starts."""

from collections.abc import Callable

from torch import nn

from fewstep.errors import FewstepError
from fewstep.experiments.config import Config
from fewstep.experiments.methods import METHODS
from fewstep.heads import Prototypes
from fewstep.learners.base import Learner, Loss
from fewstep.learners.maml import MAML
from fewstep.learners.maml_plus_plus import MAMLPlusPlus
from fewstep.models.mlp import MLP
from fewstep.rules.approximate_gap import ApproximateGAP
from fewstep.rules.base import Preconditioner
from fewstep.rules.cavia import CAVIA
from fewstep.rules.gap import GAP
from fewstep.rules.meta_curvature import MetaCurvature
from fewstep.rules.meta_sgd import MetaSGD
from fewstep.rules.modgrad import ModGrad
from fewstep.rules.mt_net import MTNet
from fewstep.rules.pamela import PAMELA
from fewstep.rules.sparse import SparseMAML
from fewstep.rules.t_net import TNet

_PRECONDITIONERS: dict[str, Callable[[Config], Preconditioner | None]] = {
    "": lambda _: None,
    "gap": lambda config: GAP(gradient=config.gradient, tau=config.tau, mode=config.mode),
    "approx-gap": lambda config: ApproximateGAP(mode=config.mode),
    "meta-sgd": lambda _: MetaSGD(),
    "meta-sgd-pd": lambda _: MetaSGD(positive=True),
    "meta-curvature": lambda _: MetaCurvature(),
    "t-net": lambda _: TNet(),
    "mt-net": lambda _: MTNet(),
    "modgrad": lambda config: ModGrad(config.context),
    "sparse-maml": lambda _: SparseMAML(),
    "pamela": lambda config: PAMELA(config.steps),
    "cavia": lambda config: CAVIA(config.context),
}


def build_maml(config: Config, model: nn.Module, loss: Loss) -> MAML:
    method = METHODS[config.method]
    arguments, adapted = (model, loss, config.steps, config.inner_lr), config.adapted or _adapted(model, method.adapts)
    if config.method == "maml++":
        return MAMLPlusPlus(
            *arguments,
            anneal=config.anneal,
            first_order=config.first_order,
            normalization=config.normalization,
            adapted=adapted,
        )
    return MAML(
        *arguments,
        preconditioner=_PRECONDITIONERS[method.preconditioner](config),
        first_order=config.first_order,
        normalization=config.normalization,
        adapted=adapted,
        preconditioned=(config.preconditioned or _preconditioned(config)) if method.preconditioner else None,
        head=Prototypes(scale=config.logit_scale)
        if method.head == "prototypes"
        else "zero"
        if method.head == "zero"
        else None,
    )


def drop_preconditioner(learner: Learner, config: Config, fine_tuner: str | None = None) -> None:
    """For `--without-preconditioner`."""
    if not isinstance(learner, MAML) or learner.preconditioner is None or fine_tuner:
        raise FewstepError(f"{fine_tuner or config.method} has no preconditioner. Leave out --without-preconditioner.")
    learner.preconditioner = None


def _preconditioned(config: Config) -> list[str] | None:
    """In a policy, the matrices between hidden layers."""
    if not config.reinforcement or config.method == "cavia":
        return None
    return [f"body.{2 * layer}.weight" for layer in range(1, config.depth)] or None


def _adapted(model: nn.Module, part: str) -> list[str] | None:
    body = {name: w for name, w in model.named_parameters() if w.requires_grad and not name.startswith("head.")}
    if part == "context":  # at the input, or at the normalisation that ends the third quarter of the net
        if isinstance(model, MLP):
            return ["body.0.bias"]
        norms = [name.removesuffix(".weight") for name, w in body.items() if w.ndim == 1 and name.endswith(".weight")]
        return norms[max(3 * len(norms) // 4 - 1, 0) :][:1] or None
    if part == "late":  # the later half of the convolutions
        convolutions = [name for name, weight in body.items() if weight.ndim == 4]
        return convolutions[len(convolutions) // 2 :] or None
    return {"head": ["head"], "body": ["!head"]}.get(part)
