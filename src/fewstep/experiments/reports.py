"""Gathering what the report of a run on labelled examples shows."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from fewstep.data.groups import Groups
from fewstep.data.tables.table_set import TableSet
from fewstep.data.tables.table_tasks import TableTasks
from fewstep.experiments.data import Data
from fewstep.experiments.result import Result
from fewstep.experiments.scores import test_tasks
from fewstep.files import write_whole
from fewstep.learners.base import Learner
from fewstep.learners.stepping import SteppingLearner
from fewstep.report import table_sections
from fewstep.report.page import Section
from fewstep.report.run_page import example_sections, run_page, sources_section
from fewstep.training.evaluation import Score, score_steps

CURVE_TASKS = 100
CURVE_POINTS = 300  # of a generated task, which is drawn as a curve


def write_report(path: Path, learner: Learner, data: Data, result: Result, more: Sequence[Section] = ()) -> None:
    config, first = result.run.config, []
    if result.baselines:
        first.append(table_sections.baselines_section(result.score, result.baselines, result.groups))
    if result.sources:
        first.append(sources_section(result.sources))
    page = run_page(
        title=f"{config.method.title} on {config.inputs.title}",
        score=result.score,
        result=result.record(),
        shape=config.inputs.task_shape(),
        settings=config.in_effect(),
        history=result.run.history(),
        by_steps=_by_steps(learner, data, config.learner.test_steps),
        learner=learner.cpu(),
        interval_over=result.groups,
        first=first,
        more=[*_examples(data.groups, learner, data, result.steps), *more],
    )
    write_whole(path, page.encode(errors="replace"))


@functools.singledispatch
def _examples(groups: Groups | None, learner: Learner, data: Data, steps: int | None) -> list[Section]:
    """Pictures of a few test tasks. A kind of data that has its own registers them here."""
    if groups is None:
        data = dataclasses.replace(data, config=data.config.updated({"test_queries": CURVE_POINTS}))
    return example_sections(learner, list(test_tasks(data, 3, raw=True)), steps)


@_examples.register
def _(groups: TableSet, learner: Learner, data: Data, steps: int | None) -> list[Section]:
    schema, tasks, fitted = groups.schema, data.tasks("test"), []
    if isinstance(tasks, TableTasks) and (scale := schema.target_scale):
        for index, (name, episode) in enumerate(zip(tasks.names[:3], tasks, strict=False)):
            offset, guess = groups.answers[tasks.rows(index)[0]].mean(), learner.predict_queries(episode, [steps])[0]
            true, predicted = (offset + scale * y.flatten().double() for y in (episode.query_y, guess))
            fitted.append((f"{schema.task} {name}", true, predicted))
    shown = [table_sections.fitted_section(schema.target, fitted)] if fitted else []
    return [*shown, table_sections.columns_section(schema)]


def _by_steps(learner: Learner, data: Data, most: int) -> dict[int, Score]:
    if not isinstance(learner, SteppingLearner):
        return {}
    steps = sorted({*range(min(most, 5) + 1), *range(0, most, max(5, most // 10)), most})
    scores = score_steps(learner, test_tasks(data, CURVE_TASKS), steps)
    return {count: each.summary() for count, each in zip(steps, scores, strict=True)}
