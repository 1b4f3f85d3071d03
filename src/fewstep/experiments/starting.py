"""`--init`: the weights that a built-in backbone's body starts from."""

import logging
from pathlib import Path

import torch

from fewstep.data.seen import Seen
from fewstep.errors import FewstepError
from fewstep.experiments.assembly import blueprint_of
from fewstep.experiments.config import Config, flag
from fewstep.experiments.datasets import Data
from fewstep.experiments.leaks import seen_by
from fewstep.experiments.runs import CONFIG, Run, open_run
from fewstep.models.blueprint import Start, strip_prefix
from fewstep.models.hub import read_timm_resnet18
from fewstep.training import checkpoints

log = logging.getLogger("fewstep")

_TIMM = {"backbone": "resnet18", "width": 64, "channels": 3}


def read_start(data: Data) -> tuple[Start, list[Seen]]:
    """The start that the configuration names, once it is known to fit, and what it is known to have seen."""
    config, path = data.config, Path(data.config.init)
    if path.is_absolute() and not path.is_dir():
        raise FewstepError(
            f"--init {path} is not a folder. Give a run made by `fewstep train`, or timm/resnet18.a1_in1k."
        )
    if not path.is_dir() or ((path / CONFIG).is_file() and b'"format_version"' not in (path / CONFIG).read_bytes()):
        _check_settings(config, _TIMM)
        start, run = read_timm_resnet18(config.init), None
    else:
        start = _of_run(run := open_run(path), data)
    with torch.device("meta"):
        own = strip_prefix("body.", blueprint_of(config, data.layout).build(None).state_dict())
    for name in sorted(own.keys() | start.weights.keys()):
        theirs, ours = (tuple(side[name].shape) if name in side else "absent" for side in (start.weights, own))
        if theirs != ours:
            raise FewstepError(
                f"--init {config.init} does not fit this {config.backbone}: body.{name} is {theirs} there and {ours} "
                "here. Give the weights of the same backbone, trained on inputs of the same size."
            )
    return start, seen_by(run) if run else []


def _of_run(run: Run, data: Data) -> Start:
    if run.config.reinforcement:
        raise FewstepError(f"{run.folder} is a policy, and cannot start a backbone. Give --init another run.")
    if run.config.pretrained:
        raise FewstepError(
            f"{run.folder} has the pretrained backbone {run.config.backbone}, and --init starts only a built-in one. "
            "Give another run."
        )
    names = [
        "backbone",
        "width",
        *["depth"] * (run.config.backbone == "mlp"),
        *["channels"] * (run.config.dataset not in ("sinusoid", "table")),
    ]
    _check_settings(data.config, {name: getattr(run.config, name) for name in names})
    checkpoint = checkpoints.load(run.checkpoint("best"))
    layout = run.layout(checkpoint)
    if unfinished := run.unfinished():
        log.warning("%s", unfinished)
    weights = strip_prefix("model.body.", checkpoint.tensors["learner"])
    return Start(blueprint_of(run.config, layout).scaling, bool(layout.start and layout.start.saw_imagenet), weights)


def _check_settings(config: Config, needed: dict[str, object]) -> None:
    if differing := {name: value for name, value in needed.items() if getattr(config, name) != value}:
        theirs = " ".join(f"{flag(name)} {value}" for name, value in differing.items())
        ours = " ".join(f"{flag(name)} {getattr(config, name)}" for name in differing)
        raise FewstepError(f"--init {config.init} does not fit a run with {ours}. Give {theirs}, or another --init.")
