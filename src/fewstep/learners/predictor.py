"""The value that adapting returns."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fewstep.heads.base import Rule
from fewstep.learners.features import Extractor
from fewstep.learners.functional import batch_norms, copy_with, evaluating, tensors_of
from fewstep.learners.normalization import BatchStatistics, Statistics, queries_use_support


class Predictor(nn.Module):
    """A model of its own with adapted weights and the support set's statistics. It shares nothing with the learner.

    `model` has those statistics stored in its BatchNorm layers.
    """

    def __init__(
        self, model: nn.Module, tensors: Mapping[str, Tensor], statistics: Statistics, normalization: str
    ) -> None:
        super().__init__()
        own = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        own |= {name: nn.Parameter(own[name], requires_grad=False) for name, _ in model.named_parameters()}
        self.model = copy_with(model, own)
        self.normalization = normalization
        self._layers = [layer for layer, calls in statistics.items() for _ in calls]
        for index, pair in enumerate(pair for calls in statistics.values() for pair in calls):
            self.register_buffer(f"statistics_{index}", pair.detach().clone())
        self._store_statistics()
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        layers = batch_norms(self.model)
        with evaluating(layers):
            if not layers or self.normalization == "running":
                return self._output(x)
            given = self.support_statistics() if queries_use_support(self.normalization, x) else None
            with BatchStatistics(self._as_adapted(), given):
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
            self.model.forward = functools.partial(_steered, self, type(self.model).forward)

    def _as_adapted(self) -> dict[str, Tensor]:
        """The model's tensors, by whose names the statistics were kept."""
        return {name: tensor for name, tensor in tensors_of(self.model).items() if name not in self._added}

    def _output(self, x: Tensor) -> Tensor:
        return self.model(x)

    def support_statistics(self) -> Statistics:
        statistics: dict[str, list[Tensor]] = {}
        for index, layer in enumerate(self._layers):
            statistics.setdefault(layer, []).append(getattr(self, f"statistics_{index}"))
        return statistics


def _steered(predictor: Predictor, forward: Callable[[nn.Module, Tensor], Tensor], x: Tensor) -> Tensor:
    with BatchStatistics(predictor._as_adapted(), predictor.support_statistics()):
        return forward(predictor.model, x)


class HeadPredictor(Predictor):
    """An extractor of its own, with a linear head fitted to one task."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        model: nn.Module,
        tensors: Mapping[str, Tensor],
        statistics: Statistics,
        normalization: str,
        extractor: Extractor,
        rule: Rule,
    ) -> None:
        super().__init__(model, tensors, statistics, normalization)
        self._extractor = extractor
        self.register_buffer("weight", rule.weight.detach().clone())
        self.register_buffer("bias", rule.bias.detach().clone())
        self.eval()

    def _output(self, x: Tensor) -> Tensor:
        return Rule(self.weight, self.bias)(self._extractor(self.model, x))
