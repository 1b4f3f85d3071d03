"""Replaying a whole meta-gradient as CUDA graphs, so that a step costs a few launches and not thousands."""

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

log = logging.getLogger("fewstep")

Function = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]  # (the learner's tensors, the tasks')

_recording: ContextVar["_Recording | None"] = ContextVar("recording", default=None)


def _eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """cuSOLVER waits for the card, which a capture forbids. So a capture ends before it, and another starts after."""
    results = _results(matrices)

    def solve() -> None:
        for result, value in zip(results, torch.linalg.eigh(matrices), strict=True):
            result.copy_(value)

    if (recording := _recording.get()) is None:
        solve()
    else:
        recording.interrupt(solve)
    return results


def _results(matrices: Tensor) -> tuple[Tensor, Tensor]:
    return matrices.new_empty(matrices.shape[:-1]), matrices.new_empty(matrices.shape)


_defined = torch.library.custom_op("fewstep::eigh", _eigh, mutates_args=())
_defined.register_fake(_results)
eigh = torch.ops.fewstep.eigh.default


class _Recording:
    """CUDA graphs that share their memory, and the calls to make between them."""

    def __init__(self) -> None:
        self.pieces: list[Callable[[], object]] = []
        self._pool = torch.cuda.graph_pool_handle()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool=self._pool)

    def end(self) -> None:
        self._graph.capture_end()
        self.pieces.append(self._graph.replay)

    def interrupt(self, between: Callable[[], object]) -> None:
        self.end()
        self.pieces.append(between)
        self.begin()


class Captured:
    """`function`, replayed. If capturing fails, or a replay disagrees with a call, it says so and just calls."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._addresses: list[int] = []
        self._pieces: list[Callable[[], object]] = []
        self._failed = False

    def __call__(self, tensors: Sequence[Tensor], tasks: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._failed:
            return self._function(tensors, tasks)
        if self._addresses == [tensor.data_ptr() for tensor in tensors]:
            return self._replay(tasks)
        expected = self._function(tensors, tasks)  # which also tunes and allocates, as a capture may not
        try:
            self._capture(tensors, tasks)
            replayed, wanted = (torch.cat([t.flatten() for t in each]) for each in (self._replay(tasks), expected))
            if not (replayed - wanted).norm() <= 0.05 * wanted.norm():  # atomic sums round differently each time
                raise RuntimeError("a replay gave another result")
        except RuntimeError as error:
            self._failed, self._pieces = True, []
            log.warning("Going on without CUDA graphs, which is slower: %s", str(error).partition("\n")[0])
        return expected

    def _capture(self, tensors: Sequence[Tensor], tasks: Sequence[Tensor]) -> None:
        self._inputs = [tensor.clone() for tensor in tasks]
        device = tensors[0].device
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            torch.cuda.synchronize()
            self._function(tensors, self._inputs)  # cuBLAS has a workspace for each stream
            torch.cuda.synchronize()
            recording = _Recording()
            recording.begin()
            token = _recording.set(recording)
            try:
                self._outputs = self._function(tensors, self._inputs)
            finally:
                _recording.reset(token)
                recording.end()
        self._pieces, self._addresses = recording.pieces, [tensor.data_ptr() for tensor in tensors]

    def _replay(self, tasks: Sequence[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(self._inputs, list(tasks))
        with torch.cuda.device(self._inputs[0].device):
            for piece in self._pieces:
                piece()
        return [output.clone() for output in self._outputs]  # the next replay writes over them
