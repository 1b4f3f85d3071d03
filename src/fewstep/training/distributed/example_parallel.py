"""Classical training on one batch whose examples are split across processes."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewstep import randomness
from fewstep.data.episode import Episode, Inputs, count_examples, map_tensors, take_examples
from fewstep.engine.eager import trainable
from fewstep.errors import option
from fewstep.learners.classical import Classical
from fewstep.learners.functional import holding
from fewstep.models.layers import DropBlock
from fewstep.training.distributed.batch_norm import shared_batch_norm
from fewstep.training.distributed.buffers import other_buffers, same
from fewstep.training.distributed.process_group import ProcessGroup

log = logging.getLogger("fewstep")

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


class ExampleParallel:
    """Runs the model on this process's rows, gathers all the features and logits, and takes the loss of them."""

    def __init__(self, processes: ProcessGroup, learner: Classical) -> None:
        self._processes = processes
        self._learner = learner
        self._can_split: bool | None = None  # until the first batch has shown it

    def result(self, episode: Episode) -> list[Tensor]:
        """Return [loss, *gradients], whose sum over the processes is the batch's."""
        with torch.enable_grad():
            loss = self._learner.loss_through(self._forward, episode) / self._processes.size
            weights = trainable(self._learner)
            if not loss.requires_grad:
                return [loss, *map(torch.zeros_like, weights)]
            return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]

    def _forward(self, model: nn.Module, x: Inputs) -> tuple[Tensor, Tensor]:
        if count_examples(x) >= self._processes.size:
            if self._can_split is None:
                self._can_split = self._gives_same_result(model, x)
            if self._can_split:
                return self._split(model, x)
        return self._whole(model, x)

    def _whole(self, model: nn.Module, x: Inputs) -> tuple[Tensor, Tensor]:
        return self._learner.feature_extractor().with_output(model, x)

    def _split(self, model: nn.Module, x: Inputs) -> tuple[Tensor, Tensor]:
        rows = _Rows(self._processes, count_examples(x))
        with contextlib.ExitStack() as hooks, rows:
            for module in model.modules():
                if isinstance(module, DropBlock) and module.training:  # its scale is of the whole batch's mask
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: rows.padded(inputs[0])))
                    hooks.enter_context(module.register_forward_hook(lambda _, __, output: output[rows.own].clone()))
            features, logits = self._whole(model, take_examples(x, rows.own))
        return _Gather.apply(rows, features, logits)

    @torch.no_grad()
    def _gives_same_result(self, model: nn.Module, x: Inputs) -> bool:
        """Whether splitting leaves the outputs and buffers as they are. A model may mix examples in its own ways."""

        def run(forward: Callable[[nn.Module, Inputs], tuple[Tensor, Tensor]]) -> list[Tensor]:
            with randomness.set_apart(next(model.parameters()).device), holding(model, self._learner.copy_tensors()):
                return [*forward(model, map_tensors(Tensor.clone, x)), *other_buffers(model)]

        whole = run(self._whole)
        split = self._processes.attempt(lambda: run(self._split))
        differs = self._processes.any(
            split is None or any(map(_differs, whole[:2], split[:2])) or not all(map(same, whole[2:], split[2:]))
        )
        if differs and self._processes.is_main:
            log.warning(
                "This model gives other outputs or buffers when a batch is split, so every process computes all of it. "
                "To gain from %d processes, raise %s to as many.",
                self._processes.size,
                option("batch_size"),
            )
        return not differs


def _differs(whole: Tensor, split: Tensor) -> bool:
    rounding = torch.finfo(whole.dtype).eps ** 0.5 if whole.is_cpu else 1e-2  # a GPU may multiply in TF32
    return whole.shape != split.shape or bool((whole - split).norm() > rounding * whole.norm())


class _Rows(TorchFunctionMode):
    """While active, BatchNorm and dropout treat this process's rows as they would within all `count`."""

    def __init__(self, processes: ProcessGroup, count: int) -> None:
        super().__init__()
        share = processes.share(count)
        self.processes, self.count, self.own = processes, count, slice(share.start, share.stop)
        self._held = len(share)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            return shared_batch_norm(self.processes, *args, **kwargs)
        if func in _DROPOUTS and kwargs["training"] and args[0].shape[:1] == (self._held,):
            dropped = func(self.padded(args[0]), **kwargs)[self.own]
            return args[0].copy_(dropped) if kwargs["inplace"] else dropped.clone()  # lets the other rows go
        return func(*args, **kwargs)

    def padded(self, x: Tensor) -> Tensor:
        """Pad with zeros for the other processes' rows. The layout is kept, as masks are drawn in memory order."""
        order = [0, *sorted(range(1, x.ndim), key=x.stride, reverse=True)]
        wide = torch.empty_permuted((self.count, *x.shape[1:]), order, dtype=x.dtype, device=x.device).zero_()
        wide[self.own] = x
        return wide


class _Gather(torch.autograd.Function):
    """Gathers every process's rows. All compute the same loss, so the backward pass needs no exchange."""

    @staticmethod
    def forward(ctx: Any, rows: _Rows, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rows = rows
        return tuple(total.clone() for total in rows.processes.all_reduce([rows.padded(tensor) for tensor in tensors]))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient[ctx.rows.own] * ctx.rows.processes.size for gradient in upstream)
