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
from fewstep.data.episode import Episode
from fewstep.engine.eager import trainable
from fewstep.learners.classical import Classical
from fewstep.learners.functional import holding
from fewstep.models.layers import DropBlock
from fewstep.training.distributed.batch_norm import shared_batch_norm
from fewstep.training.distributed.buffers import other_buffers, same
from fewstep.training.distributed.team import Team

log = logging.getLogger("fewstep")

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


class ExampleSplit:
    """Each process runs the model on its rows. All then hold every example's features and logits, and take the loss."""

    def __init__(self, team: Team, learner: Classical) -> None:
        self._team = team
        self._learner = learner
        self._faithful: bool | None = None  # until the first batch has shown it

    def result(self, episode: Episode) -> list[Tensor]:
        """[loss, *gradients], whose sum over the processes is the batch's."""
        with torch.enable_grad():
            loss = self._learner.loss_through(self._forward, episode) / self._team.size
            weights = trainable(self._learner)
            if not loss.requires_grad:
                return [loss, *map(torch.zeros_like, weights)]
            return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]

    def _forward(self, model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        if len(x) >= self._team.size:
            if self._faithful is None:
                self._faithful = self._try(model, x)
            if self._faithful:
                return self._split(model, x)
        return self._whole(model, x)

    def _whole(self, model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._learner.feature_extractor().with_output(model, x)

    def _split(self, model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = _Rows(self._team, len(x))
        with contextlib.ExitStack() as hooks, rows:
            for module in model.modules():
                if isinstance(module, DropBlock) and module.training:  # its scale is of the whole batch's mask
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: rows.widened(inputs[0])))
                    hooks.enter_context(module.register_forward_hook(lambda _, __, output: output[rows.own].clone()))
            features, logits = self._whole(model, x[rows.own])
        return _Gather.apply(rows, features, logits)

    @torch.no_grad()
    def _try(self, model: nn.Module, x: Tensor) -> bool:
        """Whether splitting leaves the outputs and buffers as they are. A model may mix examples in its own ways."""

        def run(forward: Callable[[nn.Module, Tensor], tuple[Tensor, Tensor]]) -> list[Tensor]:
            with randomness.set_apart(x.device), holding(model, self._learner.copy_tensors()):
                return [*forward(model, x.clone()), *other_buffers(model)]

        whole = run(self._whole)
        split = self._team.attempt(lambda: run(self._split))
        differs = self._team.anyone(
            split is None or any(map(_differs, whole[:2], split[:2])) or not all(map(same, whole[2:], split[2:]))
        )
        if differs and self._team.leads:
            log.warning(
                "This model gives other outputs or buffers when a batch is split, so every process computes all of it. "
                "To gain from %d processes, raise the batch size to as many.",
                self._team.size,
            )
        return not differs


def _differs(whole: Tensor, split: Tensor) -> bool:
    rounding = torch.finfo(whole.dtype).eps ** 0.5 if whole.is_cpu else 1e-2  # a card may multiply in TF32
    return whole.shape != split.shape or bool((whole - split).norm() > rounding * whole.norm())


class _Rows(TorchFunctionMode):
    """While active, BatchNorm and dropout treat this process's rows as they would within all `count`."""

    def __init__(self, team: Team, count: int) -> None:
        super().__init__()
        share = team.share(count)
        self.team, self.count, self.own = team, count, slice(share.start, share.stop)
        self._held = len(share)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            return shared_batch_norm(self.team, *args, **kwargs)
        if func in _DROPOUTS and kwargs["training"] and args[0].shape[:1] == (self._held,):
            dropped = func(self.widened(args[0]), **kwargs)[self.own]
            return args[0].copy_(dropped) if kwargs["inplace"] else dropped.clone()  # lets the other rows go
        return func(*args, **kwargs)

    def widened(self, x: Tensor) -> Tensor:
        """Among zeros for the others' rows, and laid out as x is, since a mask is drawn in the order of memory."""
        order = [0, *sorted(range(1, x.ndim), key=x.stride, reverse=True)]
        wide = torch.empty_permuted((self.count, *x.shape[1:]), order, dtype=x.dtype, device=x.device).zero_()
        wide[self.own] = x
        return wide


class _Gather(torch.autograd.Function):
    """Every process's rows of each tensor. All go on to the same loss, so the way back needs no exchange."""

    @staticmethod
    def forward(ctx: Any, rows: _Rows, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rows = rows
        return tuple(total.clone() for total in rows.team.total([rows.widened(tensor) for tensor in tensors]))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient[ctx.rows.own] * ctx.rows.team.size for gradient in upstream)
