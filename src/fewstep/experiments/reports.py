"""Gathering what the report of a run on labelled examples shows."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fewstep.analysis.group_errors import COVERAGE
from fewstep.data.groups import Groups
from fewstep.data.tables.table_set import TableSet
from fewstep.data.tables.table_tasks import TableTasks
from fewstep.data.texts import TextSet
from fewstep.experiments.data import Data
from fewstep.experiments.prior_runs import read_final
from fewstep.experiments.result import Result
from fewstep.experiments.run import Run
from fewstep.experiments.scores import test_tasks
from fewstep.files import write_whole
from fewstep.learners.base import Learner
from fewstep.learners.prior_learner import PriorLearner
from fewstep.learners.stepping import SteppingLearner
from fewstep.report import table_sections
from fewstep.report.page import Section
from fewstep.report.prior_sections import DrawnGroup, error_by_rows_section, groups_section
from fewstep.report.run_page import example_sections, run_page, sources_section
from fewstep.training.evaluation import Score, score_steps

CURVE_TASKS = 100
CURVE_POINTS = 300  # of a generated task, which is drawn as a curve


def write_report(path: Path, learner: Learner, data: Data, result: Result, more: Sequence[Section] = ()) -> None:
    config, first = result.run.config, []
    if result.errors:
        first.append(table_sections.errors_section(result.errors, config.inputs.shots))
    if isinstance(learner, PriorLearner):
        first += _prior_sections(learner, data, result.run)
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
        history=[] if config.fits_prior else result.run.history(),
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
    if isinstance(tasks, TableTasks) and (scale := schema.target_scale) and not isinstance(learner, PriorLearner):
        for index, (name, episode) in enumerate(zip(tasks.names[:3], tasks, strict=False)):
            offset, guess = tasks.offset(tasks.rows(index)[0]), learner.predict_queries(episode, [steps])[0]
            true, predicted = (offset + scale * y.flatten().double() for y in (episode.query_y, guess))
            fitted.append((f"{schema.task} {name}", true, predicted))
    shown = [table_sections.fitted_section(schema.target, fitted)] if fitted else []
    return [*shown, table_sections.columns_section(schema)]


@_examples.register
def _(groups: TextSet, learner: Learner, data: Data, steps: int | None) -> list[Section]:
    return []


def _prior_sections(learner: PriorLearner, data: Data, run: Run) -> list[Section]:
    table, tasks, sections = data.groups, data.tasks("test"), []
    assert isinstance(table, TableSet) and isinstance(tasks, TableTasks)
    schema, x = table.schema, torch.from_numpy(table.linear_values())
    if scale := schema.target_scale:
        shown = {name: np.array(table.rows[name]) for name in tasks.names[:3]}
        varying = [
            at
            for at in range(len(schema.columns))
            if any(len(np.unique(table.raw_values[rows, at])) > 1 for rows in shown.values())
        ]
        place = schema.names.index(schema.time) if schema.time else varying[0] if len(varying) == 1 else None
        along, drawn = None if place is None or schema.columns[place].levels else schema.columns[place], []
        for index, (name, rows) in enumerate(shown.items()):
            known, episode = tasks.rows(index)[0], tasks.task_at(index)
            rows = np.union1d(np.random.default_rng(0).permutation(rows)[:CURVE_POINTS], known)
            rows = rows[~np.isnan(table.raw_values[rows, place or 0])] if along else rows
            bounds = learner.intervals([episode._replace(query_x=x[rows])], COVERAGE)
            curves = (schema.target_centre + scale * each.flatten().cpu().numpy() for each in bounds)
            points = table.raw_values[rows, place or 0], table.answers[rows], np.isin(rows, known)
            drawn.append(DrawnGroup(f"{schema.task} {name}", *points, *curves))
        sections.append(groups_section(schema.target, along, drawn))
    if held_out := read_final(run).held_out:
        sections.append(error_by_rows_section(schema.target, held_out))
    return sections


def _by_steps(learner: Learner, data: Data, most: int) -> dict[int, Score]:
    if not isinstance(learner, SteppingLearner):
        return {}
    steps = sorted({*range(min(most, 5) + 1), *range(0, most, max(5, most // 10)), most})
    scores = score_steps(learner, test_tasks(data, CURVE_TASKS), steps)
    return {count: each.summary() for count, each in zip(steps, scores, strict=True)}
