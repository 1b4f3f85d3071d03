"""`fewstep evaluate`: a run's score on held-out tasks."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewstep.data.stream import Split
from fewstep.errors import FewstepError
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import Score, evaluate
from fewstep.training.trainer import usable_device
from fewstep.workflows.assembly import Data, load_data
from fewstep.workflows.config import Config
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

    def record(self) -> dict[str, Any]:
        config = self.config
        return finite_or_null(dataclasses.asdict(self.score)) | {
            "method": config.method,
            "ways": None if config.dataset == "sinusoid" else config.ways,
            "shots": config.shots,
            "queries": config.test_queries,
            "steps": config.test_steps,
            "split": self.split,
            "iteration": self.iteration,
            "engine": self.engine,
        }

    def __str__(self) -> str:
        config, score = self.config, self.score
        ways = "" if config.dataset == "sinusoid" else f"{config.ways}-way "
        return (
            f"{self.split} {score} ({config.method}, {ways}{config.shots}-shot, {config.test_steps} steps, "
            f"{score.episodes} tasks, {score.normalization} normalization, iteration {self.iteration})"
        )


def evaluate_run(folder: Path, changes: Mapping[str, Any], split: Split = "test", which: Which = "best") -> Result:
    """Score a checkpoint. `changes` are fields of the configuration that differ for this test."""
    run = open_run(folder)
    config = run.config.updated({"device": "cpu", **changes})
    if config.dataset == "sinusoid" and config.data:
        raise FewstepError(f"{folder} was trained on sinusoids, and cannot be tested on images. Leave out --data.")
    if config.data and "data" not in changes and not Path(config.data).exists():
        raise FewstepError(f"This run's data is no longer at {config.data}. Say where it is with --data.")
    learner, iteration = dataclasses.replace(run, config=config).learner(which)
    learner.to(usable_device(config.device))
    tasks = _held_out(run, load_data(config), split).tasks(split)
    score = evaluate(learner, tasks, episodes=config.test_episodes, steps=config.test_steps)
    return Result(score, config, split, iteration, run.engine)


def _held_out(run: Run, data: Data, split: Split) -> Data:
    """Narrow the data to classes that the run has not seen, whatever has been added to it or taken from it since."""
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
