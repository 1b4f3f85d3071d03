"""Gathering what a run's report shows."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fewstep.analysis.baselines import against, baseline_scores
from fewstep.data.tables.table_set import TableSet
from fewstep.data.tables.table_tasks import TableTasks
from fewstep.experiments.datasets import Data
from fewstep.experiments.leaks import caveats_of
from fewstep.experiments.methods import METHODS
from fewstep.experiments.result import Result
from fewstep.experiments.runs import Run
from fewstep.experiments.scoring import OWN, test_scores, test_tasks
from fewstep.files import write_whole
from fewstep.learners.base import Learner
from fewstep.learners.stepping import SteppingLearner
from fewstep.report import table_sections
from fewstep.report.page import Section
from fewstep.report.run_page import example_section, run_page, sources_section
from fewstep.training.evaluation import Score, TaskScores, score_steps

CURVE_TASKS = 100


def test_result(run: Run, learner: Learner, iteration: int, data: Data, scores: TaskScores | None = None) -> Result:
    """The best checkpoint's score, and for a table the baselines', if their training and validation rows are there."""
    config, scores = data.config, scores or test_scores(run, learner, data, [OWN])[OWN]
    baselines, tasks = [], data.task_count(config.test_episodes)
    if isinstance(data.groups, TableSet) and all(data.groups.split.values()):
        streams, own = (data.tasks("val"), data.tasks("test")), data.independent(scores.values)
        simple = baseline_scores(data.groups, *streams, config.validation_episodes, config.test_episodes)
        baselines = [against(scores.metric, own, name, data.independent(values)) for name, values in simple.items()]
        baselines = [
            dataclasses.replace(each, tasks=1, wins=int(each.gain.mean > 0)) if tasks == 1 else each
            for each in baselines
        ]
    result = Result(data.summary(scores), config, "test", iteration, run.engine, tasks=tasks, baselines=baselines)
    return dataclasses.replace(
        result,
        sources=data.by_source(scores),
        caveat=" ".join(caveats_of(run, data)) or None,
        left_out=data.left_out.get("test"),
    )


def write_report(
    path: Path, run: Run, learner: Learner, data: Data, result: Result, more: Sequence[Section] = ()
) -> None:
    config = run.config
    count = result.tasks
    first = [table_sections.baselines_section(result.score, result.baselines, count)] if result.baselines else []
    first += [sources_section(result.sources)] if result.sources else []
    page = run_page(
        title=f"{METHODS[config.method].title} on {config.task_name}",
        score=result.score,
        result=result.record(),
        shape=config.task_shape,
        settings=config.in_effect(),
        history=run.history(),
        by_steps=_by_steps(learner, data, config.test_steps),
        learner=learner.cpu(),
        interval_over=count,
        first=first,
        more=[*_examples(learner, data, result.steps), *more],
    )
    write_whole(path, page.encode(errors="replace"))


def _examples(learner: Learner, data: Data, steps: int | None) -> list[Section]:
    if not isinstance(data.groups, TableSet):
        dense = Data(dataclasses.replace(data.config, test_queries=300), None) if data.groups is None else data
        return [example_section(learner, list(test_tasks(dense, 3, pixels=True)), steps)]
    table, tasks, fitted = data.groups, data.tasks("test"), []
    if isinstance(tasks, TableTasks) and (scale := table.schema.target_scale):
        for index, (name, episode) in enumerate(zip(tasks.names[:3], tasks, strict=False)):
            offset, guess = table.answers[tasks.rows(index)[0]].mean(), learner.predict_queries(episode, [steps])[0]
            true, predicted = (offset + scale * y.flatten().double() for y in (episode.query_y, guess))
            fitted.append((f"{table.schema.task} {name}", true, predicted))
    shown = [table_sections.fitted_section(table.schema.target, fitted)] if fitted else []
    return [*shown, table_sections.columns_section(table.schema)]


def _by_steps(learner: Learner, data: Data, most: int) -> dict[int, Score]:
    if not isinstance(learner, SteppingLearner):
        return {}
    steps = sorted({*range(min(most, 5) + 1), *range(0, most, max(5, most // 10)), most})
    scores = score_steps(learner, test_tasks(data, CURVE_TASKS), steps)
    return {count: each.summary() for count, each in zip(steps, scores, strict=True)}
