"""The heads that are chosen by name, and their settings.

Extractors give features of any size, so all of these normalise them. `FINE_TUNERS` are for scoring extractors on
balanced episodes, with one setting that is fair to all. `candidates` are for a user's support set: they centre the
features, balance the classes, and come with several settings for cross-validation to choose from.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from fewstep.errors import FewstepError, check_choice, option
from fewstep.heads import balanced
from fewstep.heads.base import Head
from fewstep.heads.fitted import FittedHead, FittedLinear, LinearMap
from fewstep.heads.gaussian_process.head import FittedGaussianProcess, GroupedGaussianProcess
from fewstep.heads.gradient_steps import GradientSteps
from fewstep.heads.prototypes import Prototypes
from fewstep.heads.ridge import Ridge
from fewstep.heads.svm import SVM

Fit = Callable[[Tensor, Tensor], FittedHead]  # from features and targets

# What a model's file may hold.
FITTED_HEADS: dict[str, type[FittedHead]] = {
    head.name: head for head in (FittedLinear, FittedGaussianProcess, GroupedGaussianProcess)
}

FINE_TUNERS: dict[str, Callable[[], Head]] = {
    "svm": lambda: SVM(c=10.0, delta=0.1, normalize=True),
    "ridge": lambda: Ridge(penalty=0.1, normalize=True),
    "prototypes": lambda: Prototypes(scale=10.0, normalize=True),
    "steps": GradientSteps,
}

ADAPT_HEADS = ("auto", "discriminant", "ridge", "prototypes", "svm", "steps")
_MAX_EXAMPLES_FOR_AUTO_SVM = 100  # its time grows with the cube


def fine_tuners_for(regression: bool) -> list[str]:
    return [name for name, build in FINE_TUNERS.items() if not regression or build().regresses]


def check_fine_tuner(name: str, regression: bool) -> str:
    name = name.lower()
    check_choice(option("fine_tuner"), name, FINE_TUNERS)
    if name not in (able := fine_tuners_for(regression)):
        raise FewstepError(f"The fine-tuner {name} classifies, and cannot do regression. These can: {', '.join(able)}.")
    return name


def candidates(method: str, y: Tensor, steps: int | None = None) -> dict[str, Fit]:
    """Return the settings of one of `ADAPT_HEADS`, by their descriptions. The first did best on other data."""
    regression = y.is_floating_point()
    if regression and method in ("discriminant", "prototypes", "svm"):
        raise FewstepError(f"The head {method} classifies, and cannot do regression. These can: auto, ridge, steps.")
    solvers: dict[str, dict[str, Callable[[Tensor, Tensor], LinearMap]]] = {
        "discriminant": {f"a discriminant with shrinkage {s}": partial(balanced.discriminant, s) for s in (1, 0.3, 3)},
        "ridge": {f"ridge with penalty {penalty}": partial(balanced.ridge, penalty) for penalty in (0.3, 0.03, 3)},
        "prototypes": {"prototypes": partial(balanced.centred, Prototypes(scale=5.0, normalize=True))},
        "svm": {f"an SVM with cost {c}": partial(balanced.centred, SVM(c, 0.1, normalize=True)) for c in (10, 0.3)},
        "steps": {
            f"{count} gradient steps on a linear head": partial(balanced.centred, GradientSteps(count))
            for count in ((100, 20, 500) if steps is None else (steps,))
        },
    }
    tried = [method]
    if method == "auto":
        tried = ["ridge"] if regression else ["discriminant", "ridge", "prototypes"]
        if not regression and len(y) <= _MAX_EXAMPLES_FOR_AUTO_SVM:
            tried.append("svm")
    return {text: partial(_as_module, solve) for name in tried for text, solve in solvers[name].items()}


def _as_module(solve: Callable[[Tensor, Tensor], LinearMap], features: Tensor, y: Tensor) -> FittedHead:
    return FittedLinear(*solve(features, y))
