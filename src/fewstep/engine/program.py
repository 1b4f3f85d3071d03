"""Running a compiled meta-gradient over a batch."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.engine.batching import Plan


class Program:
    """A compiled meta-gradient for episodes of one shape. Each of its workers has `threads` threads."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], plan: Plan, threads: int) -> None:
        self._function = function
        self._width = plan.width
        self._whole = plan.whole
        self._threads = threads
        self._pool = ThreadPoolExecutor(plan.workers, "fewstep") if plan.workers > 1 else None

    def results(self, tensors: Sequence[Tensor], episodes: Sequence[Episode]) -> Iterator[Sequence[Tensor]]:
        """[loss, *gradients] summed over each chunk of the episodes, in their order."""
        if self._whole:
            with torch.no_grad():
                return iter([self._function(*tensors, *(part for episode in episodes for part in joined([episode])))])

        def run(start: int) -> Sequence[Tensor]:
            if self._pool is not None and torch.get_num_threads() != self._threads:
                torch.set_num_threads(self._threads)  # for this worker: threads that have run PyTorch keep their own
            with torch.no_grad():
                return self._function(*tensors, *joined(episodes[start : start + self._width]))

        starts = range(0, len(episodes), self._width)
        return map(run, starts) if self._pool is None else self._pool.map(run, starts)


def joined(episodes: Sequence[Episode]) -> list[Tensor]:
    """One episode's tensors as they are, or several episodes' stacked."""
    if len(episodes) == 1:
        return [tensor.contiguous() for tensor in episodes[0]]
    return [torch.stack(parts).contiguous() for parts in zip(*episodes, strict=True)]
