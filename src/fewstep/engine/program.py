"""Running a compiled meta-gradient over a batch."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.engine.batching import Plan
from fewstep.engine.capture import Captured
from fewstep.engine.running import on_threads
from fewstep.randomness import Stream

Task = Callable[..., Sequence[Tensor]]  # (random stream, *the learner's tensors, *a chunk's) → [loss, *gradients]


class Program:
    """A compiled meta-gradient for episodes of one shape."""

    def __init__(self, task: Task, plan: Plan, captured: bool) -> None:
        self.plan = plan
        self._task = task
        self._captured = Captured(lambda tensors, chunk: task(None, *tensors, *chunk)) if captured else None

    def results(
        self, tensors: Sequence[Tensor], episodes: Sequence[Episode], streams: Sequence[Stream | None]
    ) -> Iterator[Sequence[Tensor]]:
        """[loss, *gradients] summed over each chunk of the episodes, in their order."""

        def run(start: int) -> Sequence[Tensor]:
            chunk = _joined(episodes[start : start + self.plan.width])
            return self._captured(tensors, chunk) if self._captured else self._task(streams[start], *tensors, *chunk)

        return on_threads(run, range(0, len(episodes), self.plan.width), self.plan.workers)


def _joined(episodes: Sequence[Episode]) -> list[Tensor]:
    """One episode's tensors as they are, or several episodes' stacked."""
    if len(episodes) == 1:
        return [tensor.contiguous() for tensor in episodes[0]]
    return [torch.stack(parts).contiguous() for parts in zip(*episodes, strict=True)]
