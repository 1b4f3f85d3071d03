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
    """Render the page. `by_steps` holds test scores, and `interval_over` counts the tasks if episodes share them."""
    steps = result["steps"]
    sections = list(first)
    if history:
        caption = (
            "Each training point is the mean since the previous one. Validation uses the same held-out tasks each "
            "time. Bars are 95% intervals over tasks."
        )
        curves = figures.learning_curves(history, result["metric"], result["iteration"])
        sections.append(Section("Learning curves", caption, curves))
    sections += [*_steps_section(learner, by_steps), *preconditioner_section(learner), *more]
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
    return f" The run made {last['iteration']:,} iterations in {duration(last['seconds'])} on the {engine} engine."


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
        "A seen source supplied training classes, and is tested on its other classes. An unseen one supplied none. "
        "Each source counts equally in a mean."
    )
    return Section("Accuracy by source", caption, table=sources.table())


def example_section(learner: Learner, examples: Sequence[Episode], steps: int | None) -> Section:
    if examples[0].support_y.is_floating_point():
        caption = f"The first {len(examples)} test tasks. The model sees only the dots."
        return Section("Fitted sinusoids", caption, figures.fitted_sinusoids(learner, examples, steps))
    caption = (
        f"The first test task, up to {figures.MAX_CLASSES} of its classes, as the model sees it. "
        "Under each query is its predicted class."
    )
    return Section("An example episode", caption, figures.example_episode(learner, examples[0], steps))
