"""The value that adapting returns."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.weak import WeakIdKeyDictionary

from fewstep.data.episode import Inputs, map_tensors
from fewstep.heads.fitted import FittedHead
from fewstep.learners.calling import call_model
from fewstep.learners.features import Extractor
from fewstep.learners.functional import batch_norms, copy_with, evaluating, tensors_of
from fewstep.learners.normalization import BatchStatistics, Statistics, queries_use_support

# One copy of each frozen weight, which predictors share: by the weight's storage, and then by its offset there.
_frozen_copies = WeakIdKeyDictionary()


class Predictor(nn.Module):
    """A model adapted to one task. Changing it does not affect the learner or other predictors, nor the reverse.

    Predictors share the memory of frozen weights, until one of them writes to it.

    Attributes:
        model: a copy of the learner's model with the adapted weights. Its BatchNorm layers store the support set's
            statistics.
    """

    def __init__(
        self, model: nn.Module, tensors: Mapping[str, Tensor], statistics: Statistics, normalization: str
    ) -> None:
        super().__init__()
        shared = _shareable(model)
        own = {name: _copy_on_write(t) if id(t) in shared else t.detach().clone() for name, t in tensors.items()}
        own |= {name: nn.Parameter(own[name], requires_grad=False) for name, _ in model.named_parameters()}
        self.model = copy_with(model, own)
        self.normalization = normalization
        self._layers = [layer for layer, calls in statistics.items() for _ in calls]
        for index, pair in enumerate(pair for calls in statistics.values() for pair in calls):
            self.register_buffer(f"statistics_{index}", pair.detach().clone())
        self._store_statistics()
        self.eval()

    def forward(self, x: Inputs) -> Tensor:
        x, layers = map_tensors(lambda tensor: tensor, x), batch_norms(self.model)  # as in adapting: plain dicts
        with evaluating(layers):
            if not layers or self.normalization == "running":
                return self._output(x)
            given = self.support_statistics() if queries_use_support(self.normalization, x) else None
            with self.using_statistics(given):
                return self._output(x)

    def _store_statistics(self) -> None:
        self._added: list[str] = []  # buffers that the user's model does not have
        statistics = self.support_statistics()
        for name, calls in statistics.items():
            path, _, key = name.rpartition(".")
            if name and isinstance(layer := self.model.get_submodule(path), _BatchNorm):
                layer.running_mean, layer.running_var = (each.to(getattr(layer, key), copy=True) for each in calls[0])
                self._added += [f"{path}.running_mean".lstrip(".")] if key == "weight" else []
        if self.normalization == "support" and any(not name or calls[1:] for name, calls in statistics.items()):
            # One pair of buffers cannot hold a layer's several calls, and a layer with no tensors has no name.
            self.model.forward = _ForwardWithStatistics(self)

    def using_statistics(self, given: Statistics | None) -> BatchStatistics:
        """A context in which the model's BatchNorm layers use `given` statistics, or with None each batch's own."""
        return BatchStatistics({n: t for n, t in tensors_of(self.model).items() if n not in self._added}, given)

    def _output(self, x: Inputs) -> Tensor:
        return call_model(self.model, x)

    def support_statistics(self) -> Statistics:
        statistics: dict[str, list[Tensor]] = {}
        for index, layer in enumerate(self._layers):
            statistics.setdefault(layer, []).append(getattr(self, f"statistics_{index}"))
        return statistics


class _ForwardWithStatistics:
    """The `forward` of a predictor's model, made to use the support set's statistics when it is called directly."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._predictor.using_statistics(self._predictor.support_statistics()):
            return self._forward()(*arguments, **keywords)

    def _forward(self) -> functools.partial[Any]:
        return functools.partial(type(self._predictor.model).forward, self._predictor.model)


def _shareable(model: nn.Module) -> set[int]:
    """The ids of the frozen weights that predictors can share. Recurrent kernels take write access, so they cannot."""
    layers = [module for module in model.modules() if not isinstance(module, nn.RNNBase)]
    frozen = [weight for layer in layers for weight in layer.parameters(recurse=False) if not weight.requires_grad]
    return {id(w) for w in frozen if type(w) is nn.Parameter and w.layout == torch.strided and (w.is_cpu or w.is_cuda)}


def _copy_on_write(weight: Tensor) -> Tensor:
    """Return a copy of a frozen weight that takes no memory of its own until it is written to.

    It shares a private copy and not the learner's memory, which NumPy arrays and CUDA graphs may point to. The values
    are compared each time, because PyTorch's version counter misses writes through `.data`.
    """
    copies = _frozen_copies.setdefault(weight.untyped_storage(), {})
    kept = copies.get(offset := weight.storage_offset())
    if kept is None or kept.dtype != weight.dtype or not kept.equal(weight):
        kept = copies[offset] = weight.detach().clone()
    return torch._lazy_clone(kept)  # noqa: SLF001


class HeadPredictor(Predictor):
    """An extractor of its own, with a head fitted to one task."""

    def __init__(
        self,
        model: nn.Module,
        tensors: Mapping[str, Tensor],
        statistics: Statistics,
        normalization: str,
        extractor: Extractor,
        head: FittedHead,
    ) -> None:
        super().__init__(model, tensors, statistics, normalization)
        self._extractor = extractor
        self.head = copy_with(head, {name: tensor.detach().clone() for name, tensor in tensors_of(head).items()})
        self.eval()

    def _output(self, x: Inputs) -> Tensor:
        return self.head(self._extractor(self.model, x)).values
