"""The typed configuration of a run. Every field is also a flag and a key of a recipe file."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from fewstep.engine.engine import EngineChoice
from fewstep.engine.precision import Precision
from fewstep.errors import FewstepError, check_choice, did_you_mean, option
from fewstep.experiments.idle import idle_settings
from fewstep.experiments.methods import METHODS, POLICY_METHODS, FineTuner, MethodName
from fewstep.learners.base import Optimizer
from fewstep.learners.normalization import Normalization
from fewstep.models.blueprint import BUILT_IN
from fewstep.rl.navigation import Reward

Environment = Literal["navigation", "cheetah-direction", "cheetah-velocity", "environment"]
Dataset = Literal["sinusoid", "omniglot", "cifar-fs", "fc100", "images", "meta-dataset", "table", Environment]

_TITLES = {
    "sinusoid": "sinusoids",
    "omniglot": "Omniglot",
    "cifar-fs": "CIFAR-FS",
    "fc100": "FC100",
    "meta-dataset": "Meta-Dataset",
    "table": "a table",
    "cheetah-direction": "the cheetah's direction",
    "cheetah-velocity": "the cheetah's velocity",
}


def _field(default: Any, text: str, low: float = 0, high: float = math.inf) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, "range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Config:
    """A field's default is what a saved run that lacks the field was trained with, so defaults never change.

    The upper limits are far above real use. They turn a slip of the finger into a message.
    """

    dataset: Dataset = _field("sinusoid", "the kind of tasks")
    data: str = _field("", "a folder, zip or manifest of images, a table, or a benchmark's files if they are at hand")
    target: str = _field("", "a table's column to predict, or a manifest's column of labels")
    task: str = _field("", "the column that says whose a row is; without it, the target's values are the classes")
    ignore: tuple[str, ...] = _field((), "columns to leave out")
    categorical: tuple[str, ...] = _field((), "columns whose numbers are names, such as postcodes")
    classify: bool = _field(False, "the target's values are classes, although they are numbers")
    ways: int = _field(5, "classes per task", 2, 10_000)
    shots: int = _field(10, "support examples per class, or per wave or --task", 1, 10_000)
    queries: int = _field(10, "query examples per class, or per wave or --task, in training", 1, 10_000)
    test_queries: int = _field(100, "the same in validation and testing", 1, 10_000)
    train_ways: int = _field(0, "classes per training task or classical batch; 0 for --ways", 0, 10_000)
    train_shots: int = _field(0, "support examples in training; 0 for --shots", 0, 10_000)
    uneven: bool = _field(False, "a class with too few examples for its queries repeats them")
    image_size: int = _field(28, "images are resized to this many pixels square", 1, 1024)
    channels: int = _field(1, "1 for grey, 3 for colour", 1, 3)
    invert: bool = _field(False, "swap dark and light")
    standardize: bool = _field(False, "a built-in backbone standardises pixels by ImageNet's mean and deviation")
    rotations: bool = _field(False, "each training class turned by 90°, 180° and 270° is three more classes")
    flips: bool = _field(False, "mirror half of the training images")
    crop: int = _field(0, "pad training images by this many pixels, and crop them at random", 0, 1024)
    jitter: float = _field(0.0, "how far the brightness, contrast and saturation of training images vary", 0, 1)
    noise: float = _field(0.0, "meta-dataset: the deviation of the noise on training images, from -1 to 1", 0, 10)
    train_sources: tuple[str, ...] = _field((), "meta-dataset: the folders of --data that train; by default the rest")
    test_sources: tuple[str, ...] = _field((), "meta-dataset: those that only test; by default the rest")
    max_ways: int = _field(50, "meta-dataset: the most classes in a task, and --ways is the least", 2, 10_000)
    max_support: int = _field(500, "meta-dataset: the most support examples in a task", 2, 100_000)
    max_queries: int = _field(10, "meta-dataset: the most query examples per class", 1, 10_000)
    split_seed: int = _field(0, "deals classes to the splits, where the data has no split of its own", 0, 2**63 - 1)

    env: str = _field("", "your own Gymnasium environment, as FILE.py:NAME or MODULE:NAME")
    rollouts: int = _field(20, "a policy's episodes per task and adaptation step", 1, 10_000)
    horizon: int = _field(0, "the time steps after which a task is over; 0 for the environment's limit", 0, 10**6)
    reward: Reward = _field("squared", "navigation: minus the squared distance, or minus the distance")
    frame_skip: int = _field(1, "the cheetah: physics steps of 0.01 s in a time step", 1, 100)
    discount: float = _field(0.99, "a policy's discount γ", 0, 1)
    gae_lambda: float = _field(1.0, "λ of generalised advantage estimation", 0, 1)

    method: MethodName = _field("gap", "how the model adapts")
    backbone: str = _field("mlp", f"{', '.join(BUILT_IN)}, or a pretrained model's hub name or folder")
    init: str = _field("", "a run, or timm/resnet18.a1_in1k, that a built-in backbone's body starts from")
    blocks: int = _field(0, "how many of a pretrained backbone's last blocks train; the rest are frozen", 0, 1000)
    width: int = _field(40, "hidden units, or channels in the first block", 1, 8192)
    depth: int = _field(2, "hidden layers of the mlp", 1, 100)
    steps: int = _field(5, "inner steps in training", 0, 1000)
    test_steps: int = _field(10, "inner steps in validation and testing", 0, 10_000)
    inner_lr: float = _field(0.01, "the inner rate α")
    inner_loss: Literal["log", "ratio"] = _field(
        "log", "a policy's: A·π/π₀, or the papers' A·log π as in -paper recipes"
    )
    first_order: bool = _field(False, "treat the inner gradients as constants")
    normalization: Normalization = _field("support", "where BatchNorm takes its statistics from")
    adapted: tuple[str, ...] = _field((), "name patterns for what the inner loop changes; by default all")
    preconditioned: tuple[str, ...] = _field((), "name patterns for what is preconditioned; by default hidden weights")
    gradient: Literal["exact", "detached"] = _field("exact", "the form of GAP's meta-gradient")
    tau: float = _field(0.01, "the damping τ of GAP's exact meta-gradient")
    mode: int = _field(1, "the unfolding mode of GAP and Approximate GAP", 1, 4)
    context: int = _field(100, "the length of CAVIA's or ModGrad's context vector", 1, 10_000)
    anneal: int = _field(5000, "iterations after which MAML++ counts only the last step's loss", 0, 10**9)
    logit_scale: float = _field(1.0, "where the learned factor on a head's logits starts", 1e-9, 10**9)
    ridge_penalty: float = _field(1.0, "where the ridge head's learned λ starts", 1e-9, 10**9)
    experts: int = _field(16, "the ridge heads in a mixture", 1, 1000)
    svm_c: float = _field(0.1, "the SVM head's cost C", 1e-9, 10**9)
    head: FineTuner = _field("prototypes", "what the classical methods fit to each task")
    coefficient: float = _field(0.0, "the weight of R_FC, of R_HV, or of weight clustering")
    inner_batch: int = _field(10, "support examples per inner step of Reptile", 1, 100_000)

    iterations: int = _field(70_000, "outer updates in all; raise it to extend a run", 1, 10**9)
    batch_size: int = _field(4, "tasks per outer update", 1, 10_000)
    optimizer: Optimizer = _field("adam", "the outer optimiser")
    lr: float = _field(1e-3, "the outer rate β₁ of the weights")
    preconditioner_lr: float = _field(1e-3, "the outer rate β₂ of the preconditioner")
    momentum: float = _field(0.0, "Nesterov's momentum, for SGD", 0, 0.9999)
    weight_decay: float = _field(0.0, "this multiple of the model's weights is added to their gradient")
    clip: float = _field(0.0, "the largest norm of the meta-gradient; 0 for no clipping")
    schedule: Literal["constant", "cosine", "linear", "step", "metaoptnet", "clustering"] = _field(
        "constant", "how the outer rates fall"
    )
    decay_every: int = _field(1, "the schedule moves once in this many iterations", 1)
    decay_factor: float = _field(0.8, "what the step schedule multiplies by", 0, 1)
    max_kl: float = _field(0.01, "TRPO: the limit on the KL between adapted policies in one update", 1e-12, 1000)
    cg_steps: int = _field(10, "TRPO: conjugate-gradient steps", 1, 10_000)
    damping: float = _field(1e-5, "TRPO: is added to the diagonal of the KL's Hessian")
    backtracks: int = _field(15, "TRPO: how often an update may be shortened", 0, 1000)
    backtrack_factor: float = _field(0.8, "TRPO: what each of those multiplies it by", 0, 1)
    curvature_tasks: int = _field(0, "TRPO: the tasks of a batch that give the Hessian; 0 for all", 0, 10_000)
    preconditioner_optimizer: Literal["adam", "trpo"] = _field("adam", "what moves a policy's preconditioner")
    validate_every: int = _field(5000, "iterations between validations", 1)
    validation_episodes: int = _field(200, "tasks per validation", 2, 100_000)
    test_episodes: int = _field(600, "test tasks scored when training ends", 2, 10**6)
    seed: int = _field(0, "for the initial weights and the training tasks", 0, 2**63 - 1)
    engine: EngineChoice = _field("auto", "auto compiles the meta-gradient where that is faster")
    precision: Precision = _field("fp32", "with bf16, the model's layers multiply in bfloat16 in training")
    chunk_size: int = _field(0, "the most tasks to compute at once; 0 chooses by speed and memory")
    device: str = _field("cpu", "such as cpu, cuda or cuda:1")

    def __post_init__(self) -> None:
        for field in FIELDS.values():
            object.__setattr__(self, field.name, _typed(field, getattr(self, field.name)))
        if not is_pretrained(self.backbone):
            object.__setattr__(self, "backbone", self.backbone.lower())
            if self.backbone not in BUILT_IN:
                raise FewstepError(
                    f"Unknown --backbone {self.backbone!r}.{did_you_mean(self.backbone, BUILT_IN)} Choose from: "
                    f"{', '.join(BUILT_IN)}, or give a folder or a hub name, such as facebook/dinov2-small."
                )
        if self.reinforcement:
            self._check_policy()
        elif self.env:
            raise FewstepError(f"--env is for a policy, and these tasks are {self.dataset}. Leave one out.")
        if self.dataset in ("sinusoid", "table") and self.backbone != "mlp":
            raise FewstepError(f"The backbone {self.backbone} takes images, not {self.dataset}s. Use --backbone mlp.")
        if self.pretrained and self.channels != 3:
            raise FewstepError("A pretrained backbone takes colour images, grey ones too. Leave out --channels.")
        if self.standardize and self.channels != 3:
            raise FewstepError(
                "ImageNet's mean and deviation are for colour images. Give --channels 3, or --no-standardize."
            )
        if self.by_task and self.classify and METHODS[self.method].family == "classical":
            raise FewstepError(
                f"{self.method} needs new classes to test on. Leave out --task, or use {option('method')} maml."
            )
        if self.regression and not METHODS[self.method].regresses:
            able = ", ".join(name for name, method in METHODS.items() if method.regresses)
            raise FewstepError(f"The method {self.method} classifies, and cannot do regression. These can: {able}.")
        if self.train_ways == 1:
            raise FewstepError("--train-ways must be at least 2, or 0 for as many as --ways.")
        if self.train_ways not in (0, self.ways) and not METHODS[self.method].any_ways:
            raise FewstepError(f"{self.method} has one output per class, so --train-ways cannot differ from --ways.")
        if self.steps == 0 and self.method in ("pamela", "maml++"):
            raise FewstepError(f"{self.method} learns rates for each inner step, so --steps must be at least 1.")
        if self.schedule == "step" and self.decay_every == 1:
            raise FewstepError("The step schedule would shrink the rates at every iteration. Set --decay-every.")
        if self.init and self.pretrained:
            raise FewstepError(f"--init starts a built-in backbone, and {self.backbone} is pretrained. Leave one out.")
        if self.varying:
            self._check_varying()

    def _check_policy(self) -> None:
        if self.method not in POLICY_METHODS:
            raise FewstepError(f"{self.method} cannot train a policy. These can: {', '.join(POLICY_METHODS)}.")
        if self.backbone != "mlp" or self.init or self.data:
            raise FewstepError("A policy is an MLP that starts afresh. Leave out --backbone, --init and --data.")
        if self.device != "cpu":
            raise FewstepError("A policy trains and adapts on the CPU. Leave out --device.")
        if self.env and self.dataset != "environment":
            raise FewstepError(f"These tasks are {self.dataset}, which is built in. Leave out --env, or the recipe.")

    def _check_varying(self) -> None:
        if not METHODS[self.method].any_ways:
            able = ", ".join(name for name, method in METHODS.items() if method.any_ways)
            raise FewstepError(
                f"{self.method} has a fixed number of outputs, and Meta-Dataset's tasks differ in their ways. "
                f"These methods take any number: {able}."
            )
        if not self.ways <= self.max_ways <= self.max_support:
            raise FewstepError(
                f"--max-ways is {self.max_ways}, but it must be from --ways ({self.ways}) to --max-support "
                f"({self.max_support}), since every class needs a support example. Change one of them."
            )
        if other := [flag(name) for name in ("invert", "rotations", "flips", "jitter") if getattr(self, name)]:
            raise FewstepError(f"Meta-Dataset changes images by --noise and --crop alone. Leave out {other[0]}.")
        if self.crop >= self.image_size:
            raise FewstepError(f"A crop of {self.crop} px could lose a whole image. Lower --crop.")

    @property
    def reinforcement(self) -> bool:
        return self.dataset in get_args(Environment)

    @property
    def task_name(self) -> str:
        return self.env.rpartition(":")[2] or _TITLES.get(self.dataset, self.dataset)

    @property
    def varying(self) -> bool:
        """Ways and shots differ from task to task."""
        return self.dataset == "meta-dataset"

    @property
    def task_shape(self) -> str:
        if self.varying:
            return f"{self.ways}- to {self.max_ways}-way, up to {self.max_support} support examples"
        return f"{self.ways}-way {self.shots}-shot" if self.episode_ways else f"{self.shots}-shot"

    @property
    def by_task(self) -> bool:
        """An episode holds the rows of one patient, machine or other task."""
        return self.dataset == "table" and bool(self.task)

    @property
    def regression(self) -> bool:
        return self.dataset == "sinusoid" or (self.by_task and not self.classify)

    @property
    def episode_ways(self) -> int | None:
        """None where an episode is not a draw of classes."""
        return None if self.dataset == "sinusoid" or self.by_task else self.ways

    @property
    def pretrained(self) -> bool:
        return self.backbone not in BUILT_IN

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        for name in changes:
            if name not in FIELDS:
                raise FewstepError(
                    f"Unknown setting {name!r}.{did_you_mean(name, FIELDS)} `fewstep train --help` lists them."
                )
        return dataclasses.replace(self, **changes)

    def in_effect(self) -> dict[str, Any]:
        """The settings, less those that only another method, optimiser, backbone or kind of data reads."""
        idle = idle_settings(self)
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in idle}


FIELDS = {field.name: field for field in dataclasses.fields(Config)}


def is_pretrained(backbone: str) -> bool:
    """A hub name has a slash, and so has a folder's path once it is absolute."""
    return "/" in backbone or "\\" in backbone


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _typed(field: dataclasses.Field[Any], value: Any) -> Any:
    kind: Any = field.type
    name = option(field.name)
    if get_origin(kind) is Literal:
        choice = value.lower().replace("_", "-") if isinstance(value, str) else value
        check_choice(name, choice, get_args(kind))
        return choice
    if get_origin(kind) is tuple:
        patterns = [value] if isinstance(value, str) else value
        if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
            raise FewstepError(f"{name} must be a list of names, not {value!r}.")
        return tuple(patterns)
    if kind in (int, float) and type(value) in (int, float):
        low, high = field.metadata["range"]
        if not low <= value <= min(high, 1e300):
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
            raise FewstepError(f"{name} must be {limits}, not {value!r}.")
        if kind(value) == value:
            return kind(value)
    if type(value) is not kind:
        expected = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}[kind]
        remedy = " Leave out the quotes." if isinstance(value, str) else ""
        raise FewstepError(f"{name} must be {expected}, not {value!r}.{remedy}")
    return value
