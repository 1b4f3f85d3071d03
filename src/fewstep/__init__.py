"""Few-shot meta-learning on PyTorch.

The public names are those in `__all__` here and in `data`, `heads`, `measures`, `models`, `rl` and `testing`.
Each is imported when it is first used, so that the command can handle Ctrl-C before torch starts to load.
"""

import importlib
from typing import TYPE_CHECKING

from fewstep.version import __version__ as __version__

_SUBMODULES = ("data", "heads", "measures", "models", "rl")
_DEFINED_IN = {
    "load": "deploy.loading",
    "Model": "deploy.model",
    "Prediction": "deploy.model",
    "GroupedModel": "deploy.grouped",
    "Episode": "data.episode",
    "DivergenceError": "errors",
    "FewstepError": "errors",
    "Classical": "learners.classical",
    "HeadLearner": "learners.head_learner",
    "MAML": "learners.maml",
    "MAMLPlusPlus": "learners.maml_plus_plus",
    "Reptile": "learners.reptile",
    "ApproximateGAP": "rules.approximate_gap",
    "ALFA": "rules.alfa",
    "InnerRule": "rules.base",
    "Preconditioner": "rules.base",
    "InnerTask": "rules.task",
    "L2F": "rules.l2f",
    "MeTAL": "rules.metal",
    "CAVIA": "rules.cavia",
    "GAP": "rules.gap",
    "MetaCurvature": "rules.meta_curvature",
    "MetaSGD": "rules.meta_sgd",
    "ModGrad": "rules.modgrad",
    "MTNet": "rules.mt_net",
    "PAMELA": "rules.pamela",
    "SparseMAML": "rules.sparse",
    "TNet": "rules.t_net",
    "load_weights": "training.checkpoints",
    "Score": "training.evaluation",
    "evaluate": "training.evaluation",
    "cosine_decay": "training.schedules",
    "linear_decay": "training.schedules",
    "step_decay": "training.schedules",
    "Trainer": "training.trainer",
    "adapt": "api",
    "Classifier": "deploy.classifier",
    "Assessment": "analysis.assessment",
    "FewShotClassifier": "estimator",
    "load_learner": "experiments.run",
    "Result": "experiments.result",
    "train": "api",
    "compare": "api",
    "ComparisonResult": "api",
}

if TYPE_CHECKING:
    from fewstep import data as data
    from fewstep import heads as heads
    from fewstep import measures as measures
    from fewstep import models as models
    from fewstep import rl as rl
    from fewstep.analysis.assessment import Assessment as Assessment
    from fewstep.api import ComparisonResult as ComparisonResult
    from fewstep.api import compare as compare
    from fewstep.api import train as train
    from fewstep.data.episode import Episode as Episode
    from fewstep.deploy.classifier import Classifier as Classifier
    from fewstep.deploy.grouped import GroupedModel as GroupedModel
    from fewstep.deploy.loading import load as load
    from fewstep.deploy.model import Model as Model
    from fewstep.deploy.model import Prediction as Prediction
    from fewstep.errors import DivergenceError as DivergenceError
    from fewstep.errors import FewstepError as FewstepError
    from fewstep.estimator import FewShotClassifier as FewShotClassifier
    from fewstep.experiments.adapt import adapt as adapt
    from fewstep.experiments.result import Result as Result
    from fewstep.experiments.run import load_learner as load_learner
    from fewstep.learners.classical import Classical as Classical
    from fewstep.learners.head_learner import HeadLearner as HeadLearner
    from fewstep.learners.maml import MAML as MAML
    from fewstep.learners.maml_plus_plus import MAMLPlusPlus as MAMLPlusPlus
    from fewstep.learners.reptile import Reptile as Reptile
    from fewstep.rules.alfa import ALFA as ALFA
    from fewstep.rules.approximate_gap import ApproximateGAP as ApproximateGAP
    from fewstep.rules.base import InnerRule as InnerRule
    from fewstep.rules.base import Preconditioner as Preconditioner
    from fewstep.rules.cavia import CAVIA as CAVIA
    from fewstep.rules.gap import GAP as GAP
    from fewstep.rules.l2f import L2F as L2F
    from fewstep.rules.meta_curvature import MetaCurvature as MetaCurvature
    from fewstep.rules.meta_sgd import MetaSGD as MetaSGD
    from fewstep.rules.metal import MeTAL as MeTAL
    from fewstep.rules.modgrad import ModGrad as ModGrad
    from fewstep.rules.mt_net import MTNet as MTNet
    from fewstep.rules.pamela import PAMELA as PAMELA
    from fewstep.rules.sparse import SparseMAML as SparseMAML
    from fewstep.rules.t_net import TNet as TNet
    from fewstep.rules.task import InnerTask as InnerTask
    from fewstep.training.checkpoints import load_weights as load_weights
    from fewstep.training.evaluation import Score as Score
    from fewstep.training.evaluation import evaluate as evaluate
    from fewstep.training.schedules import cosine_decay as cosine_decay
    from fewstep.training.schedules import linear_decay as linear_decay
    from fewstep.training.schedules import step_decay as step_decay
    from fewstep.training.trainer import Trainer as Trainer
else:  # hidden from type checkers, which would otherwise accept any misspelt name
    __all__ = sorted(["__version__", *_SUBMODULES, *_DEFINED_IN])

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"fewstep.{name}")
        if name not in _DEFINED_IN:
            raise AttributeError(f"module 'fewstep' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"fewstep.{_DEFINED_IN[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
