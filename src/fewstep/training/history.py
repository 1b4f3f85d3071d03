"""What a fit has measured so far."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import Score


@dataclass
class History:
    """`rows` are the lines of metrics.jsonl. The losses since the last row wait in `loss_sum` and `loss_count`."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    loss_sum: float = 0.0
    loss_count: int = 0
    seconds: float = 0.0
    training_seconds: float = 0.0  # without validation
    cpu_seconds: float = 0.0  # the same, summed over this process's threads

    def add_loss(self, loss: float, seconds: float, cpu_seconds: float) -> None:
        self.training_seconds += seconds
        self.cpu_seconds += cpu_seconds
        self.loss_sum += loss
        self.loss_count += 1

    def add_row(self, iteration: int, score: Score | None) -> None:
        row: dict[str, Any] = {"iteration": iteration, "loss": self.loss_sum / self.loss_count}
        row |= {clock: round(getattr(self, clock), 3) for clock in ("seconds", "training_seconds", "cpu_seconds")}
        if score is not None:
            row["validation"] = finite_or_null(dataclasses.asdict(score))
        self.rows.append(row)
        self.loss_sum, self.loss_count = 0.0, 0

    def json_lines(self) -> bytes:
        return "".join(json.dumps(row) + "\n" for row in self.rows).encode()
