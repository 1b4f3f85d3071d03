"""What a fit has measured so far."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import Score


@dataclass
class History:
    """`rows` are the lines of metrics.jsonl. What was measured since the last row waits in the sums."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    loss_sum: float = 0.0
    loss_count: int = 0
    last: float = 0.0  # the latest update's loss
    seconds: float = 0.0
    training_seconds: float = 0.0  # without validation
    cpu_seconds: float = 0.0  # the same, summed over this process's threads
    noted_sums: dict[str, float] = field(default_factory=dict)

    def add_step(self, loss: float, noted: Mapping[str, float], seconds: float, cpu_seconds: float) -> None:
        self.training_seconds += seconds
        self.cpu_seconds += cpu_seconds
        self.loss_sum += loss
        self.loss_count, self.last = self.loss_count + 1, loss
        self.noted_sums = {name: self.noted_sums.get(name, 0.0) + value for name, value in noted.items()}

    def add_row(self, iteration: int, objective: str, score: Score | None) -> None:
        row: dict[str, Any] = {"iteration": iteration, objective: self.loss_sum / self.loss_count}
        row |= {name: total / self.loss_count for name, total in self.noted_sums.items()}
        row |= {clock: round(getattr(self, clock), 3) for clock in ("seconds", "training_seconds", "cpu_seconds")}
        if score is not None:
            row["validation"] = finite_or_null(dataclasses.asdict(score))
        self.rows.append(row)
        self.loss_sum, self.loss_count, self.noted_sums = 0.0, 0, {}

    def json_lines(self) -> bytes:
        return "".join(json.dumps(row) + "\n" for row in self.rows).encode()
