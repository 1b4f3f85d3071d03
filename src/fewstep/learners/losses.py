"""Calling the user's loss, explaining errors about shapes, and refusing what would silently give a wrong number."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewstep.data.episode import Inputs, describe_shapes
from fewstep.errors import FewstepError
from fewstep.learners.calling import is_hugging_face_output

_ELEMENTWISE_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, F.kl_div)
_ELEMENTWISE = {"add", "sub", "rsub", "mul", "div", "truediv", "eq", "ne", "xlogy", "broadcast_tensors"}
_ELEMENTWISE |= {loss.__name__ for loss in (*_ELEMENTWISE_LOSSES, F.gaussian_nll_loss)}
_ABOUT_SHAPES = re.compile(r"shape|size|dimension|\dD|channels|elements|out of bounds", re.IGNORECASE)


class ShapeError(FewstepError, RuntimeError):
    """Shapes do not fit. It is also a RuntimeError, which is what a caller of PyTorch expects."""


def checked_loss(function: Callable[[Any, Tensor], Tensor], predictions: Any, targets: Tensor) -> Tensor:
    """Call the loss, and check that it gives one number without broadcasting predictions against targets."""
    comparing = isinstance(predictions, Tensor) and _may_broadcast(function, predictions.shape, targets.shape)
    watching = _NoBroadcasting(predictions, targets) if comparing else contextlib.nullcontext()
    try:
        with _explaining(functools.partial(_mismatch, predictions, targets)), watching:
            loss = function(predictions, targets)
    except (TypeError, AttributeError) as error:
        if is_hugging_face_output(predictions):
            raise FewstepError(
                f"The model returns {', '.join(predictions)} and no logits, and the loss cannot take that: {error}. "
                "Use a model with an output layer, a head from fewstep.heads, or a loss that takes this output."
            ) from error
        if isinstance(predictions, Tensor) and getattr(error, "name", None) == "logits":
            raise FewstepError("The loss is given a Hugging Face model's logits themselves. Drop `.logits`.") from error
        raise
    if not isinstance(loss, Tensor):
        raise FewstepError(f"The loss must give a tensor with one number, not a {type(loss).__name__}.")
    if loss.numel() != 1:
        raise FewstepError(f"The loss must be one number, not a tensor of shape {tuple(loss.shape)}. Take its mean.")
    return loss.reshape(())


def explaining_shapes(x: Inputs) -> contextlib.AbstractContextManager[None]:
    """Add the shapes of the inputs to the errors about shapes that the model raises inside."""
    return _explaining(lambda: f"The model cannot take examples of shape {describe_shapes(x)}")


def check_no_own_reference(loss: Tensor, model: nn.Module, adapted: Collection[str], given: Sequence[Tensor]) -> None:
    """Refuse a loss that uses a reference to a weight from before adapting, which no inner step would change."""
    seen: set[Any] = {tensor.grad_fn for tensor in given}
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) in seen or node is None:
            continue
        seen.add(node)
        waiting += [source for source, _ in node.next_functions]
        if isinstance(weight := getattr(node, "variable", None), nn.Parameter) and not any(weight is t for t in given):
            for name in (name for name, own in model.named_parameters() if own is weight and name in adapted):
                raise FewstepError(
                    f"The model or the loss uses {name!r} through a reference of its own, which leads to the weight "
                    "from before adapting. Read it from the model at each call, or detach it to mean the old value."
                )


def _may_broadcast(function: object, one: torch.Size, other: torch.Size) -> bool:
    if one == other:
        return one[-1:] == (1,) and function not in _ELEMENTWISE_LOSSES  # it may squeeze one of them
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(one), reversed(other), strict=False))


def _mismatch(predictions: Any, targets: Tensor) -> str:
    given = f"of shape {tuple(predictions.shape)}" if isinstance(predictions, Tensor) else "that are not one tensor"
    return f"The loss cannot compare predictions {given} with targets of shape {tuple(targets.shape)}"


@contextlib.contextmanager
def _explaining(what: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if (
            type(error) in (RuntimeError, ValueError, IndexError)
            and _ABOUT_SHAPES.search(cause)
            and "alloc" not in cause
        ):
            raise ShapeError(f"{what()}: {cause}.") from error
        raise


class _NoBroadcasting(TorchFunctionMode):
    """Refuses to broadcast predictions (n, 1) against targets (n,): the mean of n × n errors looks like a loss."""

    def __init__(self, predictions: Tensor, targets: Tensor) -> None:
        super().__init__()
        self._message = f"{_mismatch(predictions, targets)}: it would repeat one to fit the other"
        # What each tensor was computed from. They are kept, so that no other gets the same id.
        self._sources = {id(predictions): ({"predictions"}, predictions), id(targets): ({"targets"}, targets)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        known = [self._sources[id(each)] for each in args if id(each) in self._sources]
        sources = set[str]().union(*(source for source, _ in known))
        if len(known) == len(sources) == 2 and known[0][0].isdisjoint(known[1][0]):
            short, long = sorted((tensor.shape for _, tensor in known), key=len)
            is_outer = long == (*short, 1) and short[-1:] not in ((), (1,)) and _name(func) in _ELEMENTWISE
            # One target for several outputs can be meant, as in a quantile loss, but not by PyTorch's own losses.
            if is_outer or (func in _ELEMENTWISE_LOSSES and short.numel() != long.numel()):
                raise ShapeError(f"{self._message}, as {tuple(long)} and {tuple(short)}. Give them the same shape.")
        result = func(*args, **(kwargs or {}))
        if sources and isinstance(result, Tensor):
            self._sources[id(result)] = known[0][0] if _name(func) in ("to", "type_as") else sources, result
        return result


def _name(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").strip("_")
