"""Merging the buffers of several processes into what one process would have computed."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fewstep.learners.functional import batch_norms
from fewstep.training.distributed.process_group import ProcessGroup

T = TypeVar("T")


class BufferMerge:
    """Merges the changes that each process's tasks made to BatchNorm's statistics.

    Make one before the tasks. After them, sum `outgoing()` over the processes and give the sums to `merge`.

    The result is that of one process doing all the tasks in order, which can be worked out because training does not
    read the statistics. For any other buffer that changes, see `run_sequentially`.
    """

    def __init__(self, processes: ProcessGroup, module: nn.Module) -> None:
        self._processes = processes
        self._layers = _plain_batch_norms(module)
        self._before = [(_statistics(layer), layer.num_batches_tracked.clone()) for layer in self._layers]
        self._others = other_buffers(module)
        self._saved = {buffer: buffer.detach().clone() for buffer in module.buffers()} if self._others else {}

    def outgoing(self) -> list[Tensor]:
        rows = []
        for layer, (before, count) in zip(self._layers, self._before, strict=True):
            updates = (layer.num_batches_tracked - count).to(before.dtype)
            rows += [self._processes.own_row(_statistics(layer) - before), self._processes.own_row(updates)]
        return rows

    def others_changed(self) -> bool:
        """Whether the tasks of any process wrote to a buffer that cannot be merged."""
        return bool(self._others) and self._processes.any(not all(same(b, self._saved[b]) for b in self._others))

    def undo(self) -> None:
        for buffer, value in self._saved.items():
            _assign(buffer, value)

    @torch.no_grad()
    def merge(self, sums: list[Tensor]) -> None:
        arriving = iter(sums)
        for layer, (before, count) in zip(self._layers, self._before, strict=True):
            moves, updates = next(arriving), next(arriving)
            if layer.momentum is None:  # a plain mean, of all the batches that have been counted
                weights = (count + updates) / (count + updates.sum()).clamp_min(1)
            else:  # a process's change decays once for each update in the later processes
                weights = (1 - layer.momentum) ** (updates.sum() - updates.cumsum(0))
            mean, variance = before + (weights.view(-1, 1, 1) * moves).sum(0)
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)
            layer.num_batches_tracked.copy_(count + updates.sum().long())


def run_sequentially(processes: ProcessGroup, module: nn.Module, work: Callable[[], T]) -> T:
    """Do `work` in one process after another, each from the buffers that the one before left.

    A task's gradient may depend on what the tasks before it wrote, as under spectral norm, so nothing faster is exact.
    """
    results = []
    for rank in range(processes.size):
        if rank == processes.rank:
            results.append(work())
        copy_buffers_from(rank, processes, module)
    return results[0]


def copy_buffers_from(rank: int, processes: ProcessGroup, module: nn.Module) -> None:
    buffers = list(module.buffers())
    values = processes.gather([buffer.detach().cpu() for buffer in buffers] if rank == processes.rank else [])[rank]
    for buffer, value in zip(buffers, values, strict=True) if rank != processes.rank else ():
        _assign(buffer, value)


def other_buffers(module: nn.Module) -> list[Tensor]:
    """List all buffers but the statistics of PyTorch's own BatchNorm."""
    merged = {id(buffer) for layer in _plain_batch_norms(module) for buffer in _tracked(layer)}
    return [buffer for buffer in module.buffers() if id(buffer) not in merged]


def same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first.isclose(second, rtol=0, atol=0, equal_nan=True).all())


def _plain_batch_norms(module: nn.Module) -> list[Any]:
    """List the BatchNorm layers with PyTorch's own forward. Another forward may read the statistics in training."""
    layers = [layer for layer in batch_norms(module) if type(layer).forward is _BatchNorm.forward]
    return [layer for layer in layers if all(buffer is not None for buffer in _tracked(layer))]


def _tracked(layer: Any) -> tuple[Tensor | None, ...]:
    return layer.running_mean, layer.running_var, layer.num_batches_tracked


def _assign(buffer: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        (buffer if buffer.shape == value.shape else buffer.resize_(value.shape)).copy_(value)


def _statistics(layer: Any) -> Tensor:
    both = torch.stack([layer.running_mean, layer.running_var])
    return both.to(torch.promote_types(both.dtype, torch.float32))
