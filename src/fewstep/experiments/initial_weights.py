"""The setting `init`: the weights that a built-in backbone's body starts from."""

import logging
from pathlib import Path

import torch

from fewstep.data.seen import Seen
from fewstep.errors import FewstepError, option
from fewstep.experiments.config import Config
from fewstep.experiments.data import Data
from fewstep.experiments.leaks import seen_by
from fewstep.experiments.run import Run, is_published_model, open_run
from fewstep.models.blueprint import Start, strip_prefix
from fewstep.models.hub import read_timm_resnet18
from fewstep.training import checkpoints

log = logging.getLogger("fewstep")

_TIMM = {"backbone": "resnet18", "width": 64, "channels": 3}


def read_start(data: Data) -> tuple[Start, list[Seen]]:
    """The start that the configuration names, once it is known to fit, and what it is known to have seen."""
    inputs, path = data.config.inputs, Path(data.config.inputs.init)
    if path.is_absolute() and not path.is_dir():
        raise FewstepError(f"{option('init')} {path} is not a folder. Give a run, or timm/resnet18.a1_in1k.")
    if not path.is_dir() or is_published_model(path):
        _check_settings(data.config, _TIMM)
        start, run = read_timm_resnet18(inputs.init), None
    else:
        start = _start_of_run(run := open_run(path), data.config)
    with torch.device("meta"):
        own = strip_prefix("body.", inputs.blueprint(data.layout).build(None).state_dict())
    for name in sorted(own.keys() | start.weights.keys()):
        theirs, ours = (tuple(side[name].shape) if name in side else "absent" for side in (start.weights, own))
        if theirs != ours:
            raise FewstepError(
                f"{option('init')} {inputs.init} does not fit this {inputs.backbone}: body.{name} is {theirs} there "
                f"and {ours} here. Give the weights of the same backbone, trained on inputs of the same size."
            )
    return start, seen_by(run) if run else []


def _start_of_run(run: Run, config: Config) -> Start:
    inputs = run.config.inputs
    if inputs.reinforcement or run.config.fits_prior:
        kind = "a policy" if inputs.reinforcement else "a Gaussian process"
        raise FewstepError(f"{run.folder} is {kind}, and cannot start a backbone. Give {option('init')} another run.")
    if inputs.pretrained:
        raise FewstepError(
            f"{run.folder} has the pretrained backbone {inputs.backbone}, and {option('init')} starts only a built-in "
            "one. Give another run."
        )
    used = run.config.in_effect()
    _check_settings(config, {name: used[name] for name in ("backbone", "width", "depth", "channels") if name in used})
    checkpoint = checkpoints.load(run.checkpoint("best"))
    layout = run.layout(checkpoint)
    if unfinished := run.unfinished():
        log.warning("%s", unfinished)
    weights = strip_prefix("model.body.", checkpoint.tensors["learner"])
    return Start(inputs.blueprint(layout).scaling, bool(layout.start and layout.start.saw_imagenet), weights)


def _check_settings(config: Config, needed: dict[str, object]) -> None:
    if differing := {name: value for name, value in needed.items() if config[name] != value}:
        theirs = " ".join(f"{option(name)} {value}" for name, value in differing.items())
        ours = " ".join(f"{option(name)} {config[name]}" for name in differing)
        raise FewstepError(
            f"{option('init')} {config.inputs.init} does not fit a run with {ours}. Give {theirs}, or another "
            f"{option('init')}."
        )
