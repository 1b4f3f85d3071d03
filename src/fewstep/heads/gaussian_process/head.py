"""The Gaussian-process head, and what it is once fitted to one task or to many."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from fewstep.data.episode import check_examples
from fewstep.data.labels import class_count
from fewstep.devices import cast_like, to_float64
from fewstep.errors import FewstepError, check_count
from fewstep.heads.base import Head
from fewstep.heads.fitted import FittedHead, Output
from fewstep.heads.gaussian_process.ensemble import Belief, Ensemble
from fewstep.heads.gaussian_process.posterior import EXACT_ROWS, Posterior
from fewstep.heads.gaussian_process.prior import Terms

_ELEMENTS = 2_000_000  # of the covariances that are held at once
_QUERIES_AT_ONCE = 512  # of one task
_MOST_PRECOMPUTED_BYTES = 2**30
_POSTERIOR = (*Terms._fields, *Posterior._fields[1:])


class GaussianProcess(Head):
    """Condition a learned prior over functions on the support set.

    The mean, the kernel and the noise are all meta-learned, and the linear mixed model and ridge regression are special
    cases. For real-valued targets, `HeadLearner` trains on the queries' likelihood instead of its `loss`, so that the
    fitted head's variance means something. Rows that are far from what the others predict count for little. Past 128
    examples, the cost grows linearly.

    Args:
        features: how many the extractor gives.

    Examples:
        >>> x = torch.tensor([[0.0], [0.1], [0.2]])
        >>> near, far = GaussianProcess(1).fit(x, 2 * x)(torch.tensor([[0.1], [5.0]])).variance
        >>> bool(near < far)
        True

    Reference: Patacchiola et al. 2020, "Bayesian Meta-Learning for the Few-Shot Setting via Deep Kernels".
    """

    regresses = True

    def __init__(self, features: int) -> None:
        super().__init__()
        check_count("features", features)
        self.ensemble = Ensemble(features)
        self.classes = 0  # how many all tasks share, if they do

    @classmethod
    def of(cls, ensemble: Ensemble, classes: int) -> Self:
        """The head for an ensemble that has been made for a table, whose tasks share these classes or have numbers."""
        head = cls(1)
        head.ensemble, head.classes = ensemble, classes
        return head

    def fit(self, features: Tensor, y: Tensor) -> "FittedGaussianProcess":
        check_examples("support", features, y)
        x, numeric = _rows(features, self.ensemble)[None, None], y.is_floating_point()
        classes = 0 if numeric else self.classes or max(2, class_count(y))
        targets = to_float64(y.reshape(len(y), -1)) if numeric else y.to(x.device)
        posterior, _ = self.ensemble.condition(
            x, targets[None, None], torch.ones_like(x[..., 0], dtype=torch.bool), classes
        )
        return FittedGaussianProcess(self.ensemble, posterior, classes, [classes] if classes else list(y.shape[1:]))

    def query_loss(self, support: Tensor, support_y: Tensor, queries: Tensor, query_y: Tensor) -> Tensor | None:
        """The queries' mean negative log likelihood, for real-valued targets."""
        if not support_y.is_floating_point():
            return None
        mean, variance, _ = self.fit(support, support_y)(queries)
        assert variance is not None
        return torch.nn.functional.gaussian_nll_loss(mean, query_y.view_as(mean), variance, full=True)


class FittedGaussianProcess(FittedHead):
    """The posterior of one task, or of several of which each row's last feature chooses one.

    Args:
        shape: of one row's values.
    """

    name = "gaussian-process"

    def __init__(self, ensemble: Ensemble, posterior: Posterior, classes: int, shape: list[int]) -> None:
        super().__init__()
        self.ensemble, self.classes, self.shape = ensemble, classes, shape
        self._calibration = ensemble.calibration.tolist()  # an export cannot read it from a tensor
        for name, tensor in zip(_POSTERIOR, (*posterior.anchors, *posterior[1:]), strict=True):
            self.register_buffer(name, tensor)

    def forward(self, features: Tensor) -> Output:
        belief = self._belief(features)
        values = self._shaped(self.ensemble.predict(belief, self.classes), features)
        return Output(values, None if self.classes else self._shaped(self.ensemble.variance(belief), features))

    def interval(self, features: Tensor, probability: float) -> tuple[Tensor, Tensor, Tensor]:
        found = self.ensemble.interval(self._belief(features), probability, self._calibration)
        low, mean, high = (self._shaped(each, features) for each in found)
        return low, mean, high

    def to_record(self) -> dict[str, Any]:
        return {"classes": self.classes, "shape": self.shape}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        parts, count = [tensors[name] for name in _POSTERIOR], len(Terms._fields)
        return cls(
            Ensemble.from_tensors(tensors, "ensemble."), Posterior(Terms(*parts[:count]), *parts[count:]), **record
        )

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """Stay in float64, on the ensemble's device."""
        self.ensemble._apply(*arguments, **options)  # noqa: SLF001
        for name in _POSTERIOR:
            setattr(self, name, self.get_buffer(name).to(self.ensemble.weights.device))
        return self

    def _belief(self, features: Tensor) -> Belief:
        posterior = Posterior(Terms(*map(self.get_buffer, Terms._fields)), *map(self.get_buffer, Posterior._fields[1:]))
        if posterior.weights.shape[1] == 1:
            return self.ensemble.believe(posterior, _rows(features, self.ensemble)[None, None], self.classes)
        chosen = posterior.take(features[:, -1].long())
        return self.ensemble.believe(chosen, _rows(features[:, :-1], self.ensemble)[None, :, None], self.classes)

    def _shaped(self, values: Tensor, features: Tensor) -> Tensor:
        values = values.reshape(features.shape[0], *self.shape)
        return cast_like(values, features) if features.is_floating_point() else values


