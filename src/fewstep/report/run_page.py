"""The report of one run."""

from collections.abc import Mapping, Sequence
from typing import Any

from fewstep.analysis.comparison import duration
from fewstep.analysis.sources import BySource
from fewstep.data.episode import Episode
from fewstep.learners.base import Learner
from fewstep.learners.maml import MAML
from fewstep.learners.stepping import SteppingLearner
from fewstep.report import figures
from fewstep.report.page import Section, render
from fewstep.rules.gap import GAP
from fewstep.rules.unfolded import UnfoldedPreconditioner
from fewstep.training.evaluation import Score


def run_page(
    *,
    title: str,
    score: Score,
    result: Mapping[str, Any],
    shape: str,
    settings: Mapping[str, Any],
    history: Sequence[Mapping[str, Any]],
    by_steps: Mapping[int, Score],
    learner: Learner,
    interval_over: int | None,
    first: Sequence[Section],
    more: Sequence[Section],
) -> str:
    """`by_steps` has test scores by number of steps. `interval_over` counts the tasks, where episodes share them."""
    steps = result["steps"]
    curves = Section(
        "Learning curves",
        "Each training point is the mean since the one before. Validation uses the same held-out tasks each time. "
        "Bars are 95% intervals over tasks.",
        figures.learning_curves(history, result["metric"], result["iteration"]),
    )
    sections = [
        *first,
        *([curves] if history else []),
        *_steps_section(learner, by_steps),
        *preconditioner_section(learner),
        *more,
    ]
    adapting = "a head fitted to each task" if steps is None else f"{steps} adaptation steps"
    tasks = (
        f"{interval_over} held-out tasks in {score.episodes} episodes"
        if interval_over
        else f"{score.episodes} held-out tasks"
    )
    summary = (
        f"{shape}, {adapting}, {score.normalization} normalization. The mean and 95% interval "
        f"over {tasks}, for the checkpoint of iteration {result['iteration']:,}."
    )
    summary += training_time(history, result["engine"])
    if "caveat" in result:
        summary += f" {result['caveat']}"
    return render(title, f"Test {score}".replace("mse", "MSE"), summary, sections, settings)


def training_time(history: Sequence[Mapping[str, Any]], engine: str | None) -> str:
    if not history:
        return ""
    last = history[-1]
    return f" The run made {last['iteration']:,} iterations in {duration(last['seconds'])} on the {engine} path."


def _steps_section(learner: Learner, by_steps: Mapping[int, Score]) -> list[Section]:
    if not isinstance(learner, SteppingLearner):
        return []
    caption = f"The best checkpoint on the first {by_steps[0].episodes} test tasks. Step 0 is before it has adapted."
    return [Section("Error against adaptation steps", caption, figures.adaptation_curve(by_steps, learner.steps))]


def preconditioner_section(learner: Learner) -> list[Section]:
    preconditioner = learner.preconditioner if isinstance(learner, MAML) else None
    if not isinstance(preconditioner, UnfoldedPreconditioner) or not (diagonals := preconditioner.diagonals()):
        return []
    if isinstance(preconditioner, GAP):
        index = "singular value, largest first"
        caption = "M scales each singular value of a layer's gradient. Those past the gradient's rank have no effect."
    else:
        index, caption = "row", "M scales each row of a layer's unfolded gradient."
    caption += " It starts at 1, the dashed line, where the step is MAML's."
    return [Section("The learned M", caption, figures.diagonals(diagonals, index))]


def sources_section(sources: BySource) -> Section:
    caption = (
        "A seen source gave training classes, and is tested on other classes. An unseen one gave none. "
        "In a mean, each source counts alike."
    )
    return Section("Accuracy by source", caption, table=sources.table())


def example_section(learner: Learner, examples: Sequence[Episode], steps: int | None) -> Section:
    if examples[0].support_y.is_floating_point():
        caption = f"The first {len(examples)} test tasks. The model sees only the dots."
        return Section("Fitted waves", caption, figures.fitted_waves(learner, examples, steps))
    caption = (
        f"The first test task, up to {figures.MOST_CLASSES} of its classes, as the model sees it. "
        "Under each query is the class that it was given."
    )
    return Section("An example episode", caption, figures.example_episode(learner, examples[0], steps))
