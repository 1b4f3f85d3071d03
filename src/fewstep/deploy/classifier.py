"""An adapted model that predicts classes. It can also reject strangers, take more examples, and be scored."""

import copy
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fewstep.analysis.assessment import Assessment, assess
from fewstep.analysis.label_sets import decide
from fewstep.deploy.adapters import extract_features
from fewstep.deploy.growing import grow, without_known
from fewstep.deploy.known_examples import KnownExamples
from fewstep.deploy.labelling import labels_of, one_class_each, read_with_label_sets, spelt_as
from fewstep.deploy.model import Model
from fewstep.devices import exact_cudnn
from fewstep.errors import FewstepError, option
from fewstep.heads.familiarity import Familiarity
from fewstep.heads.fitted import FittedHead
from fewstep.inputs.format import InputFormat
from fewstep.inputs.support import Support, class_targets


class Classifier(Model):
    """What `fewstep.adapt` returns for classes.

    Its file keeps its examples' features, for `add`, but not the examples. Ready-made vectors are their own features.

    Attributes:
        label_sets: None if an input has one class. Otherwise a prediction is a list of labels, and this has the
            `separator` that was named, and whether every input has `at_least_one`.
    """

    classes: list[Hashable]

    def __init__(
        self,
        format: InputFormat,
        extractor: nn.Module,
        heads: Iterable[FittedHead],
        *,
        known: KnownExamples | None = None,
        familiarity: Familiarity | None = None,
        label_sets: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(format, extractor, heads, **options)
        self._known, self.familiarity, self.label_sets = known, familiarity, label_sets and dict(label_sets)

    def add(
        self,
        examples: Any,
        labels: Iterable[Any] | None = None,
        *,
        text: str = "",
        target: str = "",
        separator: str | None = None,
    ) -> Self:
        """Return a new model that also has these examples, of old classes or new ones. This one is unchanged.

        Only the new examples are embedded, and only the head is fitted again. With a frozen backbone, the result is
        that of adapting to all examples at once. The arguments are as for `fewstep.adapt`.
        """
        if self._known is None:
            raise FewstepError("This model has not kept its examples' features. Adapt its source to all the examples.")
        read = partial(self._format_for(text).read_support, target=target, classify=True)
        support = without_known(self._known, self.classes, self._read(read, examples, labels, separator))
        if not len(support):
            return copy.deepcopy(self)
        known, classes, found, familiarity = grow(
            self._known, self.classes, support, self.extractor, self._weight().device
        )
        return type(self)(
            support.format,
            copy.deepcopy(self.extractor).cpu(),
            [found.head],
            known=known,
            familiarity=familiarity,
            label_sets=self.label_sets and {**self.label_sets, "at_least_one": bool(known.y.any(1).all())},
            summary={"backbone": self.summary["backbone"], **found.summary, "tuned": self.summary["tuned"]},
            blueprint=self._blueprint,
            classes=classes,
            scale=found.scale,
        )

    @exact_cudnn()
    def evaluate(
        self, examples: Any, labels: Iterable[Any] | None = None, *, text: str = "", target: str = ""
    ) -> Assessment:
        """Score the model on labelled examples, given as for `fewstep.adapt`. Its own examples are left out."""
        given = self._read(partial(self._format_for(text).read_scored, target=target), examples, labels, None)
        support, notes, device = self._unseen(given), [], self._weight().device
        if left_out := len(given) - len(support):
            notes.append(f"{left_out:,} example(s) that the model was adapted to, or trained on, are left out.")
        classes, truth = class_targets(
            support.labels if support.several else [(each,) for each in support.labels], True, first=self.classes
        )
        if strange := classes[len(self.classes) :]:
            if not truth[:, : len(self.classes)].any():
                raise FewstepError(
                    f"None of these labels, such as {strange[0]!r:.60}, is a class of the model, such as "
                    f"{self.classes[0]!r:.60}. Spell them as its classes, or give another model."
                )
            notes.append(
                f"The model lacks {len(strange):,} of these classes, such as {strange[0]!r:.60}. Their examples count "
                "as mistakes."
            )
        features = extract_features(self.extractor, support, device)
        with torch.no_grad():
            chosen, probability = self._decided(self._head_outputs(features.to(device))["probabilities"].cpu().double())
        chosen, known = torch.nn.functional.pad(chosen, (0, len(strange))), self._known
        copies = support.format.near_copies(support, one_class_each(truth), known.copy_scale if known else ())
        if known and known.copy_scale and not support.several:
            both = torch.cat([known.features, features.flatten(1)]), torch.cat([known.y, truth.byte().argmax(1)])
            if (near := known.with_copies(copies, *both).groups[len(known.y) :] < len(known.y)).any():
                rest = (chosen == truth).all(1)[~near].double()
                others = f" On the others, the accuracy is {rest.mean():.1%}." if len(rest) else ""
                notes.append(f"{int(near.sum()):,} of these look like near copies of the model's examples.{others}")
        found, rows = assess(classes, truth, chosen, probability, copies.groups, support.names, support.several)
        return replace(found, notes=notes, shown=[support.format.show(support, row) for row in rows])

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"label_sets": self.label_sets} if self.label_sets else {})

    def outputs(self, x: Tensor, interval: float | None = None, familiarity: bool = False) -> dict[str, Tensor]:
        self.check_interval(interval)
        features = self._features(x)
        outputs = self._head_outputs(features)
        if familiarity and self.familiarity is not None:
            outputs["familiarity"] = self.familiarity(features)
        return self._where_valid(x, outputs)

    def check_reject(self, rate: float | None) -> None:
        if rate is None:
            return
        if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 < rate < 1:
            raise FewstepError(f"{option('reject')} is a share above 0 and below 1, such as 0.05, not {rate!r}.")
        if self.familiarity is None or rate < self.familiarity.lowest_rate - 1e-12:
            has = 0 if self.familiarity is None else self.familiarity.groups
            higher = f", or give a rate of at least {math.ceil(1000 / (has + 1)) / 1000:g}" if has else ""
            raise FewstepError(
                f"This model has too few examples to reject {rate:g} of true members. That takes "
                f"{max(10, math.ceil(1 / rate - 1 - 1e-9)):,} that can be held out, and it had {has:,}. "
                f"Adapt it to more{higher}."
            )

    def _export_options(self, onnx: bool, interval: float | None, familiarity: bool | None) -> dict[str, Any]:
        if familiarity and self.familiarity is None:
            raise FewstepError("This model has no familiarity, since too few of its examples could be held out.")
        return {"familiarity": onnx and self.format.exports_familiarity if familiarity is None else familiarity}

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.label_sets else logits.softmax(1)

    def _all_outputs(self, x: Tensor, interval: float | None) -> dict[str, Tensor]:
        return self.outputs(x, familiarity=True)

    def _choose(self, probabilities: list[float]) -> tuple[Any, float]:
        if not self.label_sets:
            return super()._choose(probabilities)
        chosen, probability = self._decided(torch.tensor([probabilities], dtype=torch.float64))
        return list(labels_of(self.classes, chosen)[0]), probability.item()

    def _decided(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes that are predicted, as booleans, and the probability that all of them are right."""
        if not self.label_sets:
            probability, best = probabilities.max(1)
            return best[:, None] == torch.arange(len(self.classes)), probability
        chosen = decide(probabilities, self.label_sets["at_least_one"])
        agreeing, none = torch.where(chosen, probabilities, 1 - probabilities), (1 - probabilities).prod(1)
        return chosen, (agreeing.prod(1) / (1 - none * self.label_sets["at_least_one"]).clamp_min(1e-12)).clamp_max(1)

    def _parts(self) -> tuple[dict[str, Any], dict[str, Mapping[str, Tensor]]]:
        record, tensors = super()._parts()
        if self.label_sets:
            record["target"]["label_sets"] = self.label_sets
        if self._known is not None:
            record["support"], tensors["support"] = self._known.record_and_tensors()
        if self.familiarity is not None:
            record["familiarity"], tensors["familiarity"] = (
                {"groups": self.familiarity.groups},
                self.familiarity.state_dict(),
            )
        return record, tensors

    def _format_for(self, text: str) -> InputFormat:
        return self.format.with_text_column(text) if text else self.format

    def _read(self, read: Any, examples: Any, labels: Any, separator: str | None) -> Support:
        if separator is None and self.label_sets:
            separator = self.label_sets["separator"] or (";" if labels is None else "")  # `predict` writes semicolons
        elif separator is None and any(mark in str(label) for label in self.classes for mark in ";|,["):
            separator = ""
        support = read_with_label_sets(read, examples, labels, separator, self.classes, bool(self.label_sets))
        if support.several and not self.label_sets:
            raise FewstepError("This model gives one class, and these examples have several labels. Adapt a new model.")
        if self.label_sets and not support.several:
            support = replace(support, labels=[(label,) for label in support.labels], several=True)
        return spelt_as(self.classes, support)

    def _unseen(self, support: Support) -> Support:
        if (known := self._known) is None:
            return support
        seen = torch.from_numpy(support.format.find_seen(support, known.run_examples))
        seen[known.repeats(support.format.digests(support).tolist(), support.distinct)] = True
        if known.copy_keys is not None and (keys := support.format.near_copies(support, seen.long()).keys) is not None:
            seen |= torch.isin(keys, known.copy_keys)
        if seen.all():
            raise FewstepError("The model was adapted to all of these examples, or trained on them. Give new ones.")
        return support.subset((~seen).nonzero()[:, 0].tolist())
