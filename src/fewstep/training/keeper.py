"""The checkpoints and metrics in one folder."""

from collections import deque
from pathlib import Path
from typing import NamedTuple

from torch import nn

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
        # The best file speaks for itself, since it can be newer than the latest.
        self._best = checkpoints.load(folder / BEST).state["validation"] if (folder / BEST).exists() else None

    def latest(self) -> Checkpoint | None:
        return checkpoints.load(self.folder / LATEST) if (self.folder / LATEST).exists() else None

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
