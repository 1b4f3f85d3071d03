"""Scores for each source of a Meta-Dataset mixture."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fewstep.training.evaluation import Score, TaskScores


@dataclass(frozen=True)
class BySource:
    scores: dict[str, Score]
    seen: Collection[str]  # the sources that the run trained on

    @classmethod
    def of(cls, scores: TaskScores, names: Sequence[str], seen: Collection[str]) -> "BySource":
        turns = {name: scores.values[first :: len(names)] for first, name in enumerate(names)}
        return cls({name: replace(scores, values=values).summary() for name, values in turns.items() if values}, seen)

    def mean(self, seen: bool | None = None) -> Score | None:
        """Average all sources, or only the seen or unseen ones. Each counts equally. The interval is over episodes."""
        chosen = [score for name, score in self.scores.items() if seen in (None, name in self.seen)]
        if not chosen:
            return None
        return replace(
            chosen[0],
            mean=sum(score.mean for score in chosen) / len(chosen),
            ci95=math.hypot(*(score.ci95 for score in chosen)) / len(chosen),
            episodes=sum(score.episodes for score in chosen),
        )

    def record(self) -> dict[str, Any]:
        def brief(score: Score) -> dict[str, Any]:
            return {"mean": score.mean, "ci95": score.ci95, "episodes": score.episodes}

        seen, unseen = self.mean(True), self.mean(False)
        sources = {name: brief(score) | {"seen": name in self.seen} for name, score in self.scores.items()}
        return {"sources": sources, "seen": seen and brief(seen), "unseen": unseen and brief(unseen)}

    def table(self) -> list[list[str]]:
        def row(name: str, score: Score, kind: str) -> list[str]:
            return [name, kind, f"{100 * score.mean:.2f} ± {100 * score.ci95:.2f}", str(score.episodes)]

        rows = [["source", "", "accuracy (%)", "tasks"]]
        for seen, kind in ((True, "seen"), (False, "unseen")):
            rows += [row(name, score, kind) for name, score in self.scores.items() if (name in self.seen) == seen]
            if mean := self.mean(seen):
                rows.append(row("mean", mean, kind))
        return rows
