"""Reading a published `preprocessor_config.json` in the way that transformers' image processors do."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from fewstep.errors import FewstepError, check_count
from fewstep.resizing import SQUARE, Resize

FILE = "preprocessor_config.json"
IMAGE_SIZE = 224  # where a model states none

_HALF = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 3,
    "size": 224,
    "do_center_crop": True,
    "crop_size": 224,
}
# The defaults of each processor class.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _HALF | {"resample": 2, "size": 224},
    "DeiT": _HALF | {"resample": 3, "size": 256, "do_center_crop": True, "crop_size": 224},
    "ConvNext": _HALF | {"resample": 3, "size": 384, "crop_pct": 224 / 256},
    "Bit": _CLIP,
    "CLIP": _CLIP,
}
_BY_SHORTEST_EDGE = ("ConvNext", "Bit", "CLIP")  # the others read a bare number as a square
_USUAL_PROCESSOR = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext"}
_CONVNEXT_CROPS_BELOW = 384


@dataclass(frozen=True)
class Preprocessing:
    size: int  # the side of the square that the model gets
    resize: Resize
    mean: list[float]  # for pixels from 0 to 1
    std: list[float]

    def at(self, size: int) -> "Preprocessing":
        """Return the preprocessing for another image size, which shows the same part of the image."""
        edges: dict[str, Any] = {
            name: round(getattr(self.resize, name) * size / self.size) for name in ("shortest_edge", "height", "width")
        }
        return replace(self, size=size, resize=replace(self.resize, **edges))


def read_preprocessing(name: str, stated: Mapping[str, Any], model_type: str) -> Preprocessing:
    """Interpret the file's contents, `stated`. A default normalisation applies only if it names a processor."""
    stated = {key: value for key, value in stated.items() if value is not None}
    named = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    processor = re.sub("(ImageProcessor|FeatureExtractor).*", "", named) if named else _USUAL_PROCESSOR[model_type]
    if processor not in _PROCESSORS:
        raise FewstepError(
            f"{name} has the image processor {named}, which is not supported. Give a model with that of "
            f"{', '.join(_PROCESSORS)}."
        )
    settings = _PROCESSORS[processor] | stated
    mean, std = read_normalization(name, settings if named else stated)
    if not named and not stated.keys() & {"size", "crop_size", "resample"}:
        return Preprocessing(IMAGE_SIZE, SQUARE, mean, std)
    return Preprocessing(*_geometry(name, settings, processor), mean, std)


def read_normalization(name: str, settings: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation for pixels from 0 to 1, with any rescaling folded in."""
    if not settings.get("do_normalize", True):
        settings = {**settings, "image_mean": 0.0, "image_std": 1.0}
    if missing := [key for key in ("image_mean", "image_std") if key not in settings]:
        raise FewstepError(
            f"The {FILE} of {name} states no {missing[0]}, and names no image processor that has one. Add the "
            'image_mean and image_std that the model was trained with, or "do_normalize": false.'
        )
    white = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    if not 0 < white < math.inf:
        raise ValueError("rescale_factor must be above 0")
    mean, std = ([value / white for value in _per_channel(settings[key])] for key in ("image_mean", "image_std"))
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise ValueError("image_mean must be finite, and image_std above 0")
    return mean, std


def _per_channel(given: Any) -> list[float]:
    values = given if isinstance(given, list) else [given]
    if len(values) not in (1, 3):
        raise ValueError("image_mean and image_std must be one number or three")
    return values * (3 // len(values))


def _geometry(name: str, settings: Mapping[str, Any], processor: str) -> tuple[int, Resize]:
    resize, shape = Resize("none"), None
    if settings.get("do_resize", True):
        filter_name = Image.Resampling(settings["resample"]).name.lower()
        edges = _edges(name, settings["size"], square=processor not in _BY_SHORTEST_EDGE)
        edge = edges.get("shortest_edge")
        shape = (edge, edge) if edge else (edges["height"], edges["width"])
        if processor == "ConvNext" and edge:
            crops = edge < _CONVNEXT_CROPS_BELOW
            edges = {"shortest_edge": int(edge / settings["crop_pct"])} if crops else {"height": edge, "width": edge}
        resize = Resize(filter_name, **edges)
    if settings.get("do_center_crop"):
        crop = _edges(name, settings["crop_size"], square=True)
        shape = crop["height"], crop["width"]
    if shape is None:
        return IMAGE_SIZE, SQUARE
    if shape[0] != shape[1]:
        raise FewstepError(f"{name} takes images of {shape[0]} × {shape[1]} px. Give a model that takes squares.")
    plain = (resize.height, resize.width) == shape
    return shape[0], Resize(resize.filter) if plain else resize


def _edges(name: str, size: Any, square: bool) -> dict[str, int]:
    if isinstance(size, list):
        size = dict(zip(("height", "width"), size, strict=True))
    elif not isinstance(size, dict):
        size = {"height": size, "width": size} if square else {"shortest_edge": size}
    edges = {key: value for key, value in size.items() if value is not None}
    if edges.keys() not in ({"shortest_edge"}, {"height", "width"}):
        raise FewstepError(
            f"The {FILE} of {name} has the size {size}, which is not supported. Give a model that states a "
            "shortest_edge, or a height and a width."
        )
    for key, value in edges.items():
        check_count(f"The {key} in the {FILE} of {name}", value)
    return edges
