"""`fewstep evaluate`: a run's score on held-out tasks."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewstep.data.stream import Split
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import FewstepError
from fewstep.heads import GradientSteps
from fewstep.learners.wrapping import warn_without_statistics
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import Score, evaluate
from fewstep.workflows.assembly import Data, load_data
from fewstep.workflows.config import Config, flag
from fewstep.workflows.methods import FINE_TUNERS, METHODS, check_fine_tuner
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

    @property
    def steps(self) -> int | None:
        stepping = self.fine_tuner == "steps" if self.fine_tuner else METHODS[self.config.method].takes_steps
        return self.config.test_steps if stepping else None

    def record(self) -> dict[str, Any]:
        config = self.config
        return finite_or_null(dataclasses.asdict(self.score)) | {
            "method": config.method,
            "ways": None if config.dataset == "sinusoid" else config.ways,
            "shots": config.shots,
            "queries": config.test_queries,
            "steps": self.steps,
            "fine_tuner": self.fine_tuner,
            "split": self.split,
            "iteration": self.iteration,
            "engine": self.engine,
        }

    def __str__(self) -> str:
        config, score = self.config, self.score
        ways = "" if config.dataset == "sinusoid" else f"{config.ways}-way "
        tuner = f" with the fine-tuner {self.fine_tuner}" if self.fine_tuner else ""
        steps = "" if self.steps is None else f"{self.steps} steps, "
        return (
            f"{self.split} {score} ({config.method}{tuner}, {ways}{config.shots}-shot, {steps}"
            f"{score.episodes} tasks, {score.normalization} normalization, iteration {self.iteration})"
        )


def evaluate_run(
    folder: Path,
    changes: Mapping[str, Any],
    split: Split = "test",
    which: Which = "best",
    fine_tuner: str | None = None,
) -> Result:
    """Score a checkpoint. `changes` are fields of the configuration that differ for this test."""
    keep_freed_memory()
    run = open_for_testing(folder, changes)
    config, head = run.config, None
    if fine_tuner is not None:
        fine_tuner = check_fine_tuner(fine_tuner, regression=config.dataset == "sinusoid")
        head = FINE_TUNERS[fine_tuner]()
        if isinstance(head, GradientSteps):
            head.steps = changes.get("test_steps", head.steps)
            config = config.updated({"test_steps": head.steps})
    learner, iteration = run.learner(which, config.device)
    if not METHODS[config.method].takes_steps:  # the other learners say so themselves
        warn_without_statistics(learner.model, config.normalization)
    tasks = held_out_data(run, split).tasks(split)
    score = evaluate(learner, tasks, episodes=config.test_episodes, steps=config.test_steps, fine_tuner=head)
    result = Result(score, config, split, iteration, run.engine, fine_tuner)
    if "test_steps" in changes and result.steps is None:
        log.warning("--steps has no effect on a head. For gradient steps on fixed features, add --fine-tuner steps.")
    return result


def open_for_testing(folder: Path, changes: Mapping[str, Any], like: Run | None = None) -> Run:
    """The run with `changes` to its configuration. With `like`, it must be able to take that run's tasks."""
    run = open_run(folder)
    for name in ("dataset", "ways") if like else ():
        if (own := getattr(run.config, name)) != (theirs := getattr(like and like.config, name)):
            raise FewstepError(f"{flag(name)} is {theirs} in the first run and {own} in {folder}. Give two that agree.")
    config = run.config.updated({"device": "cpu", **changes})
    if config.dataset == "sinusoid" and config.data:
        raise FewstepError(f"{folder} was trained on sinusoids, and cannot be tested on images. Leave out --data.")
    if config.data and "data" not in changes and not Path(config.data).exists():
        raise FewstepError(f"This run's data is no longer at {config.data}. Say where it is with --data.")
    return dataclasses.replace(run, config=config)


def held_out_data(run: Run, split: Split) -> Data:
    """The data narrowed to classes that the run has not seen, whatever has been added to it or taken from it since."""
    data = load_data(run.config)
    if data.images is None:
        return data
    images, recorded, present = data.images, run.split(), data.images._fingerprints()
    if recorded[split].keys() <= present.keys():
        images.split[split] = list(recorded[split])
        if not recorded[split].items() <= present.items():
            log.warning("Some of the run's %s classes hold other images than when it was trained.", split)
        return data
    seen = recorded["train"] | (recorded["val"] if split == "test" else {})
    seen_pixels = set(seen.values())
    candidates = images.split[split] if images._split_is_given else sorted(present)
    images.split[split] = [name for name in candidates if name not in seen and present[name] not in seen_pixels]
    log.warning(
        "This is other data: using %d of its classes, and leaving out %d that the run has seen, by name or contents.",
        len(images.split[split]),
        len(candidates) - len(images.split[split]),
    )
    return data
