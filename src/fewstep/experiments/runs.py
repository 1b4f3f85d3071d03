"""The run folder: what it records, and what may be done to one that exists."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fewstep.data.groups import Groups
from fewstep.data.images.image_set import ImageSet
from fewstep.data.stream import SPLITS
from fewstep.data.tables.schema import Schema
from fewstep.errors import FewstepError, check_choice
from fewstep.experiments.assembly import build_learner
from fewstep.experiments.config import FIELDS, Config, flag
from fewstep.experiments.datasets import Data, Layout
from fewstep.experiments.methods import METHODS
from fewstep.files import first_bytes, is_bookkeeping, is_foreign, remove, write_whole
from fewstep.learners.base import Learner
from fewstep.models.actions import Spaces
from fewstep.models.blueprint import Start, strip_prefix
from fewstep.models.hub import Backbone
from fewstep.models.pretrained_net import Architecture
from fewstep.resizing import Resize
from fewstep.training import checkpoints
from fewstep.training.checkpoints import BEST, FORMAT_VERSION, LATEST, METRICS
from fewstep.training.keeper import check_best_kept, resumable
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

Split = dict[str, dict[str, str]]  # "train", "val" and "test" → a class's or a task's name → its fingerprint
Which = Literal["best", "latest"]

# The data is compared by its contents and an environment by its name and spaces, so both may move. A run may go on on
# another device. `uneven` changes no task that could be drawn without it.
_FREE_TO_CHANGE = ("iterations", "data", "device", "precision", "chunk_size", "test_episodes", "uneven", "env")
_SCALED_SCHEDULES = ("cosine", "linear", "metaoptnet", "clustering")  # their rates depend on the run's length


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
    engine: str | None  # the path taken, once a step has been made
    superseded: tuple[Superseded, ...] = ()
    origin: str | None = None  # the checksum of the pretrained or `--init` weights that it started from
    format_version: int = FORMAT_VERSION  # as it was read
    recorded: bool = False  # whether it has written a record of the examples that it has seen

    def save(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "fewstep_version": __version__,
            "engine": self.engine,
            "config": dataclasses.asdict(self.config),
            "superseded": [each._asdict() for each in self.superseded],
            "origin": self.origin,
            "recorded": self.recorded,
        }
        _write_json(self.folder / CONFIG, record)

    def split(self) -> Split:
        split = _read_json(self.folder / SPLIT)
        if not all(isinstance(split.get(part), dict) for part in SPLITS):
            raise FewstepError(f"{self.folder / SPLIT} lacks the classes of a split. Restore a copy.")
        return split

    def history(self) -> list[dict[str, Any]]:
        try:
            return [dict(json.loads(line)) for line in (self.folder / METRICS).read_bytes().splitlines()]
        except (FileNotFoundError, ValueError, TypeError, RecursionError) as error:
            raise FewstepError(
                f"{self.folder / METRICS} is missing or damaged. The run's `fewstep train` command rewrites it."
            ) from error

    def checkpoint(self, which: Which) -> Path:
        """Until the first validation, the best is the latest."""
        check_choice("checkpoint", which, ("best", "latest"))
        best, latest = self.folder / BEST, self.folder / LATEST
        if which == "best" and best.exists():
            return best
        if not latest.exists():
            if best.exists() or (self.folder / METRICS).exists():
                raise FewstepError(f"{self.folder / (BEST if which == 'best' else LATEST)} is missing. Restore a copy.")
            raise FewstepError(f"{self.folder} has no checkpoint yet. Run its `fewstep train` command again.")
        if which == "best":
            check_best_kept(checkpoints.load(latest))
        return latest

    def unfinished(self) -> str | None:
        """A sentence that says so, if training has not reached its last iteration."""
        made, planned = 0, self.config.iterations
        with contextlib.suppress(FewstepError):
            made = max((row.get("iteration", 0) for row in self.history()), default=0)
        for name in (LATEST, BEST):  # the metrics are quicker to read, but they may lag or be gone
            if made < planned:
                with contextlib.suppress(FewstepError):
                    made = max(made, checkpoints.load(self.folder / name).state["iteration"])
        if made >= planned:
            return None
        return f"The run {self.folder} is unfinished: it has made {made:,} of its {planned:,} iterations."

    def layout(self, checkpoint: checkpoints.Checkpoint | None = None) -> Layout:
        """A pretrained backbone's weights come from the run's own checkpoint, so the hub is not needed again."""
        classes = len(self.split()["train"]) if METHODS[self.config.method].family == "classical" else 0
        built_in_on_images = not (self.config.dataset == "table" or self.config.pretrained or self.config.reinforcement)
        if self.config.dataset == "sinusoid" or (self.format_version == 1 and built_in_on_images):
            return Layout(classes, start=self.start())
        record, start = _read_json(self.folder / LAYOUT), self.start()
        try:
            if self.config.reinforcement:
                return Layout(spaces=Spaces.from_record(record["spaces"]))
            if self.config.dataset == "table":
                return Layout(classes, schema=Schema.from_record(record["schema"]), start=start)
            resize = Resize.from_record(record.get("resize"))
            if not self.config.pretrained:
                return Layout(classes, start=start, resize=resize)
            architecture = Architecture(**record["architecture"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise FewstepError(f"{self.folder / LAYOUT} is damaged ({error}). Restore a copy.") from error
        which: Which = "best" if (self.folder / BEST).exists() else "latest"  # both hold the frozen weights
        tensors = (checkpoint or checkpoints.load(self.checkpoint(which))).tensors["learner"]
        return Layout(classes, backbone=Backbone(architecture, strip_prefix("model.body.", tensors)), resize=resize)

    def start(self) -> Start | None:
        """What `--init` brought, less the weights."""
        if not self.config.init:
            return None
        record = _read_json(self.folder / START)
        try:
            return Start.from_record(record)
        except (KeyError, TypeError, ValueError) as error:
            raise FewstepError(f"{self.folder / START} is damaged ({error}). Restore a copy.") from error

    def caveat(self) -> str | None:
        """What every result of this run must say."""
        return " ".join(self.caveats()) or None

    def caveats(self) -> list[str]:
        leak = SAW_IMAGENET if (start := self.start()) and start.saw_imagenet else None
        return [sentence for sentence in (self.unfinished(), *map(str, self.superseded), leak) if sentence]

    def superseded_by(self, config: Config) -> tuple[Superseded, ...]:
        """What `superseded` becomes if the run is resumed with `config`."""
        made, names = iterations_made(self.folder), ["iterations", "precision"] if stretches(config) else ["precision"]
        earlier = [each for each in self.superseded if each.until < made]
        used = {name: getattr(self.config, name) for name in names}
        used |= {each.setting: each.value for each in self.superseded if each.until >= made}  # no step followed
        return *earlier, *(Superseded(name, used[name], made) for name in names if used[name] != getattr(config, name))

    def save_scores(self, record: dict[str, Any]) -> None:
        """They only save time, so a folder that cannot be written, or a user's file of that name, is left alone."""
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


