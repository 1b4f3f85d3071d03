"""The value that adapting returns."""

from collections.abc import Mapping

from torch import Tensor, nn

from fewstep.heads.base import Rule
from fewstep.learners.features import Extractor
from fewstep.learners.functional import batch_norms, copy_with, evaluating, tensors_of
from fewstep.learners.normalization import BatchStatistics, Statistics, queries_use_support


class Predictor(nn.Module):
    """A model of its own with adapted weights and the support set's statistics. It shares nothing with the learner."""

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
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        layers = batch_norms(self.model)
        with evaluating(layers):
            if not layers or self.normalization == "running":
                return self._output(x)
            given = self._statistics() if queries_use_support(self.normalization, x) else None
            with BatchStatistics(tensors_of(self.model), given):
                return self._output(x)

    def _output(self, x: Tensor) -> Tensor:
        return self.model(x)

    def _statistics(self) -> Statistics:
        statistics: dict[str, list[Tensor]] = {}
        for index, layer in enumerate(self._layers):
            statistics.setdefault(layer, []).append(getattr(self, f"statistics_{index}"))
        return statistics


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