class GroupedGaussianProcess(FittedHead):
    """A prior with the known rows of many tasks. A row's last feature is its task's index.

    It keeps the rows and not their posteriors, which are far larger, and conditions tasks of similar size together.

    Args:
        x, y: the known rows, task after task.
        sizes: how many each task has, which may be 0.
    """

    name = "grouped-gaussian-process"
    x: Tensor
    y: Tensor
    sizes: Tensor

    def __init__(self, ensemble: Ensemble, x: Tensor, y: Tensor, sizes: Tensor, classes: int) -> None:
        super().__init__()
        self.ensemble, self.classes = ensemble, classes
        for name, tensor in (("x", x), ("y", y), ("sizes", sizes)):
            self.register_buffer(name, tensor)

    def forward(self, features: Tensor) -> Output:
        return Output(self.ensemble.predict(self._belief(features), self.classes)[0])

    def interval(self, features: Tensor, probability: float) -> tuple[Tensor, Tensor, Tensor]:
        low, mean, high = self.ensemble.interval(self._belief(features), probability)
        return low[0], mean[0], high[0]

    def outliers(self) -> Tensor:
        """Which of the known rows are so far from their task's others that they count for little."""
        found = torch.zeros(len(self.x), dtype=torch.bool)
        for tasks in self._alike(self.sizes.nonzero()[:, 0], torch.zeros_like(self.sizes)):
            index, present = _padded(self.sizes, tasks)
            found[index[present]] = self._condition(tasks)[1][0][present]
        return found

    def precomputed(self, tasks: Tensor) -> FittedGaussianProcess:
        """The posteriors of these tasks, in a form that solves nothing and so can be exported."""
        width, members = min(max(int(self.sizes[tasks].max()), 1), EXACT_ROWS), len(self.ensemble.weights)
        if 8 * members * len(tasks) * width**2 * self._outputs > _MOST_PRECOMPUTED_BYTES:
            raise FewstepError(
                f"An export of {len(tasks):,} groups with up to {int(self.sizes.max()):,} rows would take over 1 GiB. "
                "Adapt to fewer groups at a time, and export each model."
            )
        batches = list(self._alike(tasks, torch.zeros_like(self.sizes)))
        posteriors = [self._condition(some)[0].padded(width) for some in batches]
        places = torch.zeros_like(self.sizes).index_put((torch.cat(batches),), torch.arange(len(tasks)))
        posterior = Posterior.joined(posteriors).take(places[tasks])
        return FittedGaussianProcess(self.ensemble, posterior, self.classes, [self.classes or 1])

    def to_record(self) -> dict[str, Any]:
        return {"classes": self.classes}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        return cls(Ensemble.from_tensors(tensors, "ensemble."), tensors["x"], tensors["y"], tensors["sizes"], **record)

    @property
    def _outputs(self) -> int:
        return self.ensemble.prior.linear.shape[-1]

    def _belief(self, features: Tensor) -> Belief:
        """The belief about all rows, as if they were one task's."""
        x, task = features[:, :-1], features[:, -1].long()
        order, counts = task.argsort(stable=True), torch.bincount(task, minlength=len(self.sizes))
        belief = Belief(*x.new_empty(3, len(self.ensemble.weights), 1, self._outputs, len(x)))
        for tasks in self._alike(counts.nonzero()[:, 0], counts):
            posterior = self._condition(tasks)[0]
            for index, present in zip(
                *(part.split(_QUERIES_AT_ONCE, 1) for part in _padded(counts, tasks)), strict=True
            ):
                found = self.ensemble.believe(posterior, x[order[index]][None], self.classes)
                for whole, part in zip(belief, found, strict=True):
                    whole[:, 0, :, order[index[present]]] = part.transpose(1, 2)[:, :, present]
        return belief

    def _condition(self, tasks: Tensor) -> tuple[Posterior, Tensor]:
        index, present = _padded(self.sizes, tasks)
        x, y = (
            part[index] if len(part) else part.new_zeros(*index.shape, *part.shape[1:]) for part in (self.x, self.y)
        )
        return self.ensemble.condition(x[None], y[None], present[None], self.classes)

    def _alike(self, tasks: Tensor, queries: Tensor) -> Iterator[Tensor]:
        """Split tasks into batches whose numbers of rows, and of `queries`, are each within a factor of two."""
        powers = torch.stack([self.sizes[tasks], queries[tasks]], 1).clamp(min=1).double().log2().ceil()
        kinds, kind = powers.unique(dim=0, return_inverse=True)
        per_row = 4 * self.x.shape[1] + 32
        for place, (known, asked) in enumerate((2**kinds).tolist()):
            size = (known + min(asked, _QUERIES_AT_ONCE)) * (min(known, EXACT_ROWS) * self._outputs + per_row)
            yield from tasks[kind == place].split(math.ceil(_ELEMENTS / size / len(self.ensemble.weights)))


def _padded(sizes: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
    """For tasks laid end to end, the indices of some tasks' rows as (tasks, rows), and which of those are real."""
    places = torch.arange(max(1, int(sizes[tasks].max())))
    present = places < sizes[tasks, None]
    return ((sizes.cumsum(0) - sizes)[tasks, None] + places) * present, present


def _rows(features: Tensor, ensemble: Ensemble) -> Tensor:
    flat, wanted = features.reshape(features.shape[0], -1), ensemble.prior.linear.shape[1] - 1
    if flat.shape[1] != wanted:
        raise FewstepError(f"The Gaussian process was made for {wanted} features, and these have {flat.shape[1]}.")
    return to_float64(flat)
