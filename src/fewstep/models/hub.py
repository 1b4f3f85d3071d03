"""Reading a published image model from the Hugging Face hub, or from a folder of its files. No code in them runs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fewstep.errors import FewstepError, check_count, option
from fewstep.models import preprocessing
from fewstep.models.blueprint import Start
from fewstep.models.hub_files import CONFIG, read_json, read_weights, reporting_damage
from fewstep.models.preprocessing import Preprocessing, read_preprocessing
from fewstep.models.pretrained_net import FAMILIES, Architecture, Pretrained
from fewstep.models.scaling import Scaling
from fewstep.models.timm_hub import from_timm, is_timm, timm_preprocessing
from fewstep.resizing import Resize

DEFAULT_BACKBONE = "facebook/dinov2-small"
IMAGE_SIZE = preprocessing.IMAGE_SIZE
SMALLEST_SIZE, MAX_IMAGE_SIZE = 32, 1024
_FAMILY_OF = {"dinov2": "vit", "vit": "vit", "resnet": "resnet"}
# A configuration may leave out what equals the default of its class in transformers.
_TRANSFORMER = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": _TRANSFORMER | {"intermediate_size": 3072, "patch_size": 16, "layer_norm_eps": 1e-12},
    "dinov2": _TRANSFORMER | {"mlp_ratio": 4, "patch_size": 14, "layer_norm_eps": 1e-6},
    "resnet": {
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
    },
}
# The only supported values of these settings.
_ASSUMED = {
    "num_channels": 3,
    "qkv_bias": True,
    "use_swiglu_ffn": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


@dataclass(frozen=True)
class Backbone:
    architecture: Architecture
    weights: dict[str, Tensor]
    resize: Resize | None = None  # as published. A run keeps its own in its layout


def pretrained(
    name: str | os.PathLike[str], outputs: int | None = None, *, image_size: int = IMAGE_SIZE, blocks: int = 0
) -> nn.Module:
    """Load a DINOv2, ViT or ResNet, as transformers or timm saved it, from the Hugging Face hub or from a folder.

    The model maps (batch, 3, image_size, image_size), from 0 to 1, to (batch, outputs). Its attribute `resize` is the
    published resize and crop: give it to `ImageSet.read`. Parameters are named `body.*` and `head.*`.

    Args:
        name: a hub name such as "facebook/dinov2-small", which may end in `@REVISION`, or a folder.
        outputs: the number of classes, or None to return the features.
        image_size: the images' side in pixels, from 32 to 1,024.
        blocks: how many of the last blocks are trainable. The others are frozen.
    """
    backbone = read_backbone(os.fspath(name), image_size)
    model = Pretrained(backbone.architecture, backbone.weights, outputs, blocks)
    model.resize = backbone.resize
    return model


def own_image_size(name: str) -> int:
    """Return the image size that the model's files state."""
    with reporting_damage(name):
        return _preprocessing(name, _config(name)).size


def read_backbone(name: str, image_size: int | None = None) -> Backbone:
    """Read a model's architecture and weights, by default for its own image size."""
    with reporting_damage(name):
        config = _config(name)
        stated = _preprocessing(name, config)
        size = stated.size if image_size is None else image_size
        check_count("A pretrained backbone's image size", size, minimum=SMALLEST_SIZE)
        if size > MAX_IMAGE_SIZE:
            raise FewstepError(f"The image size may be at most {MAX_IMAGE_SIZE:,}, not {size:,}. Choose a smaller one.")
        prefix = f"{config.get('model_type')}."
        published = {key.removeprefix(prefix): tensor.float() for key, tensor in read_weights(name).items()}
        if is_timm(config):
            config, published = from_timm(config, published)
        family = _FAMILY_OF[config["model_type"]]
        architecture = Architecture(family, FAMILIES[family].sizes(config), size, stated.mean, stated.std)
        backbone = Backbone(architecture, FAMILIES[family].weights(published, config, size), stated.at(size).resize)
        Pretrained(architecture, backbone.weights, None, 0)  # raises if the weights do not fit
    return backbone


def read_timm_resnet18(name: str) -> Start:
    """Read one of timm's ResNet-18s as the body of `ResNet18`. All of them were trained on ImageNet."""
    with reporting_damage(name):
        config = read_json(name, CONFIG)
        if config.get("architecture") != "resnet18":
            raise FewstepError(
                f"{name} is neither a run nor timm's ResNet-18. Give {option('init')} a run or "
                f"timm/resnet18.a1_in1k. Other published models go in {option('backbone')}."
            )
        scaling = Scaling(config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"])
        weights = read_weights(name)
    return Start(scaling, True, {key: tensor for key, tensor in weights.items() if not key.startswith("fc.")})


def _config(name: str) -> dict[str, Any]:
    """Read the configuration, check that it is supported, and fill in its defaults."""
    if is_timm(config := read_json(name, CONFIG)):
        return config
    family = _FAMILY_OF.get(config.get("model_type", ""))
    assumed = _ASSUMED | {"hidden_act": "relu" if family == "resnet" else "gelu"}
    unsupported = (
        ["model_type"] if family is None else [key for key, value in assumed.items() if config.get(key, value) != value]
    )
    if unsupported:
        raise FewstepError(
            f"{name} has {unsupported[0]} = {config.get(unsupported[0])!r}, which is not supported. Give a DINOv2, "
            "ViT or ResNet, such as facebook/dinov2-small, or a sentence encoder. In Python, a learner takes any "
            "module."
        )
    return _DEFAULTS[config["model_type"]] | config


def _preprocessing(name: str, config: dict[str, Any]) -> Preprocessing:
    if is_timm(config):
        return timm_preprocessing(name, config)
    if Path(name).is_dir() and not (Path(name) / preprocessing.FILE).is_file():
        raise FewstepError(
            f"{name} has no {preprocessing.FILE}, so its normalisation is not known. Copy that file from the model "
            "that it was made from, or write one with its image_mean and image_std."
        )
    return read_preprocessing(name, read_json(name, preprocessing.FILE), config["model_type"])
