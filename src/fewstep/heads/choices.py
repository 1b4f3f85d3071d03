"""The heads that are chosen by name, and their settings.

Extractors give features of any size, so all of these normalise them. `FINE_TUNERS` are for scoring extractors on
balanced episodes, with one setting that is fair to all. `candidates` are for a user's support set: they centre the
features, balance the classes, and come with several settings for cross-validation to choose from.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fewstep.errors import FewstepError, check_choice, option
from fewstep.heads import balanced
from fewstep.heads.base import Head
from fewstep.heads.fitted import FittedHead, FittedLinear, LinearMap
from fewstep.heads.gaussian_process.head import FittedGaussianProcess, GroupedGaussianProcess
from fewstep.heads.gradient_steps import GradientSteps
from fewstep.heads.logistic import logistic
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

ADAPT_HEADS = ("auto", "discriminant", "logistic", "ridge", "prototypes", "svm", "steps")
_MAX_EXAMPLES_FOR_AUTO_SVM = 100  # its time grows with the cube
# Of examples × features × classes. Past the first, "auto" tries one head, and past the second that is the discriminant.
_MOST_TO_COMPARE, _MOST_FOR_LOGISTIC = 2e8, 1e9


def fine_tuners_for(regression: bool) -> list[str]:
    return [name for name, build in FINE_TUNERS.items() if not regression or build().regresses]


def check_fine_tuner(name: str, regression: bool) -> str:
    name = name.lower()
    check_choice(option("fine_tuner"), name, FINE_TUNERS)
    if name not in (able := fine_tuners_for(regression)):
        raise FewstepError(f"The fine-tuner {name} classifies, and cannot do regression. These can: {', '.join(able)}.")
    return name


def candidates(
    method: str, y: Tensor, steps: int | None = None, first: str = "discriminant", width: int = 1
) -> dict[str, Fit]:
    """Return the settings of one of `ADAPT_HEADS`, by their descriptions. The first did best on other data.

    For classes, "auto" starts from the head `first`, and tries fewer where there are many features of this `width`.
    """
    regression = y.is_floating_point()
    if regression and method in ("discriminant", "logistic", "prototypes", "svm"):
        raise FewstepError(f"The head {method} classifies, and cannot do regression. These can: auto, ridge, steps.")
    if y.dtype == torch.bool and method not in ("auto", "logistic"):
        raise FewstepError(f"The head {method} gives one class. For several labels, leave out {option('method')}.")
    solvers: dict[str, dict[str, Callable[[Tensor, Tensor], LinearMap]]] = {
        "discriminant": {f"a discriminant with shrinkage {s}": partial(balanced.discriminant, s) for s in (1, 0.3, 3)},
        "logistic": {f"logistic regression with penalty {p}": partial(logistic, p) for p in (0.03, 0.3, 0.003)},
        "ridge": {f"ridge with penalty {penalty}": partial(balanced.ridge, penalty) for penalty in (0.3, 0.03, 3)},
        "prototypes": {"prototypes": partial(balanced.centred, Prototypes(scale=5.0, normalize=True))},
        "svm": {f"an SVM with cost {c}": partial(balanced.centred, SVM(c, 0.1, normalize=True)) for c in (10, 0.3)},
        "steps": {
            f"{count} gradient steps on a linear head": partial(balanced.centred, GradientSteps(count))
            for count in ((100, 20, 500) if steps is None else (steps,))
        },
    }
    tried, work = [method], 0 if regression else len(y) * width * (y.shape[1] if y.ndim == 2 else int(y.max()) + 1)
    if method == "auto" and (regression or y.dtype == torch.bool):
        tried = ["ridge" if regression else "logistic"]
    elif method == "auto":
        tried = [first if work <= _MOST_FOR_LOGISTIC else "discriminant", "discriminant", "ridge", "prototypes"]
        tried += ["svm"] if len(y) <= _MAX_EXAMPLES_FOR_AUTO_SVM else []
    if method == "auto":  # logistic regression is the slowest to fit, and its penalty matters little
        solvers["logistic"] = dict(list(solvers["logistic"].items())[:1])
    fits = [(text, partial(_as_module, solve)) for name in tried for text, solve in solvers[name].items()]
    return dict(fits if work <= _MOST_TO_COMPARE else fits[:1])


def fit_default(method: str, features: Tensor, y: Tensor) -> FittedHead:
    """Fit one of `ADAPT_HEADS` with its first setting."""
    return next(iter(candidates(method, y).values()))(features, y)


def _as_module(solve: Callable[[Tensor, Tensor], LinearMap], features: Tensor, y: Tensor) -> FittedHead:
    return FittedLinear(*solve(features, y))
