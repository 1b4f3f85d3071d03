"""`fewstep evaluate`: a run's score on held-out tasks."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewstep.data.groups import Groups
from fewstep.data.seen import Seen, with_seen_content
from fewstep.data.stream import SPLITS, Split
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import FewstepError, option
from fewstep.experiments.agreeing import check_same_job
from fewstep.experiments.datasets import Data, load_data
from fewstep.experiments.leaks import caveats_of, find_overlap, has_record, leave_out, seen_by
from fewstep.experiments.maml_family import drop_preconditioner
from fewstep.experiments.methods import FINE_TUNERS, METHODS, check_fine_tuner
from fewstep.experiments.mixtures import held_out_mixture
from fewstep.experiments.policies.testing import evaluate_policy
from fewstep.experiments.result import Result
from fewstep.experiments.runs import Run, Which, open_run
from fewstep.heads import GradientSteps
from fewstep.learners.wrapping import warn_without_statistics
from fewstep.training.distributed.joining import align, claim_gpu
from fewstep.training.distributed.team import ALONE, Team
from fewstep.training.evaluation import score_share, take_share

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
    claim_gpu(team, config.device)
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
        caveat=" ".join(caveats_of(run, data, split)) or None,
        without_preconditioner=without_preconditioner,
        left_out=data.left_out.get(split),
    )
    if "test_steps" in changes and result.steps is None:
        log.warning("--steps has no effect on a head. For gradient steps on fixed features, add --fine-tuner steps.")
    return result


def open_for_testing(folder: Path, changes: Mapping[str, Any], like: Run | None = None) -> Run:
    """The run with `changes` to its configuration. With `like`, it must be able to take that run's tasks."""
    run = open_run(folder)
    if run.config.reinforcement:
        raise FewstepError(f"{folder} is a policy, and has no features of classes. See its report, or evaluate it.")
    if for_policies := [option(name) for name in ("rollouts", "env") if name in changes]:
        raise FewstepError(f"{folder} is not a policy. Leave out {for_policies[0]}.")
    for name in ("dataset", "ways", "task", "target") if like else ():
        if (own := getattr(run.config, name)) != (theirs := getattr(like and like.config, name)):
            raise FewstepError(
                f"{option(name)} is {theirs} in the first run and {own} in {folder}. Give two that agree."
            )
    config = run.config.updated({"device": "cpu", **changes})
    if config.dataset == "sinusoid" and config.data:
        raise FewstepError(f"{folder} was trained on sinusoids, and cannot be tested on other data. Leave out --data.")
    if config.varying and any(getattr(config, n) != getattr(run.config, n) for n in ("shots", "test_queries")):
        raise FewstepError("Meta-Dataset's tasks differ in shots and queries. Use --max-support and --max-queries.")
    if config.data and "data" not in changes and not Path(config.data).exists():
        raise FewstepError(f"This run's data is no longer at {config.data}. Say where it is with --data.")
    return dataclasses.replace(run, config=config)


def held_out_data(run: Run, split: Split) -> Data:
    """The data narrowed to what the run has not seen, whatever has been added or taken since."""
    layout = run.layout()
    if run.config.varying:
        mixture = held_out_mixture(run.config, run.split(), layout.resize)
        data = Data(run.config, mixture, layout.backbone, resize=layout.resize)
    else:
        data = load_data(run.config, layout, [split])
    if (groups := data.groups) is None:
        return data
    recorded, present, seen = run.split(), groups.fingerprints(), seen_by(run)
    own = _is_own(groups, recorded, split, seen)
    data = dataclasses.replace(data, own=own)
    if not run.config.varying:
        _choose_groups(groups, recorded, split, own)
    found = find_overlap(data, split, seen)
    if not has_record(run) and {name: present[name] for name in groups.split[split]} == recorded[split]:
        return dataclasses.replace(data, kept_in={split: found})
    kind = "tasks" if run.config.by_task else "classes"
    if own and not recorded[split].items() <= present.items():
        what = "rows" if run.config.dataset == "table" else "images"
        log.warning("Some of the run's %s %s hold other %s than when it was trained.", split, kind, what)
    elif not own and not run.config.varying:
        text = "This is other data: using %d of its %s, and leaving out %d that the run has seen, by name or contents."
        log.warning(text, len(groups.split[split]) - len(found.groups), kind, len(found.groups))
    if own and not run.config.varying and (added := sorted(set(groups.rows).difference(*recorded.values()))):
        text = "Using the run's own %s %s, and leaving out %d added since, such as %r. Give those alone to score them."
        log.warning(text, split, kind, len(added), added[0])
    return leave_out(data, [found])


def _is_own(groups: Groups, recorded: Mapping[str, Mapping[str, str]], split: Split, seen: Sequence[Seen]) -> bool:
    """Whether the data has the run's held-out names, and most of the run's names still stand for the same examples."""
    present = groups.fingerprints()
    if not recorded[split].keys() <= present.keys():
        return False
    if 2 * len(recorded[split].items() & present.items()) > len(recorded[split]):
        return True
    trained = [name for name in recorded["train"] if name in present]
    return 2 * len(with_seen_content(groups, trained, seen)) > len(trained)


def _choose_groups(groups: Groups, recorded: Mapping[str, Mapping[str, str]], split: Split, own: bool) -> None:
    """The run's `own` split. Of other data, its test split if it has one, or else all of it.

    Settings are chosen on validation tasks, so those never take what may be new examples of the run's test groups.
    """
    if own:
        groups.split = {part: [name for name in recorded[part] if name in groups.rows] for part in SPLITS}
    elif not groups.split_is_given:
        names = groups.rows.keys()
        if split == "val" and recorded["val"].keys() <= names and (tested := names & recorded["test"].keys()):
            log.warning(
                "Keeping %d for the test, such as %r, since the run tests on those names.", len(tested), min(tested)
            )
            groups.split = {"train": [], "val": sorted(names - tested), "test": sorted(tested)}
        else:
            groups.split = {part: sorted(names) if part == split else [] for part in SPLITS}
