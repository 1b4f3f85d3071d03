"""The value that adapting returns."""

from collections.abc import Mapping

from torch import Tensor, nn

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
                return self.model(x)
            given = self._statistics() if queries_use_support(self.normalization, x) else None
            with BatchStatistics(tensors_of(self.model), given):
                return self.model(x)

    def _statistics(self) -> Statistics:
        statistics: dict[str, list[Tensor]] = {}
        for index, layer in enumerate(self._layers):
            statistics.setdefault(layer, []).append(getattr(self, f"statistics_{index}"))
        return statistics
