"""Texts in many classes, on which a sentence encoder is meta-trained."""

import contextlib
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.class_tasks import Pool
from fewstep.data.groups import Groups
from fewstep.data.label_sets import written_sets
from fewstep.data.stream import SPLITS, Split
from fewstep.data.tables import cells
from fewstep.data.texts import JSON_LINES, TEXT_NAMES, Columns, TextSet, as_table, read_labelled, text_digest
from fewstep.devices import exact_cudnn
from fewstep.errors import FewstepError, option, quiet_log
from fewstep.inputs.kind import InputKind, Layout, PretrainedInput, Sampling
from fewstep.inputs.options import pretrained_variant
from fewstep.inputs.texts.format import TextFormat
from fewstep.models.blueprint import Blueprint
from fewstep.models.hub import Backbone
from fewstep.models.sentence_encoder import SentenceEncoder
from fewstep.models.sentence_hub import DEFAULT_ENCODER, is_text_model, read_sentence_encoder
from fewstep.settings import setting
from fewstep.training.trainer import usable_device


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """Text"""

    text: str = setting("", "the column of texts, if it is not the usual one", placeholder="COLUMN")


@dataclass(frozen=True, kw_only=True)
class Texts(InputKind, TextSettings):
    datasets: ClassVar[Mapping[str, str]] = {"text": "text"}
    format = TextFormat
    noun = TextSet.kind
    preparation_key = "text"

    def __post_init__(self) -> None:
        if not self.pretrained or self.init:
            raise FewstepError(
                f"Text needs a sentence encoder as its {option('backbone')}, such as {DEFAULT_ENCODER}, and takes no "
                f"{option('init')}."
            )

    @classmethod
    def recognize(cls, data: Any, settings: Mapping[str, Any]) -> str | None:
        if settings.get("text") or (isinstance(data, Path) and data.suffix.lower() in JSON_LINES[:2]):
            return "text"
        with contextlib.suppress(FewstepError, OSError, TypeError, LookupError), quiet_log():
            if isinstance(data, Path) and data.is_dir():
                return "text" if _has_text_classes(data) else None
            if not settings.get("task") and _holds_sentences(data):
                return "text"
        return None

    @classmethod
    def variant(cls, settings: Mapping[str, Any], in_memory: Any) -> str | None:
        return variant if (variant := pretrained_variant(settings)) != "pretrained" else None

    @property
    def is_users_data(self) -> bool:
        return True

    def open(self, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> tuple[TextSet, Layout]:
        source = self._path("a table of texts and labels") if self.in_memory is None else self.in_memory
        found = read_labelled(source, None, Columns(self.text, self.target), Columns())
        if written_sets(found.labels, None) is not None:
            raise FewstepError("Training takes one class for each text, and these have lists. Adapting takes lists.")
        if layout is None:
            backbone, tokenizer = read_sentence_encoder(self.backbone)
            layout = Layout(preparation=TextFormat(tokenizer, *found.columns), backbone=backbone)
        return TextSet(found.texts, found.labels, self.split_seed, self.ways), layout

    def pool(self, groups: Groups, layout: Layout, split: Split, sampling: Sampling) -> Pool:
        assert layout.backbone is not None
        if self.blocks or sampling.raw:
            return _TokenPool(groups.values, groups.rows_of(split), layout.preparation)
        return _FeaturePool(groups.values, groups.rows_of(split), layout.preparation, layout.backbone, sampling.device)

    def blueprint(self, layout: Layout) -> Blueprint:
        return Blueprint(self.backbone, 0, 0, 0, layout.backbone.architecture if layout.backbone else None)

    def published_weights(self, layout: Layout) -> dict[str, torch.Tensor]:
        return read_sentence_encoder(self.backbone)[0].weights

    @classmethod
    def open_pretrained(cls, source: str, image_size: int | None) -> PretrainedInput | None:
        if not is_text_model(source):
            return None
        if image_size is not None:
            raise FewstepError(f"{source} reads text. Leave out {option('image_size')}.")
        backbone, tokenizer = read_sentence_encoder(source)
        return PretrainedInput(
            TextFormat(tokenizer), Blueprint(source, 0, 0, 0, backbone.architecture), backbone.weights
        )

    def read_preparation(self, record: Any) -> TextFormat:
        return TextFormat.from_record(record)

    def input_format(self, layout: Layout) -> TextFormat:
        return layout.preparation


@dataclass(frozen=True)
class _TokenPool(Pool):
    noun = TextSet.kind
    format: TextFormat

    def totals(self) -> list[float]:
        return [float(sum(text_digest(self.values[row]) % 2**32 for row in rows)) for rows in self.rows.values()]

    def take(self, rows: NDArray[np.int64]) -> torch.Tensor:
        ids = self.format.stack([self.format.token_ids(text) for text in self.values[rows.ravel()]])
        return torch.from_numpy(ids).unflatten(0, rows.shape)


@dataclass(frozen=True)
class _FeaturePool(_TokenPool):
    """A frozen encoder's features. Each text's are computed when it is first drawn."""

    backbone: Backbone
    device: str

    def take(self, rows: NDArray[np.int64]) -> torch.Tensor:
        encoder, features = self._encoder_and_features
        for group in self.rows.values():  # whole classes, so that a text's batch does not depend on the draws
            if group.start not in features and ((rows >= group.start) & (rows < group.stop)).any():
                for part in np.array_split(np.array(group), len(group) // self.format.batch_size + 1):
                    with torch.no_grad(), exact_cudnn():
                        found = encoder(super().take(part).to(usable_device(self.device))).cpu()
                    features.update(zip(part.tolist(), found, strict=True))
        return torch.stack([features[row] for row in rows.ravel().tolist()]).unflatten(0, rows.shape)

    @functools.cached_property
    def _encoder_and_features(self) -> tuple[SentenceEncoder, dict[int, torch.Tensor]]:
        encoder = SentenceEncoder(self.backbone.architecture.sizes, self.backbone.weights, None, 0)
        return encoder.to(usable_device(self.device)), {}


def _has_text_classes(folder: Path) -> bool:
    walked = ((Path(root), name) for root, _, names in os.walk(folder) for name in names if name[0] != ".")
    files = list(itertools.islice((root / name for root, name in walked if root != folder), 200))
    classes = [each for each in folder.iterdir() if each.is_dir()]
    return len(classes) > 1 and len(files) > 1 and all(file.suffix.lower() == ".txt" for file in files)


def _holds_sentences(data: Any) -> bool:
    """Whether most cells have several words and differ: in a column named as texts are, or in one of two columns."""
    if (table := as_table(data)) is None:
        return isinstance(data[0][0], str)
    named = [at for at, name in enumerate(table.columns) if cells.key(name) in TEXT_NAMES[0]]
    rows = [row.cells for row in table.sample()]
    columns = ({row[at] for row in rows} for at in named or ([0, 1] if len(table.columns) == 2 else []))
    least = 1 if named else 3
    return any(
        2 * sum(len(cell.split()) >= least and not cells.is_number(cell) for cell in each) > len(rows)
        for each in columns
    )