def load_learner(run: str | os.PathLike[str], *, checkpoint: Which = "best") -> Learner:
    """The learner of a run made by `fewstep train`, on the CPU, from its "best" or "latest" checkpoint."""
    opened = open_run(Path(run))
    learner = opened.learner(checkpoint)[0]
    if unfinished := opened.unfinished():
        log.warning("%s", unfinished)
    return learner


def open_run(folder: Path) -> Run:
    if not (folder / CONFIG).is_file():
        cause = f"it has no {CONFIG}" if folder.is_dir() else "it is a file" if folder.exists() else "it does not exist"
        raise FewstepError(f"{folder} is not a run: {cause}. Give a folder that `fewstep train` made.")
    record = _read_json(folder / CONFIG)
    if not isinstance(record.get("config"), dict) or "format_version" not in record:
        raise FewstepError(f"{folder} is not a run: its {CONFIG} is another program's. Give another folder.")
    checkpoints.check_version(folder / CONFIG, record["format_version"])
    try:
        config = Config().updated(record["config"])
        superseded = tuple(Superseded(**each) for each in record.get("superseded", ()))
    except (FewstepError, TypeError) as error:
        raise FewstepError(f"{folder / CONFIG} is damaged ({str(error).split('. ')[0]}). Restore a copy.") from error
    later = record.get("origin"), record["format_version"], record.get("recorded", False)
    return Run(folder, config, record.get("engine"), superseded, *later)


def stretches(config: Config) -> bool:
    """Whether more iterations change the rates of those that come first."""
    return config.schedule in _SCALED_SCHEDULES and not config.reinforcement


def origin_of(data: Data) -> str | None:
    source = data.backbone or data.start
    return checkpoints.checksum(source.weights, {}) if source and source.weights else None


