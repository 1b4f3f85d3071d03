"""A few trainable weights beside a frozen network, which can be folded into it afterwards."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LowRank(nn.Module):
    """Adds `up @ down` to a dense layer's or a convolution's weight (Hu et al. 2021, "LoRA").

    Each row is in units of the weight's own row, so that one learning rate suits every layer of every network.
    """

    row_norms: Tensor

    def __init__(self, layer: Any, rank: int, random: torch.Generator) -> None:
        super().__init__()
        rows = layer.weight.detach().flatten(1)
        down = torch.randn(rank, rows.shape[1], generator=random) / rows.shape[1] ** 0.5
        self.down, self.up = nn.Parameter(down.to(rows)), nn.Parameter(rows.new_zeros(len(rows), rank))
        self.register_buffer("row_norms", rows.norm(dim=1, keepdim=True), persistent=False)

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        up = self.row_norms * self.up
        if isinstance(layer, nn.Linear):
            return F.linear(F.linear(x, self.down), up)
        narrow = F.conv2d(x, self.down.view(-1, *layer.weight.shape[1:]), None, layer.stride, layer.padding)
        return F.conv2d(narrow, up[..., None, None])

    def changes(self) -> dict[str, Tensor]:
        return {"weight": self.row_norms * self.up @ self.down}


class NormOffsets(nn.Module):
    """Adds to a LayerNorm's scale and shift, which are the two rows of `offsets`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.offsets = nn.Parameter(layer.weight.new_zeros(2, *layer.weight.shape))

    def forward(self, layer: nn.LayerNorm, x: Tensor) -> Tensor:
        return F.layer_norm(x, layer.normalized_shape, self.offsets[0], self.offsets[1], layer.eps)

    def changes(self) -> dict[str, Tensor]:
        return {"weight": self.offsets[0], "bias": self.offsets[1]}


class Adapters(nn.Module):
    """An adapter for each LayerNorm and dense layer of `body`, or for each convolution if it has no dense layer.

    The first quarter of those layers get none, which is faster and did no worse. Adapters start by changing nothing.
    `body` is not kept, so its weights keep their names.
    """

    def __init__(self, body: nn.Module, rank: int) -> None:
        super().__init__()
        layers, random = dict(body.named_modules()), torch.Generator().manual_seed(0)
        kind = nn.Linear if any(isinstance(layer, nn.Linear) for layer in layers.values()) else nn.Conv2d
        names = [
            name
            for name, layer in layers.items()
            if type(layer) is kind or (type(layer) is nn.LayerNorm and layer.bias is not None)
        ]
        self._names = names[len(names) // 4 :]
        self.layers = nn.ModuleList(
            LowRank(layer, rank, random) if type(layer) is kind else NormOffsets(layer)
            for layer in map(layers.__getitem__, self._names)
        )

    @contextlib.contextmanager
    def applied(self, body: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, adapter in zip(self._names, self.layers, strict=True):
                hooks.enter_context(body.get_submodule(name).register_forward_hook(partial(_add, adapter)))
            yield

    @torch.no_grad()
    def fold_into(self, body: nn.Module) -> None:
        """Give `body` new weights with which it computes, alone, what it does with the adapters."""
        adapters: Any = self.layers
        for name, adapter in zip(self._names, adapters, strict=True):
            layer = body.get_submodule(name)
            for part, change in adapter.changes().items():
                old = layer.get_parameter(part)
                setattr(layer, part, nn.Parameter(old + change.view_as(old), requires_grad=False))


class Tunable(nn.Module):
    """A pretrained network, whose `body` may have adapters."""

    body: Any
    adapters: Adapters | None

    def __init__(self) -> None:
        super().__init__()
        self.register_module("adapters", None)

    def add_adapters(self, rank: int) -> None:
        """Freeze the network, and give it adapters to train in its place."""
        self.requires_grad_(False)
        self.adapters = Adapters(self.body, rank)

    def fold_adapters(self) -> None:
        if self.adapters is not None:
            self.adapters.fold_into(self.body)
            self.adapters = None

    def with_adapters(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.adapters is None else self.adapters.applied(self.body)


def _add(adapter: nn.Module, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + adapter(layer, inputs[0])
