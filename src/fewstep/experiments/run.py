"""The run folder: what it records, and reading it."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fewstep.data.stream import SPLITS
from fewstep.errors import FewstepError, advice, check_choice, option
from fewstep.experiments.build import build_learner
from fewstep.experiments.config import FIELDS, Config
from fewstep.experiments.migrations import migrated
from fewstep.experiments.user_rules import Fingerprint, load_rule, rule_fingerprint, same_fingerprint
from fewstep.files import first_bytes, is_foreign, write_whole
from fewstep.inputs.kind import Layout
from fewstep.learners.base import Learner
from fewstep.models.blueprint import Start, strip_prefix
from fewstep.models.hub import Backbone
from fewstep.models.pretrained_net import Architecture
from fewstep.training import checkpoints
from fewstep.training.checkpoint_folder import check_best_kept
from fewstep.training.checkpoints import BEST, FORMAT_VERSION, LATEST, METRICS
from fewstep.training.trainer import usable_device
from fewstep.version import __version__

log = logging.getLogger("fewstep")

CONFIG = "config.json"
SPLIT = "split.json"
LAYOUT = "layout.json"
START = "init.json"
REPORT = "report.html"
SCORES = "scores.json"

SAW_IMAGENET = (
    "The backbone was pretrained on all of ImageNet, so it has seen ImageNet's test classes, which include those of "
    "mini-ImageNet and tiered-ImageNet."
)

Which = Literal["best", "latest"]


class Superseded(NamedTuple):
    """A setting that was changed on resuming, and that shaped the iterations made until then."""

    setting: str
    value: object
    until: int

    def __str__(self) -> str:
        if self.setting == "iterations":
            return f"The schedule was set for {self.value:,} iterations, and was stretched after {self.until:,}."
        return f"Until iteration {self.until:,}, {self.setting} was {self.value}."


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    engine: str | None = None  # the path taken, once a step has been made
    superseded: tuple[Superseded, ...] = ()
    origin: str | None = None  # the checksum of the pretrained or `init` weights that it started from
    recorded: bool = False  # whether it has written a record of the examples that it has seen
    rule: Fingerprint | None = None  # of a user's own rule
    format_version: int = FORMAT_VERSION  # as it was read

    def save(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "fewstep_version": __version__,
            "engine": self.engine,
            "config": self.config.values,
            "superseded": [dict(zip(Superseded._fields, each, strict=True)) for each in self.superseded],
            "origin": self.origin,
            "recorded": self.recorded,
            "rule": self.rule,
        }
        write_json(self.folder / CONFIG, record)

    def split(self) -> dict[str, dict[str, str]]:
        """Under "train", "val" and "test", the fingerprint of each class or task by its name."""
        split = _read_json(self.folder / SPLIT)
        if not all(isinstance(split.get(part), dict) for part in SPLITS):
            raise FewstepError(f"{self.folder / SPLIT} lacks the classes of a split. Restore a copy.")
        return split

    def history(self) -> list[dict[str, Any]]:
        try:
            return [dict(json.loads(line)) for line in (self.folder / METRICS).read_bytes().splitlines()]
        except (FileNotFoundError, ValueError, TypeError, RecursionError) as error:
            raise FewstepError(
                f"{self.folder / METRICS} is missing or damaged. The run's `{_train()}` command rewrites it."
            ) from error

    def checkpoint(self, which: Which) -> Path:
        """The file of the best or the latest weights. Until the first validation, the best is the latest."""
        check_choice("checkpoint", which, ("best", "latest"))
        best, latest = self.folder / BEST, self.folder / LATEST
        if which == "best" and best.exists():
            return best
        if not latest.exists():
            if best.exists() or (self.folder / METRICS).exists():
                raise FewstepError(f"{self.folder / (BEST if which == 'best' else LATEST)} is missing. Restore a copy.")
            raise FewstepError(f"{self.folder} has no checkpoint yet. Run its `{_train()}` command again.")
        if which == "best":
            check_best_kept(checkpoints.load(latest, frozen=False))
        return latest

    def unfinished(self) -> str | None:
        """A sentence that says so, if training has not reached its last iteration."""
        made, planned = 0, self.config.training.iterations
        with contextlib.suppress(FewstepError):
            made = max((row.get("iteration", 0) for row in self.history()), default=0)
        for name in (LATEST, BEST):  # the metrics are quicker to read, but they may lag or be gone
            if made < planned:
                with contextlib.suppress(FewstepError):
                    made = max(made, checkpoints.load(self.folder / name, frozen=False).state["iteration"])
        if made >= planned:
            return None
        return f"The run {self.folder} is unfinished: it has made {made:,} of its {planned:,} iterations."

    def layout(self, checkpoint: checkpoints.Checkpoint | None = None) -> Layout:
        """The layout as it was recorded. A pretrained backbone's weights come from a checkpoint, not from the hub."""
        inputs, path = self.config.inputs, self.folder / LAYOUT
        classes = len(self.split()["train"]) if self.config.method.family == "classical" else 0
        absent = not inputs.preparation_key or (self.format_version == 1 and not path.exists())
        record, start = {} if absent else _read_json(path), self.start()
        try:
            preparation = inputs.read_preparation(record.get(inputs.preparation_key))
            if not inputs.pretrained:
                return Layout(classes, preparation, start=start)
            architecture = Architecture(**record["architecture"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise FewstepError(
                f"{path} is damaged ({'it is missing' if absent else error}). Restore a copy."
            ) from error
        which: Which = "best" if (self.folder / BEST).exists() else "latest"  # both give the frozen weights
        tensors = (checkpoint or checkpoints.load(self.checkpoint(which))).tensors["learner"]
        return Layout(classes, preparation, Backbone(architecture, strip_prefix("model.body.", tensors)))

    def start(self) -> Start | None:
        """What `init` brought, less the weights."""
        if not self.config.inputs.init:
            return None
        record = _read_json(self.folder / START)
        try:
            return Start.from_record(record)
        except (KeyError, TypeError, ValueError) as error:
            raise FewstepError(f"{self.folder / START} is damaged ({error}). Restore a copy.") from error

    def caveats(self) -> list[str]:
        """What every result of this run must say."""
        leak = SAW_IMAGENET if (start := self.start()) and start.saw_imagenet else None
        return [sentence for sentence in (self.unfinished(), *map(str, self.superseded), leak) if sentence]

    def save_scores(self, record: dict[str, Any]) -> None:
        """Keep test scores to save time later. A folder that cannot be written, or a user's file, is left alone."""
        path = self.folder / SCORES
        with contextlib.suppress(FewstepError, OSError):
            # Either ours, or so damaged that it has no letter or digit to lose.
            if not is_foreign(path, lambda path: bool(re.match(rb'\{"key": |\W*\Z', first_bytes(path), re.ASCII))):
                write_whole(path, json.dumps(record).encode())

    def learner(self, which: Which = "best", device: str = "cpu") -> tuple[Learner, int]:
        """The learner at a checkpoint, and its iteration."""
        checkpoint = checkpoints.load(self.checkpoint(which))
        learner = build_learner(self.config, self.layout(checkpoint))
        checkpoint.load_into(learner)
        return learner.to(usable_device(device)), checkpoint.state["iteration"]

    def with_rule(self, given: Any) -> "Run":
        """The run, able to build its learner with the user's rule, which `given` names again."""
        if given is None:
            return self
        if not self.config.method.is_users:
            raise FewstepError(
                f"{self.folder} was trained with {self.config.method.name}, which is built in. Leave out "
                f"{option('method')}."
            )
        name, maker = load_rule(given)
        config = self.config.updated({"method": name}, {"method": maker})
        self.check_same_rule(config)
        return dataclasses.replace(self, config=config)

    def check_same_rule(self, config: Config) -> None:
        own, name = self.config.method.name, config.method.name
        if own != name:
            raise FewstepError(f"{self.folder} was trained with the rule {own}, not {name}. Give that one.")
        if not same_fingerprint(self.rule, rule_fingerprint(config)):
            raise FewstepError(
                f"{name} computes other values than when {self.folder} was trained with it. Give the rule as it was, "
                f"or train it again with another {option('out')}."
            )


def load_learner(run: str | os.PathLike[str], *, checkpoint: Which = "best", method: Any = None) -> Learner:
    """Return the learner of a run that `train` made, on the CPU.

    Args:
        run: the run's folder.
        checkpoint: "best" or "latest".
        method: for a run of your own rule, that rule again: its class, or "FILE.py:CLASS".
    """
    opened = open_run(Path(run)).with_rule(method)
    learner = opened.learner(checkpoint)[0]
    if unfinished := opened.unfinished():
        log.warning("%s", unfinished)
    return learner


def open_run(folder: Path) -> Run:
    if not (folder / CONFIG).is_file():
        cause = f"it has no {CONFIG}" if folder.is_dir() else "it is a file" if folder.exists() else "it does not exist"
        raise FewstepError(f"{folder} is not a run: {cause}. Give a folder that `{_train()}` made.")
    record = _read_json(folder / CONFIG)
    if not isinstance(record.get("config"), dict) or "format_version" not in record:
        raise FewstepError(f"{folder} is not a run: its {CONFIG} is another program's. Give another folder.")
    checkpoints.check_version(folder / CONFIG, record["format_version"])
    try:
        record = migrated(record)
        config = Config({name: record["config"][name] for name in FIELDS} | record["config"])
        superseded = tuple(Superseded(**each) for each in record["superseded"])
        rest = {name: record[name] for name in ("origin", "recorded", "rule", "format_version")}
    except (FewstepError, TypeError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split(". ")[0]
        raise FewstepError(f"{folder / CONFIG} is damaged ({cause}). Restore a copy.") from error
    return Run(folder, config, record.get("engine"), superseded, **rest)


def is_published_model(folder: Path) -> bool:
    """Whether the folder holds a published model, which has a config.json as a run does."""
    return (folder / CONFIG).is_file() and b'"format_version"' not in (folder / CONFIG).read_bytes()


def iterations_made(folder: Path) -> int:
    return checkpoints.load(folder / LATEST, frozen=False).state["iteration"] if (folder / LATEST).exists() else 0


def write_json(path: Path, value: object) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise FewstepError(f"{path} is damaged ({error}). Restore a copy.") from error


def _train() -> str:
    return advice("fewstep train", "fewstep.train")
