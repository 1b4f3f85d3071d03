"""Putting the figures and the facts of a run on one page."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from matplotlib.figure import Figure

from fewstep.data.episode import Episode
from fewstep.learners.maml import MAML
from fewstep.preconditioners.gap import GAP
from fewstep.preconditioners.unfolded import UnfoldedPreconditioner
from fewstep.report import figures
from fewstep.training.evaluation import Score
from fewstep.version import __version__


@dataclass(frozen=True)
class _Section:
    heading: str
    caption: str
    figure: Figure

    @property
    def source(self) -> str:
        picture = io.BytesIO()
        self.figure.savefig(picture, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()


def render(
    *,
    title: str,
    result: Mapping[str, Any],
    settings: Mapping[str, Any],
    history: Sequence[Mapping[str, Any]],
    scores: Mapping[int, Score],
    learner: MAML,
    examples: Sequence[Episode],
) -> str:
    """The page. `scores` are on test tasks, by number of steps, and `examples` are the first test tasks."""
    steps = result["steps"]
    sections = [
        _Section(
            "Learning curves",
            "Each training point is the mean since the one before. Validation uses the same held-out tasks each time. "
            "Bars are 95% intervals over tasks.",
            figures.learning_curves(history, result["metric"], result["iteration"]),
        ),
        _Section(
            "Error against adaptation steps",
            f"The best checkpoint on {result['episodes']} test tasks. Step 0 is before it has adapted.",
            figures.adaptation_curve(scores, learner.steps),
        ),
        *_preconditioner_section(learner),
        _example_section(learner, examples, steps),
    ]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fewstep.report", "."), autoescape=True)
    return templates.get_template("report.html.jinja").render(
        title=title,
        score=scores[steps],
        result=result,
        last=history[-1],
        sections=sections,
        settings=settings,
        version=__version__,
    )


def _preconditioner_section(learner: MAML) -> list[_Section]:
    preconditioner = learner.preconditioner
    if not isinstance(preconditioner, UnfoldedPreconditioner) or not (diagonals := preconditioner.diagonals()):
        return []
    if isinstance(preconditioner, GAP):
        index = "singular value, largest first"
        caption = "M scales each singular value of a layer's gradient. Those past the gradient's rank have no effect."
    else:
        index, caption = "row", "M scales each row of a layer's unfolded gradient."
    caption += " It starts at 1, the dashed line, where the step is MAML's."
    return [_Section("The learned M", caption, figures.diagonals(diagonals, index))]


def _example_section(learner: MAML, examples: Sequence[Episode], steps: int) -> _Section:
    if examples[0].support_y.is_floating_point():
        caption = f"The first {len(examples)} test tasks. The model sees only the dots."
        return _Section("Fitted waves", caption, figures.fitted_waves(learner, examples, steps))
    caption = (
        f"The first test task, up to {figures.MOST_CLASSES} of its classes, as the model sees it. "
        "Under each query is the class that it was given."
    )
    return _Section("An example episode", caption, figures.example_episode(learner, examples[0], steps))
