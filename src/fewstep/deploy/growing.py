"""Adding examples to those that a classifier knows, and fitting its head to all."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewstep.deploy.adapters import extract_features, head_adapters, trained_fit
from fewstep.deploy.estimate import Grouping
from fewstep.deploy.known_examples import KnownExamples
from fewstep.deploy.labelling import labels_of, one_class_each
from fewstep.deploy.selection import NAMES_NOTE, Selected, names_help, select
from fewstep.devices import exact_cudnn
from fewstep.errors import FewstepError
from fewstep.heads.choices import candidates
from fewstep.heads.familiarity import Familiarity
from fewstep.inputs.support import Support, class_targets

log = logging.getLogger("fewstep")


class Grown(NamedTuple):
    known: KnownExamples
    classes: list[Hashable]
    selected: Selected
    familiarity: Familiarity | None


def without_known(known: KnownExamples, classes: Sequence[Hashable], support: Support) -> Support:
    """Leave out the examples that are known already with the same label."""
    digests, same = support.format.digests(support).tolist(), set()
    had = dict(zip(known.digests.tolist(), labels_of(classes, known.y), strict=True))
    for row in known.repeats(digests, support.distinct):
        old, new = had[digests[row]], support.labels[row]
        if set(old) == set(new) if support.several else old == new:
            same.add(row)
        elif support.format.has_one_label:
            raise FewstepError(
                f"{support.names[row]} has the label {new!r:.60}, and the model has it as {old!r:.60}. Leave it out, "
                "or adapt again to the corrected examples."
            )
    if same:
        log.warning("Leaving out %d example(s) that the model already has.", len(same))
    return support.subset([row for row in range(len(support)) if row not in same])


@exact_cudnn()
def grow(
    known: KnownExamples, old_classes: Sequence[Hashable], support: Support, extractor: nn.Module, device: torch.device
) -> Grown:
    labels, inputs, old = [*labels_of(old_classes, known.y), *support.labels], support.format, len(known.y)
    classes, y = class_targets(labels, support.several)
    features, single = (
        torch.cat([known.features, extract_features(extractor, support, device).flatten(1)]),
        one_class_each(y),
    )
    copies = known.with_copies(inputs.near_copies(support, single[old:], known.copy_scale), features, single)
    names = None
    if known.names is not None:
        by_class: dict[Hashable, Tensor] = dict(zip(old_classes, known.names, strict=True))
        if (new := [each for each in classes if each not in by_class]) and (named := inputs.class_names(new)):
            by_class |= zip(new, extract_features(extractor, named, device), strict=True)
        names = torch.stack([by_class[each] for each in classes])
    known = replace(
        known,
        features=features,
        y=y,
        digests=torch.cat([known.digests, torch.from_numpy(inputs.digests(support))]),
        trained_on=torch.cat([known.trained_on, torch.from_numpy(inputs.find_seen(support, known.run_examples))]),
        copies=copies.groups,
        copy_keys=copies.keys,
        names=names,
    )
    grouping = Grouping(y, known.copies, known.trained_on, inputs.noun)
    if known.trained_head is None:
        fits = candidates(known.method, y, known.steps, inputs.first_head, features.shape[1])
    else:
        fits = {known.method: trained_fit(known.trained_head)}
    used = names if names is not None and names_help(features, names, grouping) else None
    adapters = head_adapters(extractor, features, y, fits, names=used)
    found = select(adapters, grouping, classes, calibration=known.tuned_calibration)
    called = [*(f"earlier example {number}" for number in range(1, old + 1)), *support.names]
    found.summary["suspects"] = found.suspects(called, labels, lambda guess: classes[int(guess)])
    found.summary["notes"] += [] if used is None else [NAMES_NOTE]
    if found.held is None and found.calibration:
        found.summary["notes"].append("The probabilities keep their earlier calibration.")
    familiarity = found.familiarity(grouping)
    if known.tuned_distances is not None:
        distances = torch.cat([known.tuned_distances, *([familiarity.reference] if familiarity else [])])
        familiarity = Familiarity.of(
            features, y, distances, known.tuned_groups + (familiarity.groups if familiarity else 0)
        )
    return Grown(known, classes, found, familiarity)
