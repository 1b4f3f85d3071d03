"""Replaying a whole meta-gradient as CUDA graphs, so that a step costs a few launches and not thousands."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

log = logging.getLogger("fewstep")

Function = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]  # (the learner's tensors, the tasks')

# These wait for the card, which a capture forbids: cuSOLVER for its status, and the SVM's solver to know when to stop.
_WAITING = ("aten::_linalg_eigh", "fewstep::svm_dual")


class _Recording(TorchDispatchMode):
    """CUDA graphs that share their memory. One ends before each operator that waits, and another starts after it."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[Callable[[], object]] = []
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool=self._pool)

    def end(self) -> None:
        if (graph := self._graph) is not None:
            self._graph = None
            graph.capture_end()
            self.pieces.append(graph.replay)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func._schema.name not in _WAITING:  # noqa: SLF001
            return func(*args, **kwargs)
        self.end()
        self.pieces[-1]()  # a capture computes nothing, and the operator needs values
        results = func(*args, **kwargs)

        def again() -> None:
            for result, value in zip(results, func(*args, **kwargs), strict=True):
                result.copy_(value)

        self.pieces.append(again)
        self.begin()
        return results


class Captured:
    """Replays `function` as CUDA graphs. If capturing fails or a replay disagrees, it warns and calls it instead."""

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
            try:
                with recording:
                    self._outputs = self._function(tensors, self._inputs)
            finally:
                recording.end()
                torch.cuda.synchronize()  # replays go on another stream
        self._pieces, self._addresses = recording.pieces, [tensor.data_ptr() for tensor in tensors]

    def _replay(self, tasks: Sequence[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(self._inputs, list(tasks))
        with torch.cuda.device(self._inputs[0].device):
            for piece in self._pieces:
                piece()
        return [output.clone() for output in self._outputs]  # the next replay writes over them
