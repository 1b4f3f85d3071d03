"""Beginning a run in a folder, or resuming the one that is there if it has the same settings and data."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

from fewstep.data.groups import Groups
from fewstep.errors import FewstepError, option
from fewstep.experiments.config import FIELDS, Config
from fewstep.experiments.data import Data
from fewstep.experiments.run import (
    CONFIG,
    LAYOUT,
    REPORT,
    SPLIT,
    START,
    Run,
    Superseded,
    iterations_made,
    open_run,
    write_json,
)
from fewstep.experiments.user_rules import rule_fingerprint
from fewstep.files import first_bytes, is_bookkeeping, is_foreign, remove
from fewstep.training import checkpoints
from fewstep.training.checkpoint_folder import resumable
from fewstep.training.checkpoints import BEST, LATEST
from fewstep.training.distributed.process_group import ProcessGroup
from fewstep.training.evaluation import Score

log = logging.getLogger("fewstep")

OnStep = Callable[[int, float, Score | None], object]

# The data is compared by its contents and an environment by its name and spaces, so both may move. A run may go on on
# another device. `uneven` changes no task that could be drawn without it.
_FREE_TO_CHANGE = ("iterations", "data", "device", "precision", "chunk_size", "test_episodes", "uneven", "env")
_SCALED_SCHEDULES = ("cosine", "linear", "metaoptnet", "clustering")  # their rates depend on the run's length


class RunInProgress:
    """A run while a trainer fills its folder, which the first process holds."""

    def __init__(
        self, folder: Path, data: Data, processes: ProcessGroup, engine: Callable[[], str | None], on_step: OnStep
    ) -> None:
        self.run, self.trained = processes.from_main(lambda: begin_run(folder, data)), False
        self.run = dataclasses.replace(self.run, config=data.config)  # with the objects that only this process has
        self._engine, self._on_step = engine, on_step

    def after_step(self, iteration: int, value: float, score: Score | None) -> None:
        if not self.trained:  # a report that is there afterwards is of the finished run
            remove(self.run.folder / REPORT)
            self.trained = True
        if self.run.engine != self._engine():
            self.run = dataclasses.replace(self.run, engine=self._engine())
            self.run.save()
        self._on_step(iteration, value, score)

    @property
    def needs_report(self) -> bool:
        return self.trained or not (self.run.folder / REPORT).exists()

    def kept(self) -> str:
        folder = self.run.folder
        return f"{folder} keeps its last good checkpoint, from iteration {iterations_made(folder)}."


def run_to_resume(folder: Path, config: Config) -> Run | None:
    """The run in `folder` that `config` would continue, or None if the folder is free. Anything else is refused."""
    if not (folder / CONFIG).exists():
        if folder.exists() and not (folder.is_dir() and all(map(is_bookkeeping, folder.iterdir()))):
            raise FewstepError(f"{folder} exists and is not a run. Choose a new or empty folder with {option('out')}.")
        return None
    run = open_run(folder)
    check_report_path(folder / REPORT)
    if not _has_progress(folder):
        return None  # it never took a step, so there is nothing to protect
    old, new = (each.values | {"method": each.method.name} for each in (run.config, config))  # a rule's file may move
    changed = [name for name in FIELDS if name not in _FREE_TO_CHANGE and old[name] != new[name]]
    if new["iterations"] < old["iterations"]:
        changed.append("iterations")
    if changed:
        listed = "; ".join(f"{option(name)} is {old[name]} there, not {new[name]}" for name in changed[:6])
        raise FewstepError(
            f"{folder} holds a run with another configuration: {listed}. Give the same settings to resume it "
            f"({option('iterations')} may rise), or choose another {option('out')}."
        )
    run.check_same_rule(config)
    return run


def earlier_config(folder: Path) -> Config | None:
    """The configuration of the run that training in `folder` would resume."""
    if not (folder / CONFIG).exists():
        return None
    config = open_run(folder).config
    return config if _has_progress(folder) else None


def begin_run(folder: Path, data: Data) -> Run:
    """Record a new run, or the new length of an existing one. The caller holds the folder."""
    config, layout = data.config, data.layout
    if (existing := run_to_resume(folder, config)) is None:
        for name in (LATEST, SPLIT, LAYOUT, START):
            remove(folder / name)
        run = Run(folder, config, origin=origin_of(data), rule=rule_fingerprint(config))
        run.save()  # first, so that the folder is a run wherever a kill falls
    else:
        _check_same_data(existing, data)
        run = dataclasses.replace(existing, config=config, superseded=superseded_by(existing, config))
        if existing.config.training.test_episodes != config.training.test_episodes:
            remove(folder / REPORT)
        if stretches(config) and config.training.iterations > existing.config.training.iterations:
            log.info("The %s schedule is stretched to the new length, and the results say so.", config["schedule"])
    if data.groups is not None:
        write_json(folder / SPLIT, _split_of(data.groups))
    if layout.start:
        write_json(folder / START, layout.start.record())
    if key := config.inputs.preparation_key:
        parts = {key: layout.preparation, "architecture": layout.backbone and layout.backbone.architecture}
        write_json(folder / LAYOUT, {name: dataclasses.asdict(part) for name, part in parts.items() if part})
    run.save()  # a run of an earlier version has all the files of this one before it says that it is one
    return run


def keep_split(run: Run, data: Data) -> None:
    """Give the data the run's own split. Other data than the run's is refused."""
    if data.groups is not None:
        data.config.inputs.keep_split(data.groups, run.split())
    _check_same_data(run, data)


def superseded_by(run: Run, config: Config) -> tuple[Superseded, ...]:
    """What `run.superseded` becomes if the run is resumed with `config`."""
    made, names = iterations_made(run.folder), ["iterations", "precision"] if stretches(config) else ["precision"]
    earlier = [each for each in run.superseded if each.until < made]
    used = {name: run.config[name] for name in names}
    used |= {each.setting: each.value for each in run.superseded if each.until >= made}  # no step followed
    return *earlier, *(Superseded(name, used[name], made) for name in names if used[name] != config[name])


def stretches(config: Config) -> bool:
    """Whether more iterations change the learning rates of those that come first."""
    return config.in_effect().get("schedule") in _SCALED_SCHEDULES


def origin_of(data: Data) -> str | None:
    """The checksum of the weights that a new run starts from, unless they are random."""
    source = data.layout.backbone or data.layout.start
    return checkpoints.checksum(source.weights, {}) if source and source.weights else None


def check_report_path(path: Path) -> None:
    if is_foreign(path, lambda path: b"\n<title>fewstep: " in first_bytes(path)):
        raise FewstepError(
            f"{path} exists and is not one of fewstep's reports. Move it, or choose another {option('out')}."
        )


def _has_progress(folder: Path) -> bool:
    latest = resumable(folder)
    return latest is not None and (latest.state["iteration"] > 0 or (folder / BEST).exists())


def _check_same_data(run: Run, data: Data) -> None:
    if data.groups is not None and _split_of(data.groups) != run.split():
        raise FewstepError(
            f"{run.folder} was trained on other {data.config.inputs.noun}s than these. Give the same {option('data')}, "
            f"or choose another {option('out')}."
        )


def _split_of(groups: Groups) -> dict[str, dict[str, str]]:
    fingerprints = groups.fingerprints()
    return {part: {name: fingerprints[name] for name in names} for part, names in groups.split.items()}
