"""A run's score on each test task, kept in its folder so that no command measures the same thing twice."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Sequence

from fewstep.analysis.baselines import Baseline, against, baseline_scores, frozen_accuracies
from fewstep.analysis.group_errors import Errors, errors_on
from fewstep.data.episode import Episode
from fewstep.data.stream import Split
from fewstep.data.tables.table_tasks import TableTasks
from fewstep.errors import FewstepError
from fewstep.experiments.data import Data
from fewstep.experiments.leaks import caveats_of
from fewstep.experiments.result import Result
from fewstep.experiments.run import SCORES, Run
from fewstep.heads.choices import FINE_TUNERS
from fewstep.learners.base import Learner
from fewstep.training.checkpoints import checksum
from fewstep.training.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from fewstep.training.evaluation import TaskScores, score_heads, score_share, take_share
from fewstep.training.trainer import usable_device
from fewstep.version import __version__

OWN, FROZEN = "own", "the frozen backbone"


def test_tasks(data: Data, most: int | None = None, raw: bool = False) -> "itertools.islice[Episode]":
    episodes = data.config.training.test_episodes
    return itertools.islice(data.tasks("test", raw), min(episodes, most or episodes))


def test_scores(
    run: Run, learner: Learner, data: Data, ways_to_adapt: Sequence[str], processes: ProcessGroup = SINGLE_PROCESS
) -> dict[str, TaskScores]:
    """Scores of the best checkpoint, which `learner` holds, under `OWN` or a fine-tuner's name.

    `FROZEN` scores the pretrained backbone as it was before training, and is left out if that can no longer be read.
    """
    key = processes.from_main(lambda: _key(run, data))
    kept = processes.from_main(lambda: _kept(run, key, learner))
    missing = [name for name in ways_to_adapt if name not in kept]
    if OWN in missing:
        share = take_share(processes, data.tasks("test"), data.config.training.test_episodes)
        kept[OWN] = score_share(processes, learner, share, run.config.learner.test_steps)
    if FROZEN in missing and (frozen := _frozen_scores(run, data)):
        kept[FROZEN] = frozen
    if tuners := [name for name in missing if name not in (OWN, FROZEN)]:
        heads = [FINE_TUNERS[name]() for name in tuners]
        kept |= zip(tuners, score_heads(learner, test_tasks(data), heads), strict=True)
    if missing and processes.is_main:
        # As text, since JSON has no NaN.
        scores = {name: {"metric": each.metric, "values": list(map(repr, each.values))} for name, each in kept.items()}
        run.save_scores({"key": key, "scores": scores})
    return {name: kept[name] for name in ways_to_adapt if name in kept}


def make_result(
    run: Run, iteration: int, data: Data, scores: TaskScores, split: Split = "test", learner: Learner | None = None
) -> Result:
    """With the `learner` that made the scores, a table's result also has its errors in the target's units."""
    return Result(
        errors=_errors(learner, data, split) if learner else [],
        run=run,
        score=data.summary(scores, split),
        scores=data.independent(scores.values, split),
        iteration=iteration,
        split=split,
        groups=data.count_groups(len(scores.values), split),
        sources=data.by_source(scores, split),
        caveat=" ".join(caveats_of(run, data, split)) or None,
        left_out=data.left_out.get(split),
    )


def result_with_baselines(run: Run, iteration: int, data: Data, scores: TaskScores, learner: Learner) -> Result:
    result = make_result(run, iteration, data, scores, learner=learner)
    if data.config.inputs.pretrained:
        frozen = test_scores(run, learner, data, [FROZEN]).get(FROZEN)
        found = [against(result.metric, result.scores, FROZEN, frozen.values)] if frozen else []
        return dataclasses.replace(result, baselines=found)
    return dataclasses.replace(result, baselines=_baselines(data, result))


def _frozen_scores(run: Run, data: Data) -> TaskScores | None:
    inputs, layout = data.config.inputs, data.layout
    assert layout.backbone is not None
    try:
        weights = inputs.published_weights(layout) if inputs.blocks else layout.backbone.weights
    except FewstepError:
        return None
    if run.origin not in (None, checksum(weights, {})):
        return None
    extractor = inputs.blueprint(layout).build(None, weights).eval().to(usable_device(data.config.training.device))
    values = frozen_accuracies(extractor, inputs.problem(layout).head, test_tasks(data, raw=True))
    return TaskScores("accuracy", values, "running")


def _errors(learner: Learner, data: Data, split: Split) -> list[Errors]:
    """The errors on the split's own tasks and, if those ignore the order of the rows, on each group's first rows."""
    if not data.config.inputs.shares_target:
        return []
    streams = [data.tasks(split)]
    if not data.layout.preparation.time:
        streams.append(data.tasks(split, in_order=True))
    settings = data.config.training.test_episodes, data.config.learner.test_steps, data.layout.preparation.target_scale
    return [errors_on(learner, tasks, *settings) for tasks in streams if isinstance(tasks, TableTasks)]


def _baselines(data: Data, result: Result) -> list[Baseline]:
    """What simple models score on the same tasks. They need training and validation examples."""
    if not data.config.inputs.has_baselines or data.groups is None or not all(data.groups.split.values()):
        return []
    training, streams = data.config.training, (data.tasks("val"), data.tasks("test"))
    simple = baseline_scores(data.groups, *streams, training.validation_episodes, training.test_episodes)
    found = [against(result.metric, result.scores, name, data.independent(values)) for name, values in simple.items()]
    if result.groups == 1:
        return [dataclasses.replace(each, tasks=1, wins=int(each.gain.mean > 0)) for each in found]
    return found


def _kept(run: Run, key: str, learner: Learner) -> dict[str, TaskScores]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # then they are measured again
        saved = json.loads((run.folder / SCORES).read_bytes())
        if saved["key"] == key:
            return {
                name: TaskScores(
                    scores["metric"],
                    [float(value) for value in scores["values"]],
                    learner.normalization,
                    transductive=name == OWN and learner.transductive,
                )
                for name, scores in saved["scores"].items()
            }
    return {}


def _key(run: Run, data: Data) -> str:
    """A hash of everything that the scores depend on."""
    inputs, groups = data.config.inputs, data.groups
    tasks = {name: value for name, value in inputs.values().items() if name != "data"}
    examples = groups and (groups.split["test"], inputs.fingerprints(groups, "test"))
    learner = dataclasses.replace(run.config.learner, method=run.config.method.name)
    weights = hashlib.sha256(run.checkpoint("best").read_bytes()).hexdigest()
    parts = __version__, weights, learner, tasks, data.config.training.test_episodes, examples
    return hashlib.sha256(repr(parts).encode()).hexdigest()
