"""`fewstep evaluate`: a run's score on held-out tasks."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewstep.analysis.baselines import Baseline
from fewstep.analysis.sources import BySource
from fewstep.data.stream import SPLITS, Split
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import FewstepError
from fewstep.heads import GradientSteps
from fewstep.learners.maml import MAML
from fewstep.learners.wrapping import warn_without_statistics
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.distributed.joining import align, claim_card
from fewstep.training.distributed.team import ALONE, Team
from fewstep.training.evaluation import Score, score_share, take_share
from fewstep.workflows.agreeing import check_same_job
from fewstep.workflows.config import Config, flag
from fewstep.workflows.datasets import Data, load_data
from fewstep.workflows.methods import FINE_TUNERS, METHODS, check_fine_tuner
from fewstep.workflows.mixtures import held_out_mixture
from fewstep.workflows.runs import Run, Which, open_run

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Result:
    """A score with the conditions that it was measured under."""

    score: Score
    config: Config
    split: Split
    iteration: int
    engine: str | None
    fine_tuner: str | None = None
    tasks: int | None = None  # of a table, which the episodes are from
    baselines: Sequence[Baseline] = ()  # for a table
    sources: BySource | None = None  # for Meta-Dataset
    caveat: str | None = None
    without_preconditioner: bool = False

    @property
    def steps(self) -> int | None:
        stepping = self.fine_tuner == "steps" if self.fine_tuner else METHODS[self.config.method].takes_steps
        return self.config.test_steps if stepping else None

    def record(self) -> dict[str, Any]:
        config = self.config
        sources = self.sources.record() if self.sources else {}
        return finite_or_null(dataclasses.asdict(self.score) | sources) | {
            "tasks": self.tasks or self.score.episodes,
            "method": config.method,
            "ways": None if config.varying else config.episode_ways,
            "shots": None if config.varying else config.shots,
            "queries": None if config.varying else config.test_queries,
            "steps": self.steps,
            "fine_tuner": self.fine_tuner,
            "split": self.split,
            "iteration": self.iteration,
            "engine": self.engine,
            **({"without_preconditioner": True} if self.without_preconditioner else {}),
            **({"caveat": self.caveat} if self.caveat else {}),
        }

    def __str__(self) -> str:
        config, score = self.config, self.score
        tuner = f" with the fine-tuner {self.fine_tuner}" if self.fine_tuner else ""
        tuner += " without its preconditioner" if self.without_preconditioner else ""
        steps = "" if self.steps is None else f"{self.steps} steps, "
        count = f"{score.episodes} episodes of {self.tasks} task(s)" if self.tasks else f"{score.episodes} tasks"
        return (
            f"{self.split} {score} ({config.method}{tuner}, {config.task_shape}, {steps}"
            f"{count}, {score.normalization} normalization, iteration {self.iteration})"
        ) + (f"\n{self.caveat}" if self.caveat else "")


def evaluate_run(
    folder: Path,
    changes: Mapping[str, Any],
    split: Split = "test",
    which: Which = "best",
    fine_tuner: str | None = None,
    team: Team = ALONE,
    without_preconditioner: bool = False,
) -> Result:
    """Score a checkpoint. `changes` are fields of the configuration that differ for this test."""
    keep_freed_memory()
    run = open_for_testing(folder, changes)
    config, head = run.config, None
    if fine_tuner is not None:
        fine_tuner = check_fine_tuner(fine_tuner, config.regression)
        head = FINE_TUNERS[fine_tuner]()
        if isinstance(head, GradientSteps):
            head.steps = changes.get("test_steps", head.steps)
            config = config.updated({"test_steps": head.steps})
    claim_card(team, config.device)
    learner, iteration = run.learner(which, config.device)
    if without_preconditioner:
        if not isinstance(learner, MAML) or learner.preconditioner is None or fine_tuner:
            raise FewstepError(
                f"{fine_tuner or config.method} has no preconditioner. Leave out --without-preconditioner."
            )
        learner.preconditioner = None
    if not METHODS[config.method].takes_steps:  # the other learners say so themselves
        warn_without_statistics(learner.model, config.normalization)
    data = held_out_data(run, split)
    check_same_job(team, data)
    align(team, learner)
    tasks = take_share(team, data.tasks(split), config.test_episodes)
    scores = score_share(team, learner, tasks, config.test_steps, head)
    result = Result(
        data.summary(scores, split),
        config,
        split,
        iteration,
        run.engine,
        fine_tuner,
        data.task_count(config.test_episodes, split),
        sources=data.by_source(scores, split),
        caveat=run.caveat(),
        without_preconditioner=without_preconditioner,
    )
    if "test_steps" in changes and result.steps is None:
        log.warning("--steps has no effect on a head. For gradient steps on fixed features, add --fine-tuner steps.")
    return result


def open_for_testing(folder: Path, changes: Mapping[str, Any], like: Run | None = None) -> Run:
    """The run with `changes` to its configuration. With `like`, it must be able to take that run's tasks."""
    run = open_run(folder)
    for name in ("dataset", "ways", "task", "target") if like else ():
        if (own := getattr(run.config, name)) != (theirs := getattr(like and like.config, name)):
            raise FewstepError(f"{flag(name)} is {theirs} in the first run and {own} in {folder}. Give two that agree.")
    config = run.config.updated({"device": "cpu", **changes})
    if config.dataset == "sinusoid" and config.data:
        raise FewstepError(f"{folder} was trained on sinusoids, and cannot be tested on other data. Leave out --data.")
    if config.varying and any(getattr(config, n) != getattr(run.config, n) for n in ("shots", "test_queries")):
        raise FewstepError("Meta-Dataset's tasks differ in shots and queries. Use --max-support and --max-queries.")
    if config.data and "data" not in changes and not Path(config.data).exists():
        raise FewstepError(f"This run's data is no longer at {config.data}. Say where it is with --data.")
    return dataclasses.replace(run, config=config)


def held_out_data(run: Run, split: Split) -> Data:
    """The data narrowed to classes or tasks that the run has not seen, whatever has been added or taken since."""
    if run.config.varying:
        return Data(run.config, held_out_mixture(run.config, run.split(), split), run.layout().backbone)
    data = load_data(run.config, run.layout(), [split])
    if data.groups is None:
        return data
    groups, recorded, present = data.groups, run.split(), data.groups._fingerprints()
    kind = "tasks" if run.config.by_task else "classes"
    if recorded[split].keys() <= present.keys():
        groups.split |= {part: [name for name in recorded[part] if name in present] for part in SPLITS}
        if not recorded[split].items() <= present.items():
            what = "rows" if run.config.dataset == "table" else "images"
            log.warning("Some of the run's %s %s hold other %s than when it was trained.", split, kind, what)
        return data
    seen = recorded["train"] | (recorded["val"] if split == "test" else {})
    seen_contents = set(seen.values())
    candidates = groups.split[split] if groups._split_is_given else sorted(present)
    groups.split[split] = [name for name in candidates if name not in seen and present[name] not in seen_contents]
    log.warning(
        "This is other data: using %d of its %s, and leaving out %d that the run has seen, by name or contents.",
        len(groups.split[split]),
        kind,
        len(candidates) - len(groups.split[split]),
    )
    return data
