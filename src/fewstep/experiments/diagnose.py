"""`fewstep diagnose`: what a run's features look like on held-out classes."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewstep import measures
from fewstep.analysis import geometry
from fewstep.analysis.diagnosis import Diagnosis, Geometry
from fewstep.analysis.preconditioning import Preconditioning, preconditioning
from fewstep.analysis.travel import travel
from fewstep.data.seen import LeftOut
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import FewstepError, option
from fewstep.experiments.config import Config
from fewstep.experiments.costs import costs_beside_maml
from fewstep.experiments.data import Data, load_data
from fewstep.experiments.held_out import held_out_data, open_for_testing
from fewstep.experiments.leaks import caveats_of
from fewstep.experiments.reports import write_report
from fewstep.experiments.resuming import check_report_path
from fewstep.experiments.run import CONFIG, REPORT, Run, open_run
from fewstep.experiments.scores import OWN, result_with_baselines, test_scores, test_tasks
from fewstep.files import is_foreign
from fewstep.heads.choices import fine_tuners_for
from fewstep.learners.base import Learner
from fewstep.learners.maml import MAML
from fewstep.learners.stepping import SteppingLearner
from fewstep.learners.tuning import TuningLearner
from fewstep.report.diagnosis import diagnosis_sections
from fewstep.training.distributed.process_group import SINGLE_PROCESS
from fewstep.training.evaluation import score_share, take_share

MOST_CLASSES, MOST_PER_CLASS, MOST_EXAMPLES = 500, 200, 4000
ON_OTHER_DATA = "diagnosis.html"
TRAVEL_TASKS, PRECONDITIONER_TASKS = 100, 20
_TEST_SETTINGS = ("data", "shots", "test_queries", "test_episodes", "max_ways", "max_support", "max_queries")


@dataclass(frozen=True)
class Findings:
    diagnoses: list[Diagnosis]
    cka: float | None
    conditions: str
    report: Path
    caveat: str
    left_out: LeftOut | None

    def record(self) -> dict[str, Any]:
        records = [diagnosis.record() for diagnosis in self.diagnoses]
        record = records[0] if len(records) == 1 else {"runs": records, "cka": self.cka}
        record |= {"left_out": self.left_out.record()} if self.left_out else {}
        return record | ({"caveat": self.caveat} if self.caveat else {})


def diagnose(
    folders: Sequence[Path],
    changes: Mapping[str, Any],
    report: Path | None = None,
    cost: bool = False,
    rules: Sequence[str] = (),
) -> Findings:
    """Measure one run, or two on the first one's test tasks, and add it all to the first one's report.

    `rules` names again, as FILE.py:CLASS, the user's own rules that the runs were trained with.
    """
    keep_freed_memory()
    if report is not None and report.suffix.lower() not in (".html", ".htm"):
        raise FewstepError(
            f"The report is a web page, and {report} is not. Give {option('out')} a name that ends in .html."
        )
    opened = _open_alike(folders, rules)
    first = open_for_testing(opened[0], changes)
    shared = {name: first.config[name] for name in _TEST_SETTINGS}
    runs = [first, *(open_for_testing(run, {**changes, **shared}) for run in opened[1:])]
    sets = [held_out_data(run, "test") for run in runs]
    own_data = _is_own(first, sets[0])
    report = report or folders[0] / (REPORT if own_data else ON_OTHER_DATA)
    _check_out(report, first)
    if len({data.tested_on() for data in sets}) > 1:
        raise FewstepError(
            f"{folders[0]} and {folders[1]} hold out different classes or examples. "
            f"Diagnose each alone, or give other {option('data')}."
        )
    costs = costs_beside_maml(replace(sets[0], groups=load_data(first.config, first.layout()).groups)) if cost else {}
    learners = [run.learner("best", run.config.training.device) for run in runs]
    measured = [_measure(run, *loaded, data) for run, loaded, data in zip(runs, learners, sets, strict=True)]
    diagnoses, features = [diagnosis for diagnosis, _ in measured], [features for _, features in measured]
    diagnoses[0] = replace(diagnoses[0], costs=costs)
    cka = measures.cka(features[0], features[1]).item() if len(runs) == 2 else None
    said = [sentence for run, data in zip(runs, sets, strict=True) for sentence in caveats_of(run, data)]
    caveat = " ".join(dict.fromkeys(said))
    conditions = f"{_conditions(first.config, diagnoses[0], own_data)} {caveat}".strip()
    # The rest of the report stays that of the run's own test, whatever was changed for this one.
    own = open_for_testing(opened[0], {name: changes[name] for name in ("data", "device") if name in changes})
    (learner, iteration), data = learners[0], replace(sets[0], config=own.config)
    result = result_with_baselines(own, iteration, data, test_scores(own, learner, data, [OWN])[OWN], learner)
    write_report(report, learner, data, result, diagnosis_sections(diagnoses, cka, conditions))
    return Findings(diagnoses, cka, conditions, report, caveat, sets[0].left_out.get("test"))


def _open_alike(folders: Sequence[Path], rules: Sequence[str]) -> list[Run]:
    """The runs, each with its rule, if they can take the same tasks."""
    runs, by_class = [open_run(folder) for folder in folders], {rule.rpartition(":")[2]: rule for rule in rules}
    if unused := by_class.keys() - {run.config.method.name for run in runs if run.config.method.is_users}:
        raise FewstepError(f"No run here was trained with {by_class[min(unused)]}. Leave it out of {option('method')}.")
    for name in ("dataset", "ways", "task", "target"):
        if (first := runs[0].config[name]) != (last := runs[-1].config[name]):
            raise FewstepError(
                f"{option(name)} is {first} in the first run and {last} in {folders[-1]}. Give two that agree."
            )
    return [run.with_rule(by_class.get(run.config.method.name)) for run in runs]


def _is_own(run: Run, data: Data) -> bool:
    """A score on other data must not take the place of the run's own, at the top of its report."""
    return data.groups is None or (data.own and set(data.groups.split["test"]) <= run.split()["test"].keys())


