"""Opening an adapted model's file.

The file is a checkpoint (see `training.checkpoints`). In format 2, the header's `model` record and the groups of
tensors are:

    format      {name, record} of an `InputFormat`
    extractor   a `Blueprint`, or null where the inputs are the features        tensors extractor/…
    heads       a list of {name, record}, each a `FittedHead`                   tensors head0/…, head1/…
    target      {classes, scale, offset}, and label_sets for several labels
    support     of a classifier's `KnownExamples`                               tensors support/…
    familiarity of a classifier's `Familiarity`                                 tensors familiarity/…
    summary     what `fewstep adapt --json` printed

A policy has the records `policy` and `summary`, and the tensors extractor/….

The format grows without a new version. Whatever changes predictions comes as a new name of a format or a head, or as a
new key in one of the first four records, and a release that does not know it refuses the file. Other records and groups
of tensors are ignored.
"""

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fewstep.deploy.classifier import Classifier
from fewstep.deploy.grouped import GroupedModel
from fewstep.deploy.known_examples import KnownExamples
from fewstep.deploy.model import Model
from fewstep.deploy.policy import Policy
from fewstep.errors import FewstepError, MissingExtraError, advice
from fewstep.heads.choices import FITTED_HEADS
from fewstep.heads.familiarity import Familiarity
from fewstep.inputs.registry import FORMATS
from fewstep.inputs.support import is_too_coarse
from fewstep.inputs.tables.grouped_format import GroupedFormat
from fewstep.models.actions import Spaces
from fewstep.models.blueprint import Blueprint, strip_prefix
from fewstep.models.policy_network import PolicyNetwork
from fewstep.models.sentence_encoder import SentenceEncoder
from fewstep.training import checkpoints
from fewstep.version import __version__

T = TypeVar("T")
Record = Mapping[str, Any]
Groups = Mapping[str, Mapping[str, Tensor]]


def load(path: str | os.PathLike[str]) -> Model:
    """Open an adapted model, on the CPU. This needs no run and no network, and runs no code from the file.

    Only a model of text needs an extra, `text`.

    Args:
        path: a file written by `fewstep adapt` or `Model.save`, of this release or an earlier one.
    """
    path = Path(path)
    if not path.is_file():
        problem = "is a folder, not an adapted model" if path.is_dir() else "does not exist"
        how = advice("fewstep adapt RUN_OR_BACKBONE SUPPORT --out MODEL", "fewstep.adapt(source, examples).save(path)")
        raise FewstepError(f"{path} {problem}. Make one with: {how}")
    saved = checkpoints.load(path)
    if "model" not in saved.state:
        adapt = advice("fewstep adapt", "fewstep.adapt")
        raise FewstepError(f"{path} is a run's checkpoint, not an adapted model. Give its folder to `{adapt}`.")
    record: Record = saved.state["model"]
    tensors: Groups = saved.tensors
    try:
        if saved.state["format_version"] == 1:
            record, tensors = _from_format_1(record, tensors["network"])
        return _policy(record, tensors) if "policy" in record else _model(record, tensors)
    except _UnusableError as error:
        raise FewstepError(f"{path} {error}") from None
    except MissingExtraError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        remedy = "Restore a copy"
        if saved.state["format_version"] > 1 and (writer := saved.state.get("fewstep_version")) not in (
            None,
            __version__,
        ):
            remedy = f"It was written by fewstep {writer}, and this is {__version__}: upgrade, or restore a copy"
        raise FewstepError(f"{path} is damaged ({str(error).strip()[:120]}). {remedy}.") from error


class _UnusableError(Exception):
    """The file is whole, but its model cannot be used. The message continues a sentence that starts with the path."""


def _model(record: Record, tensors: Groups) -> Model:
    input_format = _named("kind of input", FORMATS, record["format"]["name"]).from_record(record["format"]["record"])
    heads = [
        _named("head", FITTED_HEADS, head["name"]).from_record(head["record"], tensors.get(f"head{place}", {}))
        for place, head in enumerate(record["heads"])
    ]
    blueprint, weights = (
        record["extractor"] and Blueprint.from_record(record["extractor"]),
        tensors.get("extractor", {}),
    )
    with torch.device("meta"):  # so no size in the header can ask for more memory than the file's own tensors
        extractor = blueprint.build(None, strip_prefix("body.", weights)) if blueprint else nn.Identity()
    if not isinstance(extractor, SentenceEncoder):  # transformers has loaded that, under its own names of today
        extractor.load_state_dict(weights, assign=True)
    target = {**record["target"], "classes": _hashable(record["target"]["classes"])}
    kind = GroupedModel if isinstance(input_format, GroupedFormat) else Model
    if kind is Model and target["classes"] is not None:
        kind = Classifier
        if "support" in record:
            target["known"] = KnownExamples.from_record(record["support"], tensors["support"])
        if "familiarity" in record:
            target["familiarity"] = Familiarity(**tensors["familiarity"], groups=record["familiarity"]["groups"])
    return kind(input_format, extractor, heads, summary=record["summary"], blueprint=blueprint, **target)


def _policy(record: Record, tensors: Groups) -> Policy:
    sizes = dict(record["policy"])
    if sizes["depth"] > len(tensors["extractor"]):
        raise ValueError("it has more layers than weights")
    with torch.device("meta"):
        network = PolicyNetwork(Spaces.from_record(sizes.pop("spaces")), **sizes)
    network.load_state_dict(tensors["extractor"], assign=True)
    return Policy(network, record["summary"])


def _named(what: str, classes: Mapping[str, T], name: str) -> T:
    if name not in classes:
        raise _UnusableError(
            f"has the {what} {name!r:.60}, which fewstep {__version__} does not know. Upgrade fewstep."
        )
    return classes[name]


def _hashable(label: Any) -> Hashable:
    return tuple(map(_hashable, label)) if isinstance(label, list) else label


def _from_format_1(record: Record, network: Mapping[str, Tensor]) -> tuple[Record, Groups]:
    """Rewrite a model of format 1, which was one network whose last layer held the target's scale and offset."""
    if "policy" in record:
        return record, {"extractor": network}
    extractor = dict(network)
    head = {"weight": extractor.pop("head.weight").T.contiguous(), "bias": extractor.pop("head.bias")}
    if head["weight"].shape[1:] != head["bias"].shape or len(head["bias"]) != len(record["classes"] or [None]):
        raise ValueError("its output layer does not match its classes")
    if "images" in record:
        input_format = {"name": "images", "record": {"resize": None, **record["images"]}}
    else:
        input_format = {"name": "table", "record": {"new_limits": {}, **record["table"]}}
        spread = record["table"]["schema"]["target_scale"]
        if spread and is_too_coarse(bias := head["bias"].item(), spread):
            raise _UnusableError(
                f"rounds its predictions to steps of {np.spacing(np.float32(abs(bias))):g}, and its target varies by "
                f"about {spread:.3g}. Adapt its run again, which keeps them in float64."
            )
    migrated = {
        "format": input_format,
        "extractor": record["blueprint"],
        "heads": [{"name": "linear", "record": {}}],
        "target": {"classes": record["classes"], "scale": 1.0, "offset": 0.0},
        "summary": record["summary"],
    }
    return migrated, {"extractor": extractor, "head0": head}
