"""The methods and the fine-tuners, by the names that the command line knows them by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fewstep.errors import FewstepError, check_choice
from fewstep.heads import SVM, GradientSteps, Prototypes, Ridge
from fewstep.heads.base import Head

MethodName = Literal[
    "maml",
    "gap",
    "approx-gap",
    "protonet",
    "ridge",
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
_PRECONDITIONER = ("preconditioned", "preconditioner_lr", "mode")


@dataclass(frozen=True)
class Method:
    title: str
    family: Family
    regresses: bool
    own_settings: tuple[str, ...] = ()

    @property
    def settings(self) -> tuple[str, ...]:
        """The fields of the configuration that it reads, and that some other method does not."""
        return _FAMILY_SETTINGS[self.family] + self.own_settings

    @property
    def takes_steps(self) -> bool:
        return self.family in ("maml", "reptile")

    @property
    def any_ways(self) -> bool:
        """Its output layer is made for each task, so tasks may differ in their number of classes."""
        return not self.takes_steps


METHODS: dict[str, Method] = {
    "maml": Method("MAML", "maml", regresses=True),
    "gap": Method("GAP", "maml", regresses=True, own_settings=(*_PRECONDITIONER, "gradient", "tau")),
    "approx-gap": Method("Approximate GAP", "maml", regresses=True, own_settings=_PRECONDITIONER),
    "protonet": Method("ProtoNet", "head", regresses=False),
    "ridge": Method("R2-D2 (ridge head)", "head", regresses=True, own_settings=("ridge_penalty",)),
    "svm": Method("MetaOptNet (SVM head)", "head", regresses=False, own_settings=("svm_c",)),
    "classical": Method("Classical training", "classical", regresses=False),
    "classical-fc": Method("Classical training with R_FC", "classical", regresses=False, own_settings=("coefficient",)),
    "classical-hv": Method("Classical training with R_HV", "classical", regresses=False, own_settings=("coefficient",)),
    "reptile": Method("Reptile", "reptile", regresses=True),
    "reptile-wc": Method("Reptile with weight clustering", "reptile", regresses=True, own_settings=("coefficient",)),
}

# Extractors give features of any size. These normalise them, so that one setting is fair to all.
FINE_TUNERS: dict[str, Callable[[], Head]] = {
    "svm": lambda: SVM(c=10.0, delta=0.1, normalize=True),
    "ridge": lambda: Ridge(penalty=0.1, normalize=True),
    "prototypes": lambda: Prototypes(scale=10.0, normalize=True),
    "steps": GradientSteps,
}


def fine_tuners_for(regression: bool) -> list[str]:
    return [name for name, build in FINE_TUNERS.items() if not regression or build()._regresses]


def check_fine_tuner(name: str, regression: bool) -> str:
    name = name.lower()
    check_choice("--fine-tuner", name, FINE_TUNERS)
    if name not in (able := fine_tuners_for(regression)):
        raise FewstepError(f"The fine-tuner {name} classifies, and cannot do regression. These can: {', '.join(able)}.")
    return name