def _check_out(report: Path, run: Run) -> None:
    """It may replace the run's own report, or an earlier diagnosis that is not another run's report."""
    check_report_path(report)
    if report.resolve() != (run.folder / REPORT).resolve():
        of_a_run = report.name == REPORT and (report.parent / CONFIG).exists()
        if is_foreign(report, lambda path: not of_a_run and b"<h2>Diagnosis</h2>" in path.read_bytes()):
            raise FewstepError(
                f"{report} is the report of another run or of a comparison. Choose another {option('out')}."
            )


def _measure(run: Run, learner: Learner, iteration: int, data: Data) -> tuple[Diagnosis, Tensor]:
    scores = test_scores(run, learner, data, [OWN, *fine_tuners_for(data.config.inputs.regression)])
    x, labels, classes = _examples(data)
    features, shape, moved = geometry.features_of(learner, x), None, None
    if not features.isfinite().all():
        raise FewstepError(f"The features of {run.folder} are not finite. Train it again with a lower {option('lr')}.")
    if classes:
        tightness, theorem = geometry.clustering(features, labels), geometry.theorem(features, labels)
        shape = Geometry(classes, len(x), tightness, theorem, geometry.discriminant_plane(features, labels))
    if isinstance(learner, SteppingLearner | TuningLearner):
        moved = travel(learner, test_tasks(data, TRAVEL_TASKS), run.config.learner.test_steps)
    summaries = {name: data.summary(each) for name, each in scores.items()}
    found = _preconditioning(learner, data) if isinstance(learner, MAML) and learner.preconditioner else None
    return Diagnosis(str(run.folder), run.config.method.name, iteration, summaries, shape, moved, found), features


def _preconditioning(learner: MAML, data: Data) -> Preconditioning:
    plain, steps = copy.deepcopy(learner), data.config.learner.test_steps
    plain.preconditioner = None
    without = data.summary(
        score_share(
            SINGLE_PROCESS,
            plain,
            take_share(SINGLE_PROCESS, data.tasks("test"), data.config.training.test_episodes),
            steps,
        )
    )
    return preconditioning(learner, without, test_tasks(data, PRECONDITIONER_TASKS), steps)


def _examples(data: Data) -> tuple[Tensor, Tensor, list[str]]:
    """The same sample of held-out examples for every run, with their labels and the classes' names."""
    if not data.config.inputs.episode_ways:
        x = torch.cat([episode.query_x for episode in test_tasks(data, 10)])
        return x, x.new_zeros(0), []
    pool, generator = data.pool("test"), torch.Generator().manual_seed(0)
    names = list(pool.rows)
    names = [names[index] for index in torch.randperm(len(names), generator=generator)[:MOST_CLASSES]]
    each = min(MOST_PER_CLASS, max(20, MOST_EXAMPLES // len(names)))
    rows = [pool.rows[name].start + torch.randperm(len(pool.rows[name]), generator=generator)[:each] for name in names]
    labels = torch.cat([torch.full_like(part, number) for number, part in enumerate(rows)])
    return pool.take(torch.cat(rows).numpy()), labels, names


def _conditions(config: Config, diagnosis: Diagnosis, own_data: bool) -> str:
    shape, source = diagnosis.geometry, "" if own_data else f" from {config.inputs.data}"
    count, size = config.training.test_episodes, config.inputs.task_shape()
    tasks = f"Scores are on {count} {size} test tasks{source}, with 95% intervals."
    if shape is None:
        return tasks
    return f"{shape.examples:,} {config.inputs.noun}s of {len(shape.classes)} held-out classes. {tasks}"
