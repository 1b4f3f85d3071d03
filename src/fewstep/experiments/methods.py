"""The methods and the fine-tuners, by the names that the command line knows them by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fewstep.errors import FewstepError, check_choice
from fewstep.heads import SVM, GradientSteps, Prototypes, Ridge
from fewstep.heads.base import Head

MethodName = Literal[
    "maml",
    "gap",
    "approx-gap",
    "meta-sgd",
    "meta-sgd-pd",
    "meta-curvature",
    "t-net",
    "mt-net",
    "modgrad",
    "sparse-maml",
    "pamela",
    "maml++",
    "anil",
    "boil",
    "cavia",
    "zero-maml",
    "proto-maml",
    "gap-zero-maml",
    "gap-proto-maml",
    "approx-gap-zero-maml",
    "approx-gap-proto-maml",
    "protonet",
    "ridge",
    "ridge-mixture",
    "svm",
    "classical",
    "classical-fc",
    "classical-hv",
    "reptile",
    "reptile-wc",
]
FineTuner = Literal["svm", "ridge", "prototypes", "steps"]
Family = Literal["maml", "head", "classical", "reptile"]

_STEPS = ("steps", "test_steps", "inner_lr")
_FAMILY_SETTINGS: dict[Family, tuple[str, ...]] = {
    "maml": (*_STEPS, "first_order", "adapted"),
    "head": ("logit_scale",),
    "classical": ("head",),
    "reptile": (*_STEPS, "inner_batch"),
}
_LEARNED = ("preconditioned", "preconditioner_lr")
_PRECONDITIONER_SETTINGS = {
    "": (),
    "gap": (*_LEARNED, "mode", "gradient", "tau"),
    "approx-gap": (*_LEARNED, "mode"),
    "cavia": (*_LEARNED, "context"),
    "modgrad": (*_LEARNED, "context"),
}


@dataclass(frozen=True)
class Method:
    title: str
    family: Family
    regresses: bool
    own_settings: tuple[str, ...] = ()
    # The three choices of MAML's family:
    preconditioner: str = ""
    adapts: Literal["all", "head", "body", "context", "late"] = "all"
    head: Literal["learned", "zero", "prototypes"] = "learned"

    @property
    def settings(self) -> tuple[str, ...]:
        """The fields of the configuration that it reads, and that some other method does not."""
        of_preconditioner = _PRECONDITIONER_SETTINGS.get(self.preconditioner, _LEARNED)
        return _FAMILY_SETTINGS[self.family] + of_preconditioner + self.own_settings

    @property
    def takes_steps(self) -> bool:
        return self.family in ("maml", "reptile")

    @property
    def any_ways(self) -> bool:
        """Its output layer is made for each task, so tasks may differ in their number of classes."""
        return not self.takes_steps or self.head != "learned"


def _maml(title: str, **choices: Any) -> Method:
    return Method(title, "maml", regresses=True, **choices)


def _with_heads(prefix: str, title: str) -> dict[str, Method]:
    preconditioner = prefix.removesuffix("-")
    return {
        f"{prefix}zero-maml": _maml(f"MAML from a zero head{title}", preconditioner=preconditioner, head="zero"),
        f"{prefix}proto-maml": Method(
            f"Proto-MAML{title}", "maml", False, ("logit_scale",), preconditioner, head="prototypes"
        ),
    }


METHODS: dict[str, Method] = {
    "maml": _maml("MAML"),
    "gap": _maml("GAP", preconditioner="gap"),
    "approx-gap": _maml("Approximate GAP", preconditioner="approx-gap"),
    "meta-sgd": _maml("Meta-SGD", preconditioner="meta-sgd"),
    "meta-sgd-pd": _maml("Positive-definite Meta-SGD", preconditioner="meta-sgd-pd"),
    "meta-curvature": _maml("Meta-Curvature", preconditioner="meta-curvature"),
    "t-net": _maml("T-Net", preconditioner="t-net"),
    "mt-net": _maml("MT-Net", preconditioner="mt-net"),
    "modgrad": _maml("ModGrad", preconditioner="modgrad", adapts="late"),
    "sparse-maml": _maml("Sparse-MAML", preconditioner="sparse-maml"),
    "pamela": _maml("PAMELA", preconditioner="pamela"),
    "maml++": _maml("MAML++", own_settings=("preconditioner_lr", "anneal")),
    "anil": _maml("ANIL", adapts="head"),
    "boil": _maml("BOIL", adapts="body"),
    "cavia": _maml("CAVIA", preconditioner="cavia", adapts="context"),
    **_with_heads("", ""),
    **_with_heads("gap-", ", with GAP"),
    **_with_heads("approx-gap-", ", with Approximate GAP"),
    "protonet": Method("ProtoNet", "head", regresses=False),
    "ridge": Method("R2-D2 (ridge head)", "head", regresses=True, own_settings=("ridge_penalty",)),
    "ridge-mixture": Method("A mixture of ridge heads", "head", True, ("ridge_penalty", "experts")),
    "svm": Method("MetaOptNet (SVM head)", "head", regresses=False, own_settings=("svm_c",)),
    "classical": Method("Classical training", "classical", regresses=False),
    "classical-fc": Method("Classical training with R_FC", "classical", regresses=False, own_settings=("coefficient",)),
    "classical-hv": Method("Classical training with R_HV", "classical", regresses=False, own_settings=("coefficient",)),
    "reptile": Method("Reptile", "reptile", regresses=True),
    "reptile-wc": Method("Reptile with weight clustering", "reptile", regresses=True, own_settings=("coefficient",)),
}

MAML_FAMILY = [name for name, method in METHODS.items() if method.family == "maml"]
POLICY_METHODS = ("maml", "gap", "approx-gap", "cavia", "modgrad")

# Extractors give features of any size. These normalise them, so that one setting is fair to all.
FINE_TUNERS: dict[str, Callable[[], Head]] = {
    "svm": lambda: SVM(c=10.0, delta=0.1, normalize=True),
    "ridge": lambda: Ridge(penalty=0.1, normalize=True),
    "prototypes": lambda: Prototypes(scale=10.0, normalize=True),
    "steps": GradientSteps,
}


def fine_tuners_for(regression: bool) -> list[str]:
    return [name for name, build in FINE_TUNERS.items() if not regression or build().regresses]


def check_fine_tuner(name: str, regression: bool) -> str:
    name = name.lower()
    check_choice("--fine-tuner", name, FINE_TUNERS)
    if name not in (able := fine_tuners_for(regression)):
        raise FewstepError(f"The fine-tuner {name} classifies, and cannot do regression. These can: {', '.join(able)}.")
    return name
