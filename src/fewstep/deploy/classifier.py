"""An adapted model that predicts classes. It can also reject strangers, take more examples, and be scored."""

import copy
import logging
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fewstep.analysis.assessment import Assessment, assess
from fewstep.analysis.label_sets import decide
from fewstep.deploy.adapters import extract_features, head_adapters, trained_fit
from fewstep.deploy.estimate import Grouping
from fewstep.deploy.known_examples import KnownExamples, linked_copies
from fewstep.deploy.labelling import labels_of, one_class_each, read_with_label_sets, spelt_as
from fewstep.deploy.model import Model
from fewstep.deploy.selection import names_help, select
from fewstep.devices import exact_cudnn
from fewstep.errors import FewstepError, option
from fewstep.heads.choices import candidates
from fewstep.heads.familiarity import Familiarity
from fewstep.heads.fitted import FittedHead
from fewstep.inputs.format import InputFormat
from fewstep.inputs.support import Support, class_targets

log = logging.getLogger("fewstep")

NAMES_NOTE = "The class names fit their examples, so each counts as one more."


class Classifier(Model):
    """What `fewstep.adapt` returns for classes.

    Its file keeps its examples' features, for `add`, but not the examples. Ready-made vectors are their own features.

    Attributes:
        label_sets: None if an input has one class. Otherwise a prediction is a list of labels, and this has the
            `separator` of labels in a file, and whether every input has `at_least_one`.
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

    @exact_cudnn()
    def add(
        self, examples: Any, labels: Iterable[Any] | None = None, *, target: str = "", separator: str | None = None
    ) -> Self:
        """Return a new model that also has these examples, of old classes or new ones. This one is unchanged.

        Only the new examples are embedded, and only the head is fitted again. With a frozen backbone, the result is
        that of adapting to all examples at once. The arguments are as for `fewstep.adapt`.
        """
        if (known := self._known) is None:
            raise FewstepError("This model has not kept its examples' features. Adapt its source to all the examples.")
        support = self._read(
            partial(self.format.read_support, target=target, classify=True), examples, labels, separator
        )
        earlier, digests = labels_of(self.classes, known.y), torch.from_numpy(support.format.digests(support))
        support, digests = self._without_known(support, digests, earlier)
        if not len(support):
            return copy.deepcopy(self)
        classes, y = class_targets([*earlier, *support.labels], support.several)
        old, single, device = len(earlier), one_class_each(y), self._weight().device
        features = torch.cat([known.features, extract_features(self.extractor, support, device).flatten(1)])
        copies = torch.cat(
            [known.copies, old + support.format.near_copies(support, single[old:], known.copy_scale).groups]
        )
        if known.copy_scale:
            copies = linked_copies(features, single, copies, old)
        trained_on = torch.cat([known.trained_on, torch.zeros(len(support), dtype=torch.bool)])
        grouping, names = Grouping(y, copies, trained_on, self.format.noun), self._name_features(classes)
        fits = (
            candidates(known.method, y, known.steps, self.format.first_head, features.shape[1])
            if known.trained_head is None
            else {known.method: trained_fit(known.trained_head)}
        )
        used = names if names is not None and names_help(features, names, grouping) else None
        found = select(head_adapters(self.extractor, features, y, fits, names=used), grouping, classes)
        called = [*(f"earlier example {number}" for number in range(1, old + 1)), *support.names]
        summary = {"backbone": self.summary["backbone"], **found.summary, "tuned": self.summary.get("tuned", False)}
        summary["suspects"] = found.suspects(called, [*earlier, *support.labels], lambda guess: classes[int(guess)])
        summary["notes"] += [] if used is None else [NAMES_NOTE]
        scale, familiarity, sets = found.scale, found.familiarity(grouping), self.label_sets
        if found.held is None and self.familiarity is not None and known.trained_on.any():
            scale, summary["calibrated"] = self.scale, sets is None
            familiarity = Familiarity.of(features, y, self.familiarity.reference.cpu(), self.familiarity.groups)
            summary["notes"].append("The calibration and the familiarity rest on the earlier held-out examples.")
        digests = torch.cat([known.digests, digests])
        return type(self)(
            support.format,
            copy.deepcopy(self.extractor).cpu(),
            [found.head],
            known=replace(
                known, features=features, y=y, digests=digests, copies=copies, trained_on=trained_on, names=names
            ),
            familiarity=familiarity,
            label_sets=sets and {**sets, "at_least_one": bool(y.any(1).all())},
            summary=summary,
            blueprint=self._blueprint,
            classes=classes,
            scale=scale,
        )

    @exact_cudnn()
    def evaluate(self, examples: Any, labels: Iterable[Any] | None = None, *, target: str = "") -> Assessment:
        """Score the model on labelled examples, given as for `fewstep.adapt`. Its own examples are left out."""
        support, notes = self._read(partial(self.format.read_scored, target=target), examples, labels, None), []
        known = self._known.digests.numpy() if self._known else np.zeros(0, np.int64)
        new = ~np.isin(support.format.digests(support), known[known != 0])
        if not new.any():
            raise FewstepError("The model was adapted to all of these examples. Give some that are new to it.")
        if not new.all():
            notes.append(f"{(~new).sum():,} example(s) that the model was adapted to are left out.")
            support = support.subset(new.nonzero()[0].tolist())
        sets = support.labels if support.several else [(label,) for label in support.labels]
        given, own = dict.fromkeys(label for each in sets for label in each), set(self.classes)
        if strange := [label for label in given if label not in own]:
            if len(strange) == len(given):
                raise FewstepError(
                    f"None of these labels, such as {strange[0]!r:.60}, is a class of the model, such as "
                    f"{self.classes[0]!r:.60}. Spell them as its classes, or give another model."
                )
            notes.append(
                f"The model lacks {len(strange):,} of these classes, such as {strange[0]!r:.60}. "
                "Their examples count as mistakes."
            )
        index = {label: place for place, label in enumerate([*self.classes, *strange])}
        truth = torch.zeros(len(sets), len(index), dtype=torch.bool)
        truth[
            [row for row, each in enumerate(sets) for _ in each], [index[label] for each in sets for label in each]
        ] = True
        features, device = extract_features(self.extractor, support, self._weight().device), self._weight().device
        with torch.no_grad():
            chosen, probability = self._decided(self._head_outputs(features.to(device))["probabilities"].cpu().double())
        groups = support.format.near_copies(
            support, one_class_each(truth), self._known.copy_scale if self._known else ()
        ).groups
        chosen = torch.nn.functional.pad(chosen, (0, len(strange)))
        found, rows = assess(list(index), truth, chosen, probability, groups, support.names, support.several)
        return replace(found, notes=notes, shown=[support.format.show(support, row) for row in rows])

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

    def _read(self, read: Any, examples: Any, labels: Any, separator: str | None) -> Support:
        if separator is None and self.label_sets:
            separator = self.label_sets["separator"]
        elif separator is None and any(mark in str(label) for label in self.classes for mark in ";|,["):
            separator = ""
        support = read_with_label_sets(read, examples, labels, separator)
        if support.several and not self.label_sets:
            raise FewstepError("This model gives one class, and these examples have several labels. Adapt a new model.")
        if self.label_sets and not support.several:
            support = replace(support, labels=[(label,) for label in support.labels], several=True)
        return spelt_as(self.classes, support)

    def _without_known(self, support: Support, digests: Tensor, earlier: Sequence[Any]) -> tuple[Support, Tensor]:
        assert self._known is not None
        had, rows = dict(zip(self._known.digests.tolist(), earlier, strict=True)), []
        for row, (digest, label) in enumerate(zip(digests.tolist(), support.labels, strict=True)):
            if not digest or digest not in had:
                rows.append(row)
            elif set(had[digest]) != set(label) if support.several else had[digest] != label:
                if self.format.has_one_label:
                    raise FewstepError(
                        f"{support.names[row]} has the label {label!r:.60}, and the model has it as "
                        f"{had[digest]!r:.60}. Leave it out, or adapt again to the corrected examples."
                    )
                rows.append(row)
        if len(rows) < len(support):
            log.warning("Leaving out %d example(s) that the model already has.", len(support) - len(rows))
        return support.subset(rows), digests[rows]

    def _name_features(self, classes: Sequence[Hashable]) -> Tensor | None:
        assert self._known is not None
        if self._known.names is None:
            return None
        by_class = dict(zip(self.classes, self._known.names, strict=True))
        if (new := [each for each in classes if each not in by_class]) and (names := self.format.class_names(new)):
            by_class |= zip(new, extract_features(self.extractor, names, self._weight().device), strict=True)
        return torch.stack([by_class[each] for each in classes])
