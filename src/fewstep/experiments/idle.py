"""Which settings a configuration does not read."""

from typing import TYPE_CHECKING

from fewstep.experiments.methods import METHODS

if TYPE_CHECKING:
    from fewstep.experiments.config import Config

_FOR_IMAGES = {"image_size", "channels", "invert", "standardize", "rotations", "flips", "crop", "jitter"}
_FOR_FIXED_SHAPES = {"shots", "test_queries", "uneven", "invert", "rotations", "flips", "jitter"}
_FOR_VARYING_SHAPES = {"noise", "train_sources", "test_sources", "max_ways", "max_support", "max_queries"}
_FOR_TRPO = {"max_kl", "cg_steps", "damping", "backtracks", "backtrack_factor", "curvature_tasks"}
_FOR_POLICIES = {"env", "rollouts", "horizon", "reward", "frame_skip", "discount", "gae_lambda", "inner_loss"}
_FOR_POLICIES |= {"preconditioner_optimizer", *_FOR_TRPO}
_FOR_ALL = {"dataset", "method", "width", "depth", "iterations", "batch_size", "seed", "engine"}
_FOR_ALL |= {"validate_every", "validation_episodes", "test_episodes"}


def idle_settings(config: "Config") -> set[str]:
    if config.reinforcement:
        return vars(config).keys() - _read_by_policy(config)
    optional = {name for method in METHODS.values() for name in method.settings}
    idle = optional - set(METHODS[config.method].settings) | (set() if config.optimizer == "sgd" else {"momentum"})
    idle |= {"width", "normalization"} if config.pretrained else {"blocks"}
    idle |= {"standardize"} if config.pretrained or config.init else set()
    idle |= set() if config.backbone == "mlp" else {"depth"}
    idle |= _FOR_IMAGES if config.dataset in ("sinusoid", "table") else set()
    idle |= set() if config.dataset == "table" else {"task", "ignore", "categorical", "classify"}
    idle |= set() if config.episode_ways else {"ways", "train_ways", "uneven"}
    idle |= _FOR_FIXED_SHAPES if config.varying else _FOR_VARYING_SHAPES
    if config.varying and METHODS[config.method].family != "classical":
        idle |= {"train_ways", "train_shots", "queries"}
    return idle | _FOR_POLICIES


def _read_by_policy(config: "Config") -> set[str]:
    method = METHODS[config.method]
    option = {"environment": "env", "navigation": "reward"}.get(config.dataset, "frame_skip")
    idle = {"env", "reward", "frame_skip"} - {option}
    idle |= set() if method.preconditioner else {"preconditioner_optimizer"}
    idle |= set() if config.preconditioner_optimizer == "adam" else {"preconditioner_lr"}
    return (_FOR_ALL | _FOR_POLICIES | set(method.settings)) - idle
