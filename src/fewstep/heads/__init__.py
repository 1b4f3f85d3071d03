"""Heads: predictors that are fitted to one task's features, differentiably."""

from fewstep.heads.base import Head
from fewstep.heads.fitted import FittedHead, Output
from fewstep.heads.gaussian_process.head import GaussianProcess
from fewstep.heads.gradient_steps import GradientSteps
from fewstep.heads.prototypes import Prototypes
from fewstep.heads.ridge import Ridge
from fewstep.heads.ridge_mixture import RidgeMixture
from fewstep.heads.svm import SVM

__all__ = [
    "SVM",
    "FittedHead",
    "GaussianProcess",
    "GradientSteps",
    "Head",
    "Output",
    "Prototypes",
    "Ridge",
    "RidgeMixture",
]
