"""Training and testing a run on labelled examples. This module is a `procedure.Procedure`."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewstep.data.seen import Seen, seen_in
from fewstep.data.stream import SPLITS, TaskStream
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import DivergenceError, FewstepError, advice, option
from fewstep.experiments import prior_runs
from fewstep.experiments.build import build_learner, build_trainer, drop_preconditioner
from fewstep.experiments.config import Config
from fewstep.experiments.costs import estimated_seconds
from fewstep.experiments.data import Data, load_data
from fewstep.experiments.held_out import held_out_data, open_for_testing
from fewstep.experiments.initial_weights import read_start
from fewstep.experiments.leaks import caveats_of, distinct, find_overlap, has_record, leave_out, seen_by, write_record
from fewstep.experiments.procedure import DIVERGED, Compared, OnEstimate, TestOptions, TrainAndScore
from fewstep.experiments.result import Result
from fewstep.experiments.resuming import OnStep, RunInProgress, keep_split, origin_of, run_to_resume
from fewstep.experiments.run import REPORT, Run, iterations_made, open_run
from fewstep.experiments.scores import OWN, make_result, result_with_baselines, test_scores
from fewstep.files import sole_writer
from fewstep.heads import GradientSteps
from fewstep.heads.choices import FINE_TUNERS, check_fine_tuner
from fewstep.learners.base import Learner
from fewstep.learners.wrapping import warn_without_statistics
from fewstep.models.blueprint import Start
from fewstep.training.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from fewstep.training.distributed.startup import align, claim_gpu
from fewstep.training.evaluation import TaskScores, score_share, take_share
from fewstep.training.trainer import Trainer

log = logging.getLogger("fewstep")


class Prepared(NamedTuple):
    whole: Data  # with the weights that training starts from, and the split that a resumed run has kept
    seen: list[Seen] | None  # what to record, unless the record stays as it is
    unseen: Data  # whose validation and test tasks hold nothing that the model has seen


def train(
    config: Config,
    folder: Path,
    on_step: OnStep,
    processes: ProcessGroup = SINGLE_PROCESS,
    on_estimate: OnEstimate | None = None,
) -> Result:
    claim_gpu(processes, config.training.device)
    return _train(prepare(config, folder, None, processes), folder, on_step, processes, on_estimate)


def estimate_seconds(config: Config) -> float:
    return (prior_runs.estimated_seconds if config.fits_prior else estimated_seconds)(load_data(config))


def evaluate(run: Run, options: TestOptions, processes: ProcessGroup = SINGLE_PROCESS) -> Result:
    keep_freed_memory()
    run, head = open_for_testing(run, options.changes), None
    if fine_tuner := options.fine_tuner:
        fine_tuner = check_fine_tuner(fine_tuner, run.config.inputs.regression)
        head = FINE_TUNERS[fine_tuner]()
        if isinstance(head, GradientSteps):
            head.steps = options.changes.get("test_steps", head.steps)
            run = dataclasses.replace(run, config=run.config.updated({"test_steps": head.steps}))
    config = run.config
    claim_gpu(processes, config.training.device)
    learner, iteration = run.learner(options.checkpoint, config.training.device)
    if options.without_preconditioner:
        if fine_tuner:
            raise FewstepError(f"{fine_tuner} has no preconditioner. Leave out {option('without_preconditioner')}.")
        drop_preconditioner(learner, config.method.name)
    if not config.method.takes_steps:  # the other learners say so themselves
        warn_without_statistics(learner.model, config.learner.normalization)
    data = held_out_data(run, options.split)
    data.check_same_job(processes)
    align(processes, learner)
    tasks = take_share(processes, data.tasks(options.split), config.training.test_episodes)
    scores = score_share(processes, learner, tasks, config.learner.test_steps, head)
    result = make_result(run, iteration, data, scores, options.split, None if head else learner)
    result = dataclasses.replace(result, fine_tuner=fine_tuner, without_preconditioner=options.without_preconditioner)
    if "test_steps" in options.changes and result.steps is None:
        text = "%s has no effect on a head. For gradient steps on fixed features, set %s to steps."
        log.warning(text, option("test_steps"), option("fine_tuner"))
    return result


def prepare_comparison(
    planned: Mapping[Path, Config], begun: Mapping[Path, Run], fine_tuner: str | None
) -> TrainAndScore:
    first = next(iter(planned.values()))
    way = check_fine_tuner(fine_tuner, first.inputs.regression) if fine_tuner else OWN
    loaded = _shared_data(first, next(iter(begun.values()), None))
    new = {config.method.name: folder for folder, config in planned.items() if folder not in begun}
    tested, origins = set(), {run.origin for run in begun.values()}
    for folder in (*begun, *new.values()):  # in this order, since a run that exists gives the others its split
        whole, _, data = prepare(planned[folder], folder, loaded)
        tested.add(data.tested_on())
        origins.add(None if folder in begun else origin_of(whole))
        for split in SPLITS:
            data.tasks(split)
        build_learner(planned[folder], data.layout)
    if len(tested) > 1 or len(origins - {None}) > 1:
        what = "have the same test tasks" if len(tested) > 1 else "start from the same weights"
        raise FewstepError(
            f"The runs in {folder.parent} would not all {what}. Choose another {option('out')}, to train them alike."
        )

    def train_and_score(config: Config, folder: Path, on_step: OnStep) -> Compared:
        prepared = prepare(config, folder, loaded)
        data = prepared.unseen
        try:
            run = _train(prepared, folder, on_step).run
        except DivergenceError as error:
            log.warning(DIVERGED, folder, error)
            metric = "mse" if config.inputs.regression else "accuracy"
            scores = TaskScores(metric, [math.nan] * config.training.test_episodes, config.learner.normalization)
        else:
            scores = test_scores(run, run.learner("best", config.training.device)[0], data, [way])[way]
        scores = dataclasses.replace(scores, values=data.independent(scores.values))
        return Compared(scores, caveats_of(open_run(folder), data), data.left_out.get("test"))

    return train_and_score


def prepare(
    config: Config, folder: Path, loaded: Data | None = None, processes: ProcessGroup = SINGLE_PROCESS
) -> Prepared:
    """The data for the run in `folder`, which may be new. `loaded` saves reading it again. Nothing is written."""
    layout = processes.from_main(lambda: resumed.layout() if (resumed := run_to_resume(folder, config)) else None)
    if loaded and (layout is None or layout.preparation == loaded.layout.preparation):
        data = dataclasses.replace(loaded, config=config)
    else:
        data = load_data(config, layout)
    if config.fits_prior:
        prior_runs.check_enough(data)

    def read() -> tuple[Start | None, list[Seen], bool, bool, Any]:
        if resumed := run_to_resume(folder, config):
            keep_split(resumed, data)
            start, seen = resumed.start(), seen_by(resumed)
        else:
            start, seen = read_start(data) if config.inputs.init else (None, [])
        return start, seen, not resumed, not resumed or has_record(resumed), data.groups and data.groups.split

    start, seen, new, leaves_out, split = processes.from_main(read)
    whole = dataclasses.replace(data, base_layout=dataclasses.replace(data.base_layout, start=start))
    if data.groups is None:
        return Prepared(whole, seen if new else None, whole)
    data.groups.split = split
    if leaves_out:  # a mixture can resume with some other images, since it is known by each class's first
        recorded, seen = seen, distinct([*seen, *seen_in(data.groups)])
        new = new or len(seen) > len(recorded)
    found = [find_overlap(whole, "val", seen), find_overlap(whole, "test", seen)]
    unseen = leave_out(whole, found) if leaves_out else dataclasses.replace(whole, kept_in={"test": found[1]})
    return Prepared(whole, seen if new else None, unseen)


def _train(
    prepared: Prepared,
    folder: Path,
    on_step: OnStep,
    processes: ProcessGroup = SINGLE_PROCESS,
    on_estimate: OnEstimate | None = None,
) -> Result:
    keep_freed_memory()
    (whole, seen, data), config = prepared, prepared.whole.config
    if (left_out := data.left_out.get("val")) and processes.is_main:  # the result tells what the test leaves out
        log.warning("%s", left_out)
    tasks = {split: data.tasks(split) for split in SPLITS}
    data.check_same_job(processes)
    distributed = processes.size > 1
    trainer = None if config.fits_prior else build_trainer(config, tasks["train"], data.layout, distributed)
    if on_estimate is not None:
        processes.from_main(lambda: _tell_estimate(folder, data, processes.size, on_estimate))
    with sole_writer(folder) if processes.is_main else contextlib.nullcontext():
        progress = RunInProgress(folder, whole, processes, lambda: trainer.engine if trainer else "plain", on_step)
        if seen is not None:
            progress.run = dataclasses.replace(
                processes.from_main(lambda: write_record(progress.run, seen)), config=config
            )
        torch.manual_seed(config.training.seed)
        if trainer is None:
            processes.from_main(lambda: prior_runs.train_prior(progress.run, data, progress.after_step))
        else:
            _fit(trainer, tasks["val"], progress, processes)
        run, device = progress.run, config.training.device
        if processes.is_main:
            learner, best = run.learner("best", device)
        else:
            learner, best = trainer.learner if trainer else build_learner(config, data.layout).to(device), 0
        align(processes, learner)
        scores = test_scores(run, learner, data, [OWN], processes)[OWN]
        return processes.from_main(lambda: _conclude(progress, learner, best, data, scores))


def _fit(trainer: Trainer, validation: TaskStream, progress: RunInProgress, processes: ProcessGroup) -> None:
    config = progress.run.config
    trainer.checks_identity = False  # the run's settings and its record of the data stand for that
    try:
        trainer.fit(
            config.training.iterations,
            validation=validation,
            validate_every=config.training.validate_every,
            validation_episodes=config.training.validation_episodes,
            validation_steps=config.learner.test_steps,
            out=progress.run.folder,
            callback=progress.after_step if processes.is_main else None,
        )
    except DivergenceError as error:
        if not processes.is_main:
            raise
        settings = f"{option('inner_lr')}, {option('lr')} and {option('clip')}, with a new {option('out')}"
        raise DivergenceError(f"{error} The settings are {settings}. {progress.kept()}") from None


def _tell_estimate(folder: Path, data: Data, process_count: int, tell: OnEstimate) -> None:
    training = data.config.training
    if (done := iterations_made(folder)) < training.iterations:
        log.info("Timing an iteration, for an estimate.")
        with contextlib.suppress(DivergenceError):  # training will say so, with the remedy
            tell(estimated_seconds(data, done) / min(process_count, training.batch_size))


def _conclude(progress: RunInProgress, learner: Learner, iteration: int, data: Data, scores: TaskScores) -> Result:
    from fewstep.experiments.reports import write_report  # it brings matplotlib, which evaluating does without

    run, settings = progress.run, data.config.learner
    result = result_with_baselines(run, iteration, data, scores, learner)
    if progress.needs_report:
        write_report(run.folder / REPORT, learner, data, result)
    if not math.isfinite(result.mean):
        fewer = min(settings.steps, settings.test_steps // 2)
        test = advice(f"`fewstep evaluate {run.folder} --steps {fewer}`", f"fewstep.evaluate with steps={fewer}")
        raise DivergenceError(
            f"Training ended, but adapting for {settings.test_steps} steps diverges on test tasks. Try {test}, or a "
            f"new run with a lower {option('inner_lr')} or {option('lr')}."
        )
    return result


def _shared_data(config: Config, existing: Run | None) -> Data:
    """The data of a comparison. No method's defaults change how it is read, and new runs read it as old ones do."""
    if existing is None:
        return load_data(config)
    layout = existing.layout()
    if layout.backbone is not None:  # that run has trained its own copy of the weights
        weights = config.inputs.published_weights(layout)
        layout = dataclasses.replace(layout, backbone=dataclasses.replace(layout.backbone, weights=weights))
    return load_data(config, layout)
