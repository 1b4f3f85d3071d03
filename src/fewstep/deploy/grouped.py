"""A model of a table's groups: a learned prior, and the rows that are known of each group."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fewstep.analysis.group_errors import COVERAGE, Errors, expected_errors
from fewstep.data.tables.schema import digits, has_large_offset
from fewstep.deploy.model import Model
from fewstep.errors import FewstepError
from fewstep.heads.gaussian_process.ensemble import NO_FLOOR, Ensemble
from fewstep.heads.gaussian_process.head import GroupedGaussianProcess
from fewstep.inputs.support import Support
from fewstep.inputs.tables.grouped_format import GroupedFormat


class GroupedModel(Model):
    """What `fewstep.adapt` returns for a table's Gaussian process. One model serves every group.

    Its file holds the rows that it was adapted to. It computes in float64 on the CPU, wherever it is moved.
    """

    format: GroupedFormat

    @classmethod
    def of_population(cls, format: GroupedFormat, ensemble: Ensemble, held_out: Sequence[Mapping[str, Any]]) -> Self:
        """A model that has no rows yet. `held_out` is its run's errors by the number of known rows."""
        schema, features = format.schema, ensemble.prior.linear.shape[1] - 1
        x, y = (
            torch.zeros(0, features).double(),
            torch.zeros(0).long() if schema.classes else torch.zeros(0, 1).double(),
        )
        head = GroupedGaussianProcess(ensemble, x, y, torch.zeros(1).long(), len(schema.classes))
        target: dict[str, Any] = {
            "classes": schema.classes or None,
            "scale": schema.target_scale or 1.0,
            "offset": schema.target_centre,
        }
        return cls(format, nn.Identity(), [head], summary={"held_out": list(held_out)}, **target)

    def add(self, examples: Any, labels: Iterable[Any] | None = None, *, target: str = "") -> Self:
        """Return a new model that also knows these rows, of old groups or new ones. This one is unchanged.

        Rows that the model already has are not counted twice.

        Args:
            examples: a table's path, a data frame, or a dict for each row.
            labels: the rows' targets, if they are not a column.
            target: that column, if it has another name than in training.
        """
        support, head = self.format.read_support(examples, labels, target), self._head
        assert isinstance(support.format, GroupedFormat)
        x, y, new = self._unknown_rows(support)
        old_group = torch.repeat_interleave(head.sizes)
        x, y, group = (
            torch.cat([head.x, x[new, :-1]]),
            torch.cat([head.y, y[new]]),
            torch.cat([old_group, x[new, -1].long()]),
        )
        order, ensemble = self._sorted(x, y, group), copy.deepcopy(head.ensemble)
        if self.classes is None and (y < ensemble.floor - 1e-9).any():
            ensemble.floor.fill_(NO_FLOOR)
        sizes = torch.bincount(group, minlength=len(support.format.groups) + 1)
        grown = GroupedGaussianProcess(ensemble, x[order], y[order], sizes, head.classes)
        options: dict[str, Any] = {"classes": self.classes, "scale": self.scale, "offset": self.offset}
        model = type(self)(support.format, nn.Identity(), [grown], summary=self.summary, **options)
        odd = order[grown.outliers()].sort().values - len(old_group)
        model._summarize(support, new.nonzero()[odd[odd >= 0], 0].tolist(), int((~new).sum()))  # noqa: SLF001
        return model

    def evaluate(self, examples: Any, labels: Iterable[Any] | None = None, *, target: str = "") -> Errors:
        """Score the model on labelled rows, leaving out any that it was adapted to. The arguments are as for `add`.

        Each group counts equally, as in a run's test.
        """
        support = self.format.read_support(examples, labels, target)
        assert isinstance(support.format, GroupedFormat)
        x, y, new = self._unknown_rows(support)
        if not new.any():
            raise FewstepError("There is no row here that the model was not adapted to. Give rows that are new to it.")
        x, y, known = x[new], y[new], len(self.format.groups)
        group = x[:, -1].long()
        x[:, -1] = group.clamp(max=known)
        notes = [f"{int((~new).sum()):,} row(s) that the model was adapted to are left out."] if not new.all() else []
        if strangers := len(group[group >= known].unique()):
            notes.append(f"{strangers:,} group(s) have no rows in the model, and got the population's prediction.")
        with torch.no_grad():
            if self.classes is not None:
                return Errors.of_classes(self._head(x).values, y, group, notes=notes)
            low, mean, high = (self.scale * each[:, 0] for each in self._head.interval(x, COVERAGE))
        return Errors.of_numbers(mean, self.scale * y[:, 0], group, (low, high), notes=notes)

    @property
    def significant_digits(self) -> int:
        return digits(self._size, self.scale, 7) if self._needs_float64 else 7

    def outputs(self, x: Tensor, interval: float | None = None) -> dict[str, Tensor]:
        self.check_interval(interval)
        if self._reads_float64 and x.dtype != torch.float64:
            raise FewstepError(f"A column of this model has an offset too large for {x.dtype}. Give float64.")
        x = x if x.device.type == "cpu" else x.cpu()
        head, features = self._head, self.encoder(x)
        if not isinstance(head, GroupedGaussianProcess) and len(self.format.groups) < 2:
            features = features[:, :-1]  # an export of one group
        if self.classes is not None:
            outputs = {"probabilities": head(features).values.softmax(1).float()}
        else:
            found = {"prediction": head(features).values} if interval is None else {}
            if interval is not None:
                low, mean, high = head.interval(features, interval)
                found = {"prediction": mean, "low": low, "high": high}
            scale, offset = torch.tensor([self.scale, self.offset], dtype=torch.float64)
            outputs = {name: each[:, 0] * scale + offset for name, each in found.items()}
            # A target's floor of 0 must come out as exactly 0.
            outputs = {name: torch.where(each.abs() < 1e-9 * scale, 0.0, each) for name, each in outputs.items()}
            outputs = outputs if self._needs_float64 else {name: each.float() for name, each in outputs.items()}
        return self._where_valid(x[:, : len(self.format.schema.columns)], outputs)

    @property
    def has_intervals(self) -> bool:
        return self.classes is None

    def exportable(self) -> Self:
        model, groups = copy.deepcopy(self), len(self.format.groups)
        with torch.no_grad():
            model.heads[0] = self._head.precomputed(torch.arange(groups + 1 if groups > 1 else 1))
        return model

    @property
    def _head(self) -> GroupedGaussianProcess:
        head: Any = self.heads[0]
        return head

    @property
    def _size(self) -> float:
        """The largest target in training or in the known rows."""
        return max(map(abs, (*(self.format.schema.target_range or ()), self.summary.get("largest", 0.0))))

    @property
    def _needs_float64(self) -> bool:
        return has_large_offset(self._size, self.scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self

    def _answers(self, inputs: Sequence[Any], interval: float | None) -> list[dict[str, Any] | None]:
        sizes = self._head.sizes.tolist()
        found = zip(super()._answers(inputs, interval), inputs, strict=True)
        return [answer and answer | {"known_rows": sizes[int(values[-1])]} for answer, values in found]

    def _batch(self, inputs: Sequence[Any]) -> Tensor:
        return self.format.tensor(np.stack(inputs))

    def _unknown_rows(self, support: Support) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows' features and group, their targets, and which of them the model does not have yet.

        Rows of categories and whole numbers can be equal by chance, and then their number is evidence. They count as
        known only if they repeat all that the model has of their group.
        """
        schema, head = self.format.schema, self._head
        x = support.format.encoder()(support.format.tensor(support.values))
        if self.classes is None:
            y = (torch.tensor(support.labels, dtype=torch.float64)[:, None] - self.offset) / self.scale
        else:
            y = torch.tensor(
                [self._class(label, name) for label, name in zip(support.labels, support.names, strict=True)]
            ).long()
        had = Counter(_keys(head.x, head.y, torch.repeat_interleave(head.sizes)))
        keys, sizes = _keys(x[:, :-1], y, x[:, -1].long()), head.sizes.tolist()
        repeated = Counter[int]()
        for key, count in (had & Counter(keys)).items():
            repeated[key[0]] += count
        fractional = (support.values % 1 > 0).any() or (
            self.classes is None and (np.array(support.labels) % 1 > 0).any()
        )
        new, met = torch.ones(len(keys), dtype=torch.bool), set()
        for row, key in enumerate(keys):
            if had[key] and (fractional or schema.time or repeated[key[0]] == sizes[key[0]] > 1):
                had[key], new[row] = had[key] - 1, False
            elif key in met and (support.values[row] % 1 > 0).any():
                new[row] = False
            met.add(key)
        return x, y, new

    def _class(self, label: Any, where: str) -> int:
        schema = self.format.schema
        if (name := schema.shared_class(str(label))) is None:
            raise FewstepError(
                f"{where} has the class {label!r:.60}, and the run knows {', '.join(schema.classes[:10])}. Correct it, "
                "or train a run on rows that have it."
            )
        return schema.classes.index(name)

    def _sorted(self, x: Tensor, y: Tensor, group: Tensor) -> Tensor:
        """The order of the rows by group and then by time, whatever order they were given in."""
        schema = self.format.schema
        numbers = [column.name for column in schema.columns if column.kind != "category"]
        times = [x[:, numbers.index(schema.time)].nan_to_num(-math.inf)] if schema.time else []
        return torch.from_numpy(np.lexsort([*x.T, y.flatten(), *times, group]))

    def _summarize(self, support: Support, suspects: list[int], repeats: int) -> None:
        head, held_out = self._head, self.summary["held_out"]
        counts = head.sizes[:-1].tolist() or [0]
        errors, metric = expected_errors(held_out, counts), "mse" if self.classes is None else "accuracy"
        worst = (min if self.classes else max)((each[metric] for each in errors), default=None)
        with torch.no_grad():
            expected = self(self.format.tensor(support.values[suspects])).tolist() if suspects else []
        self.summary = {
            "backbone": "table",
            "method": "gp",
            "examples": len(head.x),
            "tasks": len(self.format.groups),
            "classes": self.classes and len(self.classes),
            "metric": metric,
            "tested": 0,
            "groups": min((each["groups"] for each in errors), default=0),
            "mean": worst,
            "low": None,
            "high": None,
            "baseline": next((each[metric] for each in held_out if each["rows"] == 0), None),
            "calibrated": True,
            "errors": errors,
            "held_out": held_out,
            "largest": float((head.y * self.scale + self.offset).abs().max()) if len(head.y) else 0.0,
            "no_estimate": None
            if errors
            else "There is no estimate, since the run had too few groups with so many rows.",
            "notes": [f"{repeats:,} row(s) repeat others, and count once."] if repeats else [],
            "suspects": [
                {"input": support.names[row], "label": support.labels[row], "expected": guess}
                for row, guess in zip(suspects, expected, strict=True)
            ],
        }


def _keys(x: Tensor, y: Tensor, group: Tensor) -> list[tuple[int, bytes]]:
    rows = torch.column_stack([x.nan_to_num(math.inf), y]).float().numpy()
    return [(index, row.tobytes()) for index, row in zip(group.tolist(), rows, strict=True)]
