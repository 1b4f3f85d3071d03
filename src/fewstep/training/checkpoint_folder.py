"""The checkpoints and metrics in one folder."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fewstep.errors import FewstepError, option
from fewstep.files import write_whole
from fewstep.training import checkpoints
from fewstep.training.checkpoints import BEST, LATEST, METRICS, Checkpoint
from fewstep.training.evaluation import Score
from fewstep.training.frozen_weights import FrozenWeights


class _Written(NamedTuple):
    iteration: int
    checkpoint: bytes
    metrics: bytes


class CheckpointFolder:
    """Writes the best checkpoint, the latest one and the metrics. The caller locks the folder against other writers.

    They are written in that order, and the latest checkpoint also holds the metrics, so a kill loses nothing.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.frozen = FrozenWeights(path)
        self._recent: deque[_Written] = deque(maxlen=2)
        # The best score is read from its own file, which can be newer than the latest. A copy of the latest has none.
        self._best = checkpoints.load(path / BEST, frozen=False).state if (path / BEST).exists() else {}

    def save_if_best(self, learner: nn.Module, iteration: int, score: Score) -> None:
        """Write the best checkpoint if `score` beats the one that it holds."""
        names = {self._best.get("metric", score.metric), score.metric}
        same_direction = self._best.get("higher_is_better", score.higher_is_better) == score.higher_is_better
        if not same_direction or (len(names) > 1 and names != {"mse", "loss"}):  # one loss may be written both ways
            raise FewstepError(
                f"{self.path / BEST} was chosen by {self._best['metric']}, which cannot be compared with this "
                f"validation's {score.metric}. Use the same metric, or choose another folder for {option('out')}."
            )
        if score.is_better_than(self._best.get("validation")):
            state: dict[str, Any] = {"iteration": iteration, "validation": score.mean}
            state |= {"metric": score.metric, "higher_is_better": score.higher_is_better}
            write_whole(self.path / BEST, self._encode(learner, {}, state))
            self._best = state

    def save_latest(
        self, learner: nn.Module, tensors: Mapping[str, Mapping[str, Tensor]], state: dict[str, Any], metrics: bytes
    ) -> None:
        """Write the latest checkpoint, with further groups of `tensors`, and then the metrics."""
        self._write(_Written(state["iteration"], self._encode(learner, tensors, state), metrics))

    def roll_back(self, iteration: int) -> None:
        """Put back the previous checkpoint if the latest holds the weights of `iteration`, which have diverged."""
        if len(self._recent) == 2 and self._recent[1].iteration == iteration:
            self._write(self._recent[0])

    def _encode(self, learner: nn.Module, tensors: Mapping[str, Mapping[str, Tensor]], state: dict[str, Any]) -> bytes:
        weights, reference = self.frozen.split_off(learner)
        return checkpoints.encode({**tensors, "learner": weights}, state | reference)

    def _write(self, files: _Written) -> None:
        write_whole(self.path / LATEST, files.checkpoint)
        write_whole(self.path / METRICS, files.metrics)
        self._recent.append(files)


def resumable(folder: Path) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None for a new start. A folder that has lost one is refused."""
    if not (folder / LATEST).exists():
        if left := [name for name in (BEST, METRICS) if (folder / name).exists() and (folder / name).stat().st_size]:
            raise FewstepError(
                f"{folder} holds {' and '.join(left)}, but {LATEST} is missing, so training cannot resume there. "
                "Restore a copy of that file, or start again in another folder."
            )
        return None
    latest = checkpoints.load(folder / LATEST)
    if "history" not in latest.state:
        raise FewstepError(
            f"{latest.path} holds weights alone, without the optimiser's state, so training cannot resume from it. "
            "Restore the file that training wrote, or start again in another folder."
        )
    check_best_kept(latest)
    return latest


def check_best_kept(latest: Checkpoint) -> None:
    """Refuse a folder whose best checkpoint is gone although it had a finite validation score."""
    best = latest.path.with_name(BEST)
    rows: list[dict[str, Any]] = latest.state.get("history", {}).get("rows", [])
    if not best.exists() and any(row.get("validation", {}).get("mean") is not None for row in rows):
        raise FewstepError(
            f"{best} is missing, and it held the weights with the best validation score. Restore a copy. "
            f"To take the newest weights in their place, copy {LATEST} to {BEST}."
        )
