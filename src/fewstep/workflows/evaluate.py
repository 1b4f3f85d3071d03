"""`fewstep evaluate`: a run's score on held-out tasks."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewstep.data.stream import SPLITS, Split
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import FewstepError
from fewstep.heads import GradientSteps
from fewstep.learners.wrapping import warn_without_statistics
from fewstep.training.distributed.joining import align, claim_card
from fewstep.training.distributed.team import ALONE, Team
from fewstep.training.evaluation import score_share, take_share
from fewstep.workflows.agreeing import check_same_job
from fewstep.workflows.config import flag
from fewstep.workflows.datasets import Data, load_data
from fewstep.workflows.maml_family import drop_preconditioner
from fewstep.workflows.methods import FINE_TUNERS, METHODS, check_fine_tuner
from fewstep.workflows.mixtures import held_out_mixture
from fewstep.workflows.policies.testing import evaluate_policy
from fewstep.workflows.result import Result
from fewstep.workflows.runs import Run, Which, open_run

log = logging.getLogger("fewstep")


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
    if (run := open_run(folder)).config.reinforcement:
        if fine_tuner is not None:
            raise FewstepError(f"{folder} is a policy, which adapts by its own steps. Leave out --fine-tuner.")
        return evaluate_policy(run, changes, split, which, team, without_preconditioner)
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
        drop_preconditioner(learner, config, fine_tuner)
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
    if run.config.reinforcement:
        raise FewstepError(f"{folder} is a policy, and has no features of classes. See its report, or evaluate it.")
    if for_policies := [flag(name) for name in ("rollouts", "env") if name in changes]:
        raise FewstepError(f"{folder} is not a policy. Leave out {for_policies[0]}.")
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
