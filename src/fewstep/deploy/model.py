"""The adapted model: an input format, an extractor and fitted heads."""

import dataclasses
import itertools
import json
import logging
import math
import numbers
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fewstep.data.tables.schema import digits, has_large_offset
from fewstep.deploy import exporting
from fewstep.deploy.overwriting import check_export_path, check_model_path
from fewstep.devices import exact_cudnn, to_float64
from fewstep.engine.inference import fast_inference
from fewstep.errors import FewstepError, option
from fewstep.files import write_whole
from fewstep.heads.choices import FITTED_HEADS
from fewstep.heads.fitted import FittedHead
from fewstep.inputs.format import InputFormat, Kept
from fewstep.models.blueprint import Blueprint
from fewstep.training import checkpoints
from fewstep.version import __version__

log = logging.getLogger("fewstep")

_FLOAT32_DIGITS = 7
_NOT_FINITE = "The model's output for input {} is NaN or infinite. Check the input's values, or adapt the model again."


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A model's answer for one input.

    Attributes:
        input: a file's path, or the number from 1 of a row or of an input in memory.
        prediction: a class, a list of labels, or a number in the target's own units. None if the input was rejected.
        probability: of the predicted class, or that all the labels are right.
        probabilities: of every class, in the order of the model's `classes`.
        familiarity: the share of held-out examples that were farther from every class than this input.
        low, high: the bounds of the interval that was asked for.
        known_rows: how many rows of its group a table's model has. With 0, the prediction is the population's.
        kept: its cells in the columns that were named in `keep`.
        variance: of the predicted number, or of each class's logit, if the model's head gives one.
        novelty: how unlike the support set the input is, if a head measures that.
        error: why the input got no prediction. All other fields but `input` are then None.
    """

    input: str
    prediction: Any = None
    probability: float | None = None
    probabilities: tuple[float, ...] | None = None
    familiarity: float | None = None
    low: float | None = None
    high: float | None = None
    known_rows: int | None = None
    kept: Mapping[str, Any] | None = None
    variance: Any = None
    novelty: float | None = None
    error: str | None = None


class Model(nn.Module):
    """A model that is adapted to one task. `fewstep.adapt` makes it, and `fewstep.load` opens it.

    Called on a tensor, it computes what its exports compute: probabilities (batch, classes), or numbers (batch,). The
    tensor holds images from 0 to 1, token ids, or rows of numbers. A row that `predict` would refuse gives NaN. If the
    heads also give a variance or a novelty score, the call returns a tuple, in that order.

    Attributes:
        classes: the labels as they were given, or None for regression.
        summary: what `fewstep adapt --json` prints.
        format: reads and encodes the inputs.
        extractor: maps encoded inputs to features.
        heads: the first one predicts. A later one may add a variance or a novelty score.
        scale: the factor on the first head's values: an inverse temperature, or the scale of a numeric target.
        offset: added to a numeric prediction, in float64 if float32 would round the prediction away.
    """

    def __init__(
        self,
        format: InputFormat,
        extractor: nn.Module,
        heads: Iterable[FittedHead],
        *,
        summary: Mapping[str, Any],
        blueprint: Blueprint | None = None,
        classes: Sequence[Hashable] | None = None,
        scale: float = 1.0,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.format, self._blueprint, self.summary = format, blueprint, dict(summary)
        self.encoder, self.extractor, self.heads = format.encoder(), extractor, nn.ModuleList(heads)
        self._validator = format.validator()
        self._reads_float64 = format.dtype == torch.float64
        self.classes = None if classes is None else list(classes)
        self.scale, self.offset = float(scale), float(offset)
        self.exported: dict[str, Any] = {}  # options of `outputs`, set on the copy that an export traces
        self.requires_grad_(False).eval()

    @property
    def prediction_size(self) -> int:
        """How many values one prediction has. Only a policy's may have several."""
        return 1

    @property
    def significant_digits(self) -> int:
        """How many digits of a numeric prediction are worth printing."""
        large = has_large_offset(self.offset, self.scale)
        return digits(self.offset, self.scale, _FLOAT32_DIGITS) if large else _FLOAT32_DIGITS

    @property
    def has_intervals(self) -> bool:
        return False

    def check_interval(self, interval: float | None) -> None:
        if interval is None:
            return
        if not self.has_intervals:
            kind = "predicts classes, with their probabilities" if self.classes else "has no intervals"
            raise FewstepError(
                f"This model {kind}. Leave out {option('interval')}, which is for numbers from a table's method gp."
            )
        if not isinstance(interval, numbers.Real) or not 0 < interval < 1:
            raise FewstepError(
                f"{option('interval')} is a probability above 0 and below 1, such as 0.9, not {interval!r}."
            )

    def check_reject(self, rate: float | None) -> None:
        if rate is not None:
            raise FewstepError(
                f"Only a classifier of photos, texts, vectors or single rows rejects. Leave out {option('reject')}."
            )

    def add(self, examples: Any, labels: Iterable[Any] | None = None, *, target: str = "") -> Self:
        """Return a new model that also has these examples. See `Classifier` and `GroupedModel`, which can."""
        raise FewstepError("Only a classifier, or a table's method gp, takes more examples. Adapt the source to all.")

    def evaluate(self, examples: Any, labels: Iterable[Any] | None = None, *, target: str = "") -> Any:
        """Score the model on labelled examples. See `Classifier` and `GroupedModel`, which can."""
        raise FewstepError("Only a classifier, or a model of a table's method gp, can be scored. Give one, or a run.")

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        first, *others = self.outputs(x, **self.exported).values()
        return (first, *others) if others else first

    def outputs(self, x: Tensor, interval: float | None = None) -> dict[str, Tensor]:
        """Return what calling the model returns, by the names that the outputs have in an ONNX file."""
        self.check_interval(interval)
        return self._where_valid(x, self._head_outputs(self._features(x)))

    def _features(self, x: Tensor) -> Tensor:
        if self._reads_float64:
            if x.dtype != torch.float64:
                raise FewstepError(f"A column of this model has an offset too large for {x.dtype}. Give float64.")
            x = _moved(x, torch.device("cpu"))
        encoded = self.encoder(x)
        return self.extractor(_moved(encoded, self._weight().device) if self._reads_float64 else encoded)

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def _head_outputs(self, features: Tensor) -> dict[str, Tensor]:
        results = [head(features) for head in self.heads]
        values = self.scale * results[0].values
        if values.shape[1] != len(self.classes or [None]):
            raise FewstepError(f"The model's head has {values.shape[1]} outputs, which is not one for each class.")
        if self.classes is not None:
            outputs = {"probabilities": self._probabilities(values)}
        elif has_large_offset(self.offset, self.scale):  # ONNX would round a plain number to float32
            outputs = {"prediction": to_float64(values[:, 0]) + torch.tensor(self.offset, dtype=torch.float64)}
        else:
            outputs = {"prediction": values[:, 0] + self.offset}
        if variances := [result.variance for result in results if result.variance is not None]:
            outputs["variance"] = self.scale**2 * (variances[0] if self.classes else variances[0][:, 0])
        if novelties := [result.novelty for result in results if result.novelty is not None]:
            outputs["novelty"] = novelties[0]
        return outputs

    def _where_valid(self, x: Tensor, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._validator is None:
            return outputs
        valid = self._validator(x)
        return {
            name: torch.where(_moved(valid if output.ndim == 1 else valid[:, None], output.device), output, math.nan)
            for name, output in outputs.items()
        }

    def predict(
        self, inputs: Any, *, interval: float | None = None, reject: float | None = None, keep: Sequence[str] = ()
    ) -> list[Prediction]:
        """Predict for one input or a list of them, in batches.

        An input that cannot be read, or that the model has no answer for, is logged and gets an `error`. The rest are
        predicted.

        Args:
            inputs: for images: files, folders, zips, manifests, PIL images, arrays (height, width[, channels]) or
                tensors (channels, height, width), of bytes or of floats from 0 to 1. For a table: files, a pandas data
                frame, or a dict for each row. For vectors: files, an array, a tensor, lists or a data frame. For text:
                strings, a data frame, or files and folders as `pathlib.Path`. A string is never opened as a file.
            interval: a probability such as 0.9, for `low` and `high` from a table's Gaussian process.
            reject: a share such as 0.05. An input whose `familiarity` is lower gets the prediction None, which also
                happens to about this share of true members.
            keep: columns of a table to copy to each prediction.
        """
        return list(self.iter_predictions(inputs, interval=interval, reject=reject, keep=keep))

    def iter_predictions(
        self, inputs: Any, *, interval: float | None = None, reject: float | None = None, keep: Sequence[str] = ()
    ) -> Iterator[Prediction]:
        """Yield what `predict` returns, a batch at a time, so that the inputs need not fit in memory."""
        self.check_interval(interval)
        self.check_reject(reject)
        keep = [keep] if isinstance(keep, str) else keep
        items = self.format.read_keeping(inputs, keep)
        while batch := list(itertools.islice(items, self.format.batch_size)):
            for each in self._predict_batch(batch, interval, keep):
                is_stranger = reject is not None and each.familiarity is not None and each.familiarity < reject
                yield dataclasses.replace(each, prediction=None, probability=None) if is_stranger else each

    def predict_frame(self, frame: Any, *, interval: float | None = None, reject: float | None = None) -> Any:
        """Predict for a pandas data frame, and return one with the same index.

        Its columns are those fields of `Prediction` that some row has. A row without a prediction has an `error`.
        """
        if getattr(frame, "ndim", 0) != 2 or not hasattr(frame, "iloc"):
            raise FewstepError("`predict_frame` takes a pandas data frame. For other inputs, use `predict`.")
        found = self.predict(frame, interval=interval, reject=reject)
        names = [field.name for field in dataclasses.fields(Prediction) if field.name not in ("input", "probabilities")]
        columns = {name: [getattr(each, name) for each in found] for name in names}
        filled = {
            name: each for name, each in columns.items() if name == "prediction" or any(v is not None for v in each)
        }
        return frame.iloc[:, :0].assign(**filled)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one self-contained file, which `fewstep.load` opens. A label that JSON cannot hold becomes its text.

        Args:
            path: the file to write.
            overwrite: replace an earlier model there. No other kind of file is replaced.
        """
        check_model_path(Path(path), overwrite)
        record, tensors = self._parts()
        write_whole(Path(path), checkpoints.encode(tensors, {"fewstep_version": __version__, "model": record}))

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        interval: float | None = None,
        familiarity: bool | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write a file that runs without fewstep. It is checked against the model first, and has `describe()` attached.

        Args:
            path: ends in `.onnx`, which needs the `export` extra and holds under 2 GiB, or in `.pt2` for torch.export.
            interval: a probability, for the further outputs `low` and `high`. If the model has intervals, an ONNX file
                has them at 0.9 by default. A `.pt2` file by default returns the predictions alone.
            familiarity: whether a classifier has that further output. By default only ONNX for text or vectors does.
            overwrite: replace an earlier export there. No other kind of file is replaced.
        """
        self.check_interval(interval)
        check_export_path(Path(path), overwrite)
        options = self._export_options(Path(path).suffix.lower() == ".onnx", interval, familiarity)
        exporting.export(self, self.format.example(3), Path(path), options)

    def exportable(self) -> Self:
        """Return the model in a form that can be traced."""
        return self

    def describe(self) -> dict[str, Any]:
        """Return the classes, and how to prepare the tensor that the model is called on, as JSON values."""
        return {"classes": self._plain_classes(), **self.format.describe()}

    def _export_options(self, onnx: bool, interval: float | None, familiarity: bool | None) -> dict[str, Any]:
        if familiarity:
            raise FewstepError(f"This model has no familiarity. Leave out {option('familiarity')}.")
        return {"interval": 0.9 if interval is None and self.has_intervals and onnx else interval}

    def _parts(self) -> tuple[dict[str, Any], dict[str, Mapping[str, Tensor]]]:
        """Return what the model's file holds: a record, and groups of tensors."""
        heads = {f"head{place}": head.state_dict() for place, head in enumerate(self.heads)}
        return self._record(), {"extractor": self.extractor.state_dict(), **heads}

    def _record(self) -> dict[str, Any]:
        """Return the model's part of its file's header, which `deploy.loading` describes."""
        heads = cast(Sequence[FittedHead], self.heads)
        for head in heads:
            if FITTED_HEADS.get(getattr(head, "name", "")) is not type(head):
                raise FewstepError(
                    f"A saved model holds no code, and fewstep could not rebuild a {type(head).__name__}. List that "
                    "class in fewstep.heads.choices.FITTED_HEADS, or export the model to .onnx or .pt2."
                )
        return {
            "format": {"name": self.format.name, "record": self.format.to_record()},
            "extractor": self._blueprint and dataclasses.asdict(self._blueprint),
            "heads": [{"name": head.name, "record": head.to_record()} for head in heads],
            "target": {"classes": self._plain_classes(), "scale": self.scale, "offset": self.offset},
            "summary": {**self.summary, "suspects": []},  # they name the user's files
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the model. An encoder of float64 stays on the CPU, since some devices have no float64."""
        if not self._reads_float64:
            return super()._apply(fn, recurse)
        for part in self.children():
            if part not in (self.encoder, self._validator):
                part._apply(fn, recurse)  # noqa: SLF001
        return self

    def _weight(self) -> Tensor:
        """Return a tensor that has the device and the precision in which the model computes."""
        tensors = itertools.chain(self.extractor.parameters(), self.heads.parameters(), self.heads.buffers())
        return next(tensor for tensor in tensors if tensor.is_floating_point())

    def _predict_batch(
        self, batch: Sequence[tuple[str, Kept | FewstepError]], interval: float | None, keep: Sequence[str]
    ) -> Iterator[Prediction]:
        answers = iter(self._answers([each[0] for _, each in batch if not isinstance(each, FewstepError)], interval))
        for name, values in batch:
            if isinstance(values, FewstepError) or (answer := next(answers)) is None:
                error = str(values) if isinstance(values, FewstepError) else _NOT_FINITE.format(name)
                log.warning("%s", error)
                yield Prediction(input=name, error=error)
                continue
            first = answer.pop(next(iter(answer)))
            answer["kept"] = dict(zip(keep, values[1], strict=True)) if keep else None
            if self.classes is None:
                yield Prediction(input=name, prediction=first, **answer)
            else:
                best, probability = self._choose(first)
                answer |= {"probability": probability, "probabilities": tuple(first)}
                yield Prediction(input=name, prediction=best, **answer)

    def _choose(self, probabilities: list[float]) -> tuple[Any, float]:
        assert self.classes is not None
        return self.classes[probabilities.index(max(probabilities))], max(probabilities)

    def _all_outputs(self, x: Tensor, interval: float | None) -> dict[str, Tensor]:
        return self.outputs(x, interval)

    def _answers(self, inputs: Sequence[Any], interval: float | None) -> list[dict[str, Any] | None]:
        """Return each input's outputs as Python values, or None where one of them is not finite."""
        if not inputs:
            return []
        with torch.no_grad(), exact_cudnn(), fast_inference():
            outputs = self._all_outputs(self._batch(inputs), interval)
        finite = torch.stack([y.isfinite().reshape(len(y), -1).all(1).cpu() for y in outputs.values()]).all(0)
        rows = zip(finite.tolist(), *(y.tolist() for y in outputs.values()), strict=True)
        return [dict(zip(outputs, row, strict=True)) if usable else None for usable, *row in rows]

    def _batch(self, inputs: Sequence[Any]) -> Tensor:
        x, weight = self.format.tensor(self.format.stack(inputs)), self._weight()
        return x if self._reads_float64 else x.to(weight if x.is_floating_point() else weight.device)

    def _plain_classes(self) -> Any:
        return json.loads(json.dumps(self.classes, default=str))


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor if need be. Calling `to` always would tie an exported graph to the device."""
    return tensor if tensor.device == device else tensor.to(device)
