"""The two ways in which a run is trained and tested: on labelled examples, or by reinforcement learning."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fewstep.analysis.comparison import Floats
from fewstep.data.seen import LeftOut
from fewstep.data.stream import Split
from fewstep.experiments.config import Config
from fewstep.experiments.result import Result
from fewstep.experiments.resuming import OnStep
from fewstep.experiments.run import Run, Which
from fewstep.training.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from fewstep.training.evaluation import TaskScores

OnEstimate = Callable[[float], object]  # is told the seconds that the rest of a run should take, before it starts

DIVERGED = "%s diverged, and the others go on. %s"


class TestOptions(NamedTuple):
    changes: Mapping[str, Any]  # the settings that differ from the run's for this test
    split: Split = "test"
    checkpoint: Which = "best"
    fine_tuner: str | None = None
    without_preconditioner: bool = False


class Compared(NamedTuple):
    """One run of a comparison. The scores are NaN if it diverged."""

    scores: TaskScores
    caveats: Sequence[str]
    left_out: LeftOut | None = None
    returns: Floats | None = None  # of a policy: by number of adaptation steps, and task


TrainAndScore = Callable[[Config, Path, OnStep], Compared]


class Procedure(Protocol):
    def train(
        self,
        config: Config,
        folder: Path,
        on_step: OnStep,
        processes: ProcessGroup = SINGLE_PROCESS,
        on_estimate: OnEstimate | None = None,
    ) -> Result:
        """Train or resume, test the best checkpoint and write the report. Nothing is written until all checks pass.

        Only the first process opens the folder, and calls `on_step`.
        """

    def estimate_seconds(self, config: Config) -> float:
        """How long a new run would take."""

    def evaluate(self, run: Run, options: TestOptions, processes: ProcessGroup = SINGLE_PROCESS) -> Result:
        """Score a checkpoint on held-out tasks."""

    def prepare_comparison(
        self, planned: Mapping[Path, Config], begun: Mapping[Path, Run], fine_tuner: str | None
    ) -> TrainAndScore:
        """Check that all the runs can be made and would have the same test, and return what makes one."""


def procedure_for(config: Config) -> Procedure:
    """Each is imported when it is needed, since it imports this module."""
    if config.inputs.reinforcement:
        from fewstep.experiments.reinforcement import procedure

        return procedure
    from fewstep.experiments import supervised

    return supervised
