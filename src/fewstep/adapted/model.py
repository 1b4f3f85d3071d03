"""A model that is ready to ship, and its file."""

import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewstep.adapted import exporting
from fewstep.adapted.images import Images
from fewstep.adapted.items import Item
from fewstep.adapted.rows import Rows
from fewstep.data.schema import Schema
from fewstep.errors import FewstepError
from fewstep.files import check_free, write_whole
from fewstep.models.blueprint import Blueprint, under
from fewstep.training import checkpoints
from fewstep.version import __version__

log = logging.getLogger("fewstep")

Inputs = Images | Rows


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """For one input. One that could not be read has only its name and the `error`."""

    input: str  # a file's path, or the number of a row or of an image in memory, from 1
    prediction: Any = None  # a class, or a number in the target's own units
    probability: float | None = None
    probabilities: tuple[float, ...] | None = None  # in the order of the model's classes
    error: str | None = None


class Model(nn.Module):
    """What `fewstep.adapt` makes and `fewstep.load` opens.

    Called on a tensor, it is the exported graph: images from 0 to 1, or rows of numbers → probabilities, or values.

    Attributes:
        classes: the labels as they were given, or None for regression.
        summary: what `fewstep adapt --json` prints.
    """

    _output = "prediction"  # its name in ONNX, where there are no classes

    def __init__(
        self,
        inputs: Inputs,
        blueprint: Blueprint,
        network: nn.Module,
        classes: Sequence[Hashable] | None,
        summary: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.classes = None if classes is None else list(classes)
        self.summary = dict(summary)
        self._inputs, self._blueprint = inputs, blueprint
        self._encoder, self._network = inputs.encoder(), network
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        outputs = self._network(self._encoder(x))
        return outputs[:, 0] if self.classes is None else outputs.softmax(1)

    def predict(self, inputs: Any) -> list[Prediction]:
        """Predict for one input or a list of them, in batches.

        For images: files, folders, zips, manifests, PIL images or arrays. For a table: files, a pandas data frame, or
        a dict for each row. An input that cannot be read is logged and has an `error`, and the rest are predicted.
        """
        return list(self._predictions(inputs))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one self-contained file."""
        check_free(Path(path), overwrite)
        state = {"fewstep_version": __version__, "model": self._record()}
        write_whole(Path(path), checkpoints.encode({"network": self._network.state_dict()}, state))

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a `.onnx` or `.pt2` file that runs without fewstep."""
        check_free(Path(path), overwrite)
        output = self._output if self.classes is None else "probabilities"
        exporting.export(self, self._inputs.shape, output, self._about(), Path(path))

    def _record(self) -> dict[str, Any]:
        return {
            "images" if isinstance(self._inputs, Images) else "table": dataclasses.asdict(self._inputs),
            "blueprint": dataclasses.asdict(self._blueprint),
            "classes": self._plain_classes(),
            "summary": {**self.summary, "suspects": []},  # they name the user's files
        }

    def _about(self) -> dict[str, Any]:
        """What an exported file says of itself."""
        return {"classes": self._plain_classes(), **self._inputs.describe()}

    def _predictions(self, inputs: Any) -> Iterator[Prediction]:
        items = self._inputs.items(inputs)
        while batch := list(itertools.islice(items, self._inputs.batch_size)):
            yield from self._batch(batch)

    def _batch(self, batch: Sequence[Item]) -> Iterator[Prediction]:
        outputs: Iterator[Any] = iter([])
        if readable := [values for _, values in batch if not isinstance(values, FewstepError)]:
            weight = next(self.parameters())
            with torch.no_grad():
                outputs = iter(self(self._inputs.tensor(np.stack(readable)).to(weight)).tolist())
        for name, values in batch:
            if isinstance(values, FewstepError):
                log.warning("%s", values)
                yield Prediction(input=name, error=str(values))
            elif self.classes is None:
                yield Prediction(input=name, prediction=next(outputs))
            else:
                shares = tuple(next(outputs))
                best = self.classes[shares.index(max(shares))]
                yield Prediction(input=name, prediction=best, probability=max(shares), probabilities=shares)

    def _plain_classes(self) -> Any:
        """A label that JSON cannot hold becomes its text."""
        return json.loads(json.dumps(self.classes, default=str))


def rebuilt_model(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Model:
    inputs: Inputs
    if "images" in record:
        inputs = Images(**record["images"])
    else:
        inputs = Rows(Schema.from_record(record["table"]["schema"]), record["table"]["task"])
    classes = None if record["classes"] is None else [_hashable(label) for label in record["classes"]]
    blueprint = Blueprint.from_record(record["blueprint"])
    with torch.device("meta"):  # so no size in the header can ask for more memory than the file's own tensors
        network = blueprint.build(1 if classes is None else len(classes), under("body.", tensors))
    network.load_state_dict(tensors, assign=True)
    return Model(inputs, blueprint, network, classes, record["summary"])


def _hashable(label: Any) -> Hashable:
    return tuple(map(_hashable, label)) if isinstance(label, list) else label
