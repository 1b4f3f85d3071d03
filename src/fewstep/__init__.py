"""Few-shot meta-learning on PyTorch.

The public names are those in `__all__` here and in `data`, `heads`, `measures`, `models`, `rl` and `testing`.
"""

from fewstep import data, heads, measures, models, rl
from fewstep.adapted.loading import load
from fewstep.adapted.model import Model, Prediction
from fewstep.data.episode import Episode
from fewstep.errors import DivergenceError, FewstepError
from fewstep.learners.classical import Classical
from fewstep.learners.head_learner import HeadLearner
from fewstep.learners.maml import MAML
from fewstep.learners.maml_plus_plus import MAMLPlusPlus
from fewstep.learners.reptile import Reptile
from fewstep.preconditioners.approximate_gap import ApproximateGAP
from fewstep.preconditioners.base import Preconditioner
from fewstep.preconditioners.cavia import CAVIA
from fewstep.preconditioners.gap import GAP
from fewstep.preconditioners.meta_curvature import MetaCurvature
from fewstep.preconditioners.meta_sgd import MetaSGD
from fewstep.preconditioners.modgrad import ModGrad
from fewstep.preconditioners.mt_net import MTNet
from fewstep.preconditioners.pamela import PAMELA
from fewstep.preconditioners.sparse import SparseMAML
from fewstep.preconditioners.t_net import TNet
from fewstep.training.checkpoints import load_weights
from fewstep.training.evaluation import Score, evaluate
from fewstep.training.schedules import cosine_decay, linear_decay, step_decay
from fewstep.training.trainer import Trainer
from fewstep.version import __version__
from fewstep.workflows.adapt import adapt
from fewstep.workflows.runs import load_learner

__all__ = [
    "CAVIA",
    "GAP",
    "MAML",
    "PAMELA",
    "ApproximateGAP",
    "Classical",
    "DivergenceError",
    "Episode",
    "FewstepError",
    "HeadLearner",
    "MAMLPlusPlus",
    "MTNet",
    "MetaCurvature",
    "MetaSGD",
    "ModGrad",
    "Model",
    "Preconditioner",
    "Prediction",
    "Reptile",
    "Score",
    "SparseMAML",
    "TNet",
    "Trainer",
    "__version__",
    "adapt",
    "cosine_decay",
    "data",
    "evaluate",
    "heads",
    "linear_decay",
    "load",
    "load_learner",
    "load_weights",
    "measures",
    "models",
    "rl",
    "step_decay",
]
