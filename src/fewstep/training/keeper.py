"""The checkpoints and metrics in one folder."""

from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fewstep.errors import FewstepError
from fewstep.files import write_whole
from fewstep.training import checkpoints
from fewstep.training.checkpoints import BEST, LATEST, METRICS, Checkpoint
from fewstep.training.evaluation import Score, improves


class Snapshot(NamedTuple):
    iteration: int
    checkpoint: bytes
    metrics: bytes


class Keeper:
    """Writes in an order that a kill cannot spoil: the best, then the latest, then the metrics, which the latest holds.

    The caller holds the folder against other writers.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._recent: deque[Snapshot] = deque(maxlen=2)
        # The best file speaks for itself, since it can be newer than the latest. A copy of the latest has no score.
        self._best = checkpoints.load(folder / BEST).state.get("validation") if (folder / BEST).exists() else None

    def latest(self) -> Checkpoint | None:
        return resumable(self.folder)

    def offer_best(self, learner: nn.Module, iteration: int, score: Score) -> None:
        if improves(score.metric, score.mean, self._best):
            state = {"iteration": iteration, "validation": score.mean}
            write_whole(self.folder / BEST, checkpoints.encode({"learner": learner.state_dict()}, state))
            self._best = score.mean

    def keep(self, snapshot: Snapshot) -> None:
        write_whole(self.folder / LATEST, snapshot.checkpoint)
        write_whole(self.folder / METRICS, snapshot.metrics)
        self._recent.append(snapshot)

    def withdraw(self, iteration: int) -> None:
        """The weights of `iteration` have diverged. If they are the latest checkpoint, put back the one before."""
        if len(self._recent) == 2 and self._recent[1].iteration == iteration:
            self.keep(self._recent[0])


def resumable(folder: Path) -> Checkpoint | None:
    """The checkpoint that training goes on from, or None for a new start. A folder that has lost one is refused."""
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
    """Every finite validation leaves a best checkpoint, and no other weights may stand in for it unasked."""
    best = latest.path.with_name(BEST)
    rows: list[dict[str, Any]] = latest.state.get("history", {}).get("rows", [])
    if not best.exists() and any(row.get("validation", {}).get("mean") is not None for row in rows):
        raise FewstepError(
            f"{best} is missing, and it held the weights with the best validation score. Restore a copy. "
            f"To take the newest weights in their place, copy {LATEST} to {BEST}."
        )