def check_target(folder: Path, config: Config) -> Run | None:
    """The run in `folder` that `config` would continue, or None if the folder is free. Anything else is refused."""
    if not (folder / CONFIG).exists():
        if folder.exists() and not (folder.is_dir() and all(map(is_bookkeeping, folder.iterdir()))):
            raise FewstepError(f"{folder} exists and is not a run. Choose a new or empty folder with --out.")
        return None
    run = open_run(folder)
    check_report_path(folder / REPORT)
    if not _has_progress(folder):
        return None  # it never took a step, so there is nothing to protect
    old, new = dataclasses.asdict(run.config), dataclasses.asdict(config)
    changed = [name for name in FIELDS if name not in _FREE_TO_CHANGE and old[name] != new[name]]
    if config.iterations < run.config.iterations:
        changed.append("iterations")
    if changed:
        listed = "; ".join(f"{flag(name)} is {old[name]} there, not {new[name]}" for name in changed[:6])
        raise FewstepError(
            f"{folder} holds a run with another configuration: {listed}. "
            "Give the same settings to resume it (--iterations may rise), or choose another --out."
        )
    return run


def earlier_config(folder: Path) -> Config | None:
    """That of the run which training in `folder` would resume."""
    if not (folder / CONFIG).exists():
        return None
    config = open_run(folder).config
    return config if _has_progress(folder) else None


def _has_progress(folder: Path) -> bool:
    latest = resumable(folder)
    return latest is not None and (latest.state["iteration"] > 0 or (folder / BEST).exists())


def check_report_path(path: Path) -> None:
    if is_foreign(path, lambda path: b"\n<title>fewstep: " in first_bytes(path)):
        raise FewstepError(f"{path} exists and is not one of fewstep's reports. Move it, or choose another --out.")


def begin_run(folder: Path, data: Data) -> Run:
    """Record a new run, or the new length of an existing one. The caller holds the folder."""
    existing = check_target(folder, data.config)
    split = None if data.groups is None else _split_of(data.groups)
    if existing is None:
        for name in (LATEST, SPLIT, LAYOUT, START):
            remove(folder / name)
        run = Run(folder, data.config, None, origin=origin_of(data))
        run.save()  # first, so that the folder is a run wherever a kill falls
    else:
        _check_same_data(existing, data)
        run = dataclasses.replace(existing, config=data.config, superseded=existing.superseded_by(data.config))
        if stretches(data.config) and data.config.iterations > existing.config.iterations:
            log.info("The %s schedule is stretched to the new length, and the results say so.", data.config.schedule)
    if split is not None:
        _write_json(folder / SPLIT, split)
    if data.start:
        _write_json(folder / START, data.start.record())
    if data.config.dataset != "sinusoid":
        architecture = data.backbone and data.backbone.architecture
        parts = {
            "schema": data.layout.schema,
            "architecture": architecture,
            "spaces": data.spaces,
            "resize": data.resize,
        }
        _write_json(folder / LAYOUT, {name: dataclasses.asdict(part) for name, part in parts.items() if part})
    run.save()  # a run of version 1 has all the files of this version before it says that it is one
    return run


def keep_split(run: Run, data: Data) -> None:
    """Class folders that a run split by seed keep that split, although they may be a benchmark with its own.

    Other data than the run's is refused.
    """
    if isinstance(data.groups, ImageSet):
        recorded = run.split()
        if {name for part in SPLITS for name in recorded[part]} == data.groups.rows.keys():
            data.groups.split = {part: list(recorded[part]) for part in SPLITS}
    _check_same_data(run, data)


def _check_same_data(run: Run, data: Data) -> None:
    if data.groups is not None and _split_of(data.groups) != run.split():
        what = "rows" if data.config.dataset == "table" else "images"
        raise FewstepError(
            f"{run.folder} was trained on other {what} than these. Give the same --data, or choose another --out."
        )


def _split_of(groups: Groups) -> Split:
    fingerprints = groups.fingerprints()
    return {part: {name: fingerprints[name] for name in names} for part, names in groups.split.items()}


def iterations_made(folder: Path) -> int:
    return checkpoints.load(folder / LATEST).state["iteration"] if (folder / LATEST).exists() else 0


def _write_json(path: Path, value: object) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise FewstepError(f"{path} is damaged ({error}). Restore a copy.") from error
