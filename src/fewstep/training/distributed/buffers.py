"""Bringing together the buffers of processes that have each gone through some of a batch's tasks."""

from typing import Any

import torch
from torch import Tensor, nn

from fewstep.learners.functional import batch_norms
from fewstep.training.distributed.team import Team


class BufferMerge:
    """Make one before the tasks. After them, sum `outgoing()` over the processes and give the sums to `take`.

    BatchNorm's statistics become what they would be had one process gone through the shares in order. Any other
    buffer takes the first process's value.
    """

    def __init__(self, team: Team, module: nn.Module) -> None:
        self._team = team
        self._module = module
        layers: list[Any] = batch_norms(module)
        self._layers = [
            each for each in layers if each.running_mean is not None and each.num_batches_tracked is not None
        ]
        self._before = [(_statistics(layer), layer.num_batches_tracked.clone()) for layer in self._layers]

    def outgoing(self) -> list[Tensor]:
        rows = []
        for layer, (before, count) in zip(self._layers, self._before, strict=True):
            updates = (layer.num_batches_tracked - count).to(before.dtype)
            rows += [self._team.own_row(_statistics(layer) - before), self._team.own_row(updates)]
        return [*rows, *(buffer if self._team.leads else torch.zeros_like(buffer) for buffer in self._others())]

    @torch.no_grad()
    def take(self, sums: list[Tensor]) -> None:
        arriving = iter(sums)
        for layer, (before, count) in zip(self._layers, self._before, strict=True):
            moves, updates = next(arriving), next(arriving)
            if layer.momentum is None:  # a plain mean, of all the batches that have been counted
                weights = (count + updates) / (count + updates.sum()).clamp_min(1)
            else:  # a share's move decays once for each update in the later shares
                weights = (1 - layer.momentum) ** (updates.sum() - updates.cumsum(0))
            mean, variance = before + (weights.view(-1, 1, 1) * moves).sum(0)
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)
            layer.num_batches_tracked.copy_(count + updates.sum().long())
        for buffer, value in zip(self._others(), arriving, strict=True):
            buffer.copy_(value)

    def _others(self) -> list[Tensor]:
        merged = {
            id(b) for each in self._layers for b in (each.running_mean, each.running_var, each.num_batches_tracked)
        }
        return [buffer for buffer in self._module.buffers() if id(buffer) not in merged]


def _statistics(layer: Any) -> Tensor:
    both = torch.stack([layer.running_mean, layer.running_var])
    return both.to(torch.promote_types(both.dtype, torch.float32))
