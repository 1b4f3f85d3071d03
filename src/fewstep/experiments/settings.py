"""The settings of a run that do not belong to a kind of input, grouped by the part that reads them."""

from dataclasses import dataclass
from typing import Literal

from fewstep.engine.engine import EngineChoice
from fewstep.engine.precision import Precision
from fewstep.learners.base import Optimizer
from fewstep.learners.normalization import Normalization
from fewstep.settings import setting

Schedule = Literal["constant", "cosine", "linear", "step", "metaoptnet", "clustering"]


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """Method"""

    method: str = setting("gap", "how the model adapts: a name from the list below, or your own rule as FILE.py:CLASS")
    steps: int = setting(5, "inner steps in training", 0, 1000)
    test_steps: int = setting(10, "inner steps in validation and testing", 0, 10_000)
    inner_lr: float = setting(0.01, "the learning rate α of the inner steps")
    rank: int = setting(0, "of the adapters that tune a pretrained backbone; 0 to train --blocks instead", 0, 256)
    first_order: bool = setting(False, "treat the inner gradients as constants")
    normalization: Normalization = setting("support", "where BatchNorm takes its statistics from")
    adapted: tuple[str, ...] = setting((), "the weights that inner steps change; by default all", placeholder="PATTERN")
    preconditioned: tuple[str, ...] = setting(
        (), "the weights that are preconditioned; by default the method chooses", placeholder="PATTERN"
    )
    gradient: Literal["exact", "detached"] = setting("exact", "the form of GAP's meta-gradient")
    tau: float = setting(0.01, "the damping τ of GAP's exact meta-gradient")
    mode: int = setting(1, "the unfolding mode of GAP and Approximate GAP", 1, 4)
    context: int = setting(100, "the length of CAVIA's or ModGrad's context vector", 1, 10_000)
    query_loss: bool = setting(False, "MeTAL also adapts to the unlabelled queries, which is transductive")
    anneal: int = setting(5000, "iterations after which MAML++ counts only the last step's loss", 0, 10**9)
    logit_scale: float = setting(1.0, "the first value of the learned factor on a head's logits", 1e-9, 10**9)
    ridge_penalty: float = setting(1.0, "the first value of the ridge head's learned λ", 1e-9, 10**9)
    experts: int = setting(16, "the ridge heads in a mixture", 1, 1000)
    svm_c: float = setting(0.1, "the SVM head's cost C", 1e-9, 10**9)
    head: Literal["svm", "ridge", "prototypes", "steps"] = setting(
        "prototypes", "what the classical methods fit to each task"
    )
    class_probabilities: bool = setting(
        False, "a classical method's head also sees the training classes' probabilities"
    )
    coefficient: float = setting(0.0, "the weight of R_FC, of R_HV, or of weight clustering")
    inner_batch: int = setting(10, "support examples in an inner step of Reptile", 1, 100_000)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """Training"""

    iterations: int = setting(70_000, "outer updates in all; raise it to extend a run", 1, 10**9)
    batch_size: int = setting(4, "tasks in an outer update", 1, 10_000)
    seed: int = setting(0, "for the initial weights and the training tasks", 0, 2**63 - 1)
    preconditioner_lr: float = setting(1e-3, "the outer learning rate of the preconditioner or rule")
    validate_every: int = setting(5000, "iterations between validations", 1)
    validation_episodes: int = setting(200, "tasks in a validation", 2, 100_000)
    test_episodes: int = setting(600, "tasks in the test that follows training", 2, 10**6)
    engine: EngineChoice = setting("auto", "auto compiles the meta-gradient where that is faster")
    device: str = setting("cpu", "such as cpu, cuda or cuda:1")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Outer optimiser"""

    optimizer: Optimizer = setting("adam", "the optimiser of the outer updates")
    lr: float = setting(1e-3, "the outer learning rate of the weights")
    momentum: float = setting(0.0, "Nesterov's momentum, for SGD", 0, 0.9999)
    weight_decay: float = setting(0.0, "this multiple of the model's weights is added to their gradient")
    clip: float = setting(0.0, "the largest norm of the meta-gradient; 0 for no clipping")
    schedule: Schedule = setting("constant", "how the outer learning rates fall")
    decay_every: int = setting(1, "the schedule moves once in this many iterations", 1)
    decay_factor: float = setting(0.8, "what the step schedule multiplies by", 0, 1)
    precision: Precision = setting("fp32", "with bf16, the model's layers multiply in bfloat16 in training")
    chunk_size: int = setting(0, "the most tasks to compute at once; 0 chooses by speed and memory")


@dataclass(frozen=True, kw_only=True)
class TrpoSettings:
    """TRPO, the outer optimiser of a policy"""

    max_kl: float = setting(0.01, "the limit on the KL between adapted policies in one update", 1e-12, 1000)
    cg_steps: int = setting(10, "conjugate-gradient steps", 1, 10_000)
    damping: float = setting(1e-5, "is added to the diagonal of the KL's Hessian")
    backtracks: int = setting(15, "how often an update may be shortened", 0, 1000)
    backtrack_factor: float = setting(0.8, "what each shortening multiplies it by", 0, 1)
    curvature_tasks: int = setting(0, "the tasks of a batch that give the Hessian; 0 for all", 0, 10_000)
    preconditioner_optimizer: Literal["adam", "trpo"] = setting("adam", "what trains a policy's preconditioner")
