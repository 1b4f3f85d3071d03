"""A model that is ready to ship, and its file."""

import dataclasses
import itertools
import json
import logging
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fewstep.data.tables.schema import has_large_offset
from fewstep.deploy import exporting
from fewstep.deploy.overwriting import check_export_path, check_model_path
from fewstep.devices import exact_cudnn, to_float64
from fewstep.errors import FewstepError
from fewstep.files import write_whole
from fewstep.inputs.format import InputFormat, Item
from fewstep.inputs.images.format import ImageFormat
from fewstep.inputs.tables.format import TableFormat
from fewstep.models.blueprint import Blueprint, strip_prefix
from fewstep.training import checkpoints
from fewstep.version import __version__

log = logging.getLogger("fewstep")


_COARSEST_STEP = 0.1  # of a prediction, in units of the target's spread
_NOT_FINITE = "The model's output for input {} is NaN or infinite. Check the input's values, or adapt the model again."


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """For one input. One that got no prediction has only its name and the `error`."""

    input: str  # a file's path, or the number of a row or of an image in memory, from 1
    prediction: Any = None  # a class, or a number in the target's own units
    probability: float | None = None
    probabilities: tuple[float, ...] | None = None  # in the order of the model's classes
    error: str | None = None


class Model(nn.Module):
    """What `fewstep.adapt` makes and `fewstep.load` opens.

    Called on a tensor, it is the exported graph: images from 0 to 1, or rows of numbers → probabilities, or values.
    A row that `predict` would refuse gives NaN.

    Attributes:
        classes: the labels as they were given, or None for regression.
        summary: what `fewstep adapt --json` prints.
    """

    _output = "prediction"  # its name in ONNX, where there are no classes

    def __init__(
        self,
        inputs: InputFormat,
        blueprint: Blueprint,
        network: nn.Module,
        classes: Sequence[Hashable] | None,
        summary: Mapping[str, Any],
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.classes = None if classes is None else list(classes)
        self.summary = dict(summary)
        self._inputs, self._blueprint = inputs, blueprint
        self._encoder, self._network = inputs.encoder(), network
        self._answerable = inputs.validator()
        self._offset = float(
            offset
        )  # of a numeric target. It is kept out of the network, whose float32 may not hold it
        self._spread = (inputs.schema.target_scale if isinstance(inputs, TableFormat) else None) or 1.0
        self._reads_float64 = inputs.dtype == torch.float64
        self._answers_float64 = has_large_offset(offset, self._spread)
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        if self._reads_float64:
            if x.dtype != torch.float64:
                raise FewstepError(f"A column of this model has an offset too large for {x.dtype}. Give float64.")
            x = _moved(x, torch.device("cpu"))
        features = self._encoder(x)
        outputs = self._network(_moved(features, next(self.parameters()).device) if self._reads_float64 else features)
        if self._answerable is not None:
            outputs = torch.where(_moved(self._answerable(x), outputs.device)[:, None], outputs, math.nan)
        if self.classes is not None:
            return outputs.softmax(1)
        if self._answers_float64:  # ONNX would round a plain number to float32
            return to_float64(outputs[:, 0]) + torch.tensor(self._offset, dtype=torch.float64)
        return outputs[:, 0] + self._offset

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Columns that need float64 are scaled on the CPU wherever the network is, since some devices have none."""
        (self._network._apply if self._reads_float64 else super()._apply)(fn, recurse)
        return self

    def predict(self, inputs: Any) -> list[Prediction]:
        """Predict for one input or a list of them, in batches.

        For images: files, folders, zips, manifests, PIL images or arrays. For a table: files, a pandas data frame, or
        a dict for each row. An input that cannot be read, or that the model has no answer for, is logged and has an
        `error`. The rest are predicted.
        """
        return list(self._predictions(inputs))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one self-contained file."""
        check_model_path(Path(path), overwrite)
        state = {"fewstep_version": __version__, "model": self._record()}
        write_whole(Path(path), checkpoints.encode({"network": self._network.state_dict()}, state))

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a `.onnx` or `.pt2` file that runs without fewstep."""
        check_export_path(Path(path), overwrite)
        output = self._output if self.classes is None else "probabilities"
        self._check_precision()
        example = self._inputs.example(3)
        exporting.export(self, example, output, self._about(), Path(path), self._offset)

    def _record(self) -> dict[str, Any]:
        return {
            "images" if isinstance(self._inputs, ImageFormat) else "table": self._inputs.to_record(),
            "blueprint": dataclasses.asdict(self._blueprint),
            "classes": self._plain_classes(),
            "offset": self._offset,
            "summary": {**self.summary, "suspects": []},  # they name the user's files
        }

    def _about(self) -> dict[str, Any]:
        """What an exported file says of itself."""
        return {"classes": self._plain_classes(), **self._inputs.describe()}

    def _predictions(self, inputs: Any) -> Iterator[Prediction]:
        self._check_precision()
        items = self._inputs.read(inputs)
        while batch := list(itertools.islice(items, self._inputs.batch_size)):
            yield from self._batch(batch)

    def _check_precision(self) -> None:
        """A model of format version 1 holds its target's offset in a float32 bias."""
        if isinstance(self._inputs, TableFormat) and self._inputs.schema.target_scale and not self._offset:
            bias = abs(self._network.get_parameter("head.bias").item())
            if (step := float(np.spacing(np.float32(bias)))) > _COARSEST_STEP * self._spread:
                raise FewstepError(
                    f"This model rounds its predictions to steps of {step:g}, and its target varies by about "
                    f"{self._spread:.3g}. Adapt its run again, which keeps them in float64."
                )

    def _batch(self, batch: Sequence[Item]) -> Iterator[Prediction]:
        outputs: Iterator[Any] = iter([])
        if readable := [values for _, values in batch if not isinstance(values, FewstepError)]:
            x = self._inputs.tensor(np.stack(readable))
            with torch.no_grad(), exact_cudnn():
                y = self(x if self._reads_float64 else x.to(next(self.parameters())))
            finite = y.isfinite().reshape(len(y), -1).all(1).tolist()
            outputs = (output if usable else None for output, usable in zip(y.tolist(), finite, strict=True))
        for name, values in batch:
            if isinstance(values, FewstepError) or (output := next(outputs)) is None:
                error = str(values) if isinstance(values, FewstepError) else _NOT_FINITE.format(name)
                log.warning("%s", error)
                yield Prediction(input=name, error=error)
            elif self.classes is None:
                yield Prediction(input=name, prediction=output)
            else:
                shares = tuple(output)
                best = self.classes[shares.index(max(shares))]
                yield Prediction(input=name, prediction=best, probability=max(shares), probabilities=shares)

    def _plain_classes(self) -> Any:
        """A label that JSON cannot hold becomes its text."""
        return json.loads(json.dumps(self.classes, default=str))


def rebuilt_model(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Model:
    inputs: InputFormat
    if "images" in record:
        inputs = ImageFormat.from_record({"resize": None, **record["images"]})
    else:
        inputs = TableFormat.from_record({"new_limits": {}, **record["table"]})
    classes = None if record["classes"] is None else [_hashable(label) for label in record["classes"]]
    blueprint = Blueprint.from_record(record["blueprint"])
    with torch.device("meta"):  # so no size in the header can ask for more memory than the file's own tensors
        network = blueprint.build(1 if classes is None else len(classes), strip_prefix("body.", tensors))
    network.load_state_dict(tensors, assign=True)
    return Model(inputs, blueprint, network, classes, record["summary"], record.get("offset", 0.0))


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Unlike `to`, it ties an exported graph to no device."""
    return tensor if tensor.device == device else tensor.to(device)


def _hashable(label: Any) -> Hashable:
    return tuple(map(_hashable, label)) if isinstance(label, list) else label
