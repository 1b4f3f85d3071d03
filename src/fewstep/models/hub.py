"""Reading a published model from the Hugging Face hub, or from a folder of its files. No code in them runs."""

import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from fewstep.errors import FewstepError, check_count, missing_extra
from fewstep.models.blueprint import Start
from fewstep.models.pretrained_net import FAMILIES, Architecture, Pretrained
from fewstep.models.scaling import Scaling

log = logging.getLogger("fewstep")

IMAGE_SIZE = 224
_CONFIG, _PREPROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
_FAMILY_OF = {"dinov2": "vit", "vit": "vit", "resnet": "resnet"}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
# What the models here assume of a configuration.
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


def pretrained(
    name: str | os.PathLike[str], outputs: int | None = None, *, image_size: int = IMAGE_SIZE, blocks: int = 0
) -> nn.Module:
    """A DINOv2, ViT or ResNet by its hub name or its folder, frozen but for its last `blocks` blocks and the head.

    It takes (batch, 3, image_size, image_size) from 0 to 1, and gives (batch, outputs), or the features if `outputs`
    is None.
    """
    backbone = read_backbone(os.fspath(name), image_size)
    return Pretrained(backbone.architecture, backbone.weights, outputs, blocks)


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def read_backbone(name: str, image_size: int) -> Backbone:
    check_count("A pretrained backbone's image size", image_size, minimum=32)
    try:
        config = json.loads(_file(name, _CONFIG).read_bytes())
        family = _family(name, config)
        published = {
            key.removeprefix(f"{config['model_type']}."): tensor.float()
            for key, tensor in safetensors.torch.load_file(_file(name, _WEIGHTS)).items()
        }
        architecture = Architecture(family, FAMILIES[family].sizes(config), image_size, *_normalization(name, config))
        backbone = Backbone(architecture, FAMILIES[family].weights(published, config, image_size))
        Pretrained(architecture, backbone.weights, None, 0)
    except FewstepError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, safetensors.SafetensorError) as error:
        raise _damaged(name, error) from None
    return backbone


def read_timm_resnet18(name: str) -> Start:
    """The body of `ResNet18`, from one that timm publishes. All of those were trained on ImageNet's 1,000 classes."""
    try:
        config = json.loads(_file(name, _CONFIG).read_bytes())
        if config.get("architecture") != "resnet18":
            raise FewstepError(
                f"{name} is neither a run nor timm's ResNet-18. Give --init a run or timm/resnet18.a1_in1k. "
                "Other published models go in --backbone."
            )
        scaling = Scaling(config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"])
        weights = safetensors.torch.load_file(_file(name, _WEIGHTS))
    except FewstepError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError) as error:
        raise _damaged(name, error) from None
    return Start(scaling, True, {key: tensor for key, tensor in weights.items() if not key.startswith("fc.")})


def _damaged(name: str, error: Exception) -> FewstepError:
    cause = f"{type(error).__name__}: {str(error).strip()[:120]}"
    return FewstepError(f"The files of {name} are damaged or do not fit each other ({cause}). Fetch them again.")


def _family(name: str, config: dict[str, Any]) -> str:
    family = _FAMILY_OF.get(config.get("model_type", ""))
    assumed = _ASSUMED | {"hidden_act": "relu" if family == "resnet" else "gelu"}
    odd = (
        ["model_type"] if family is None else [key for key, value in assumed.items() if config.get(key, value) != value]
    )
    if family is None or odd:
        raise FewstepError(
            f"{name} has {odd[0]} = {config.get(odd[0])!r}, which is not supported. Give a DINOv2, ViT or ResNet, such "
            "as facebook/dinov2-small. In Python, a learner takes any module."
        )
    return family


def _normalization(name: str, config: dict[str, Any]) -> tuple[list[float], list[float]]:
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if config["model_type"] == "vit" else dict(_IMAGENET)
    if Path(name).is_dir() and not (Path(name) / _PREPROCESSOR).exists():
        log.warning("%s has no %s, so pixels are normalised as is usual for its kind.", name, _PREPROCESSOR)
        return settings["image_mean"], settings["image_std"]
    own = settings | json.loads(_file(name, _PREPROCESSOR).read_bytes())
    return (own["image_mean"], own["image_std"]) if own.get("do_normalize", True) else ([0.0] * 3, [1.0] * 3)


def _file(name: str, file: str) -> Path:
    if Path(name).is_dir():
        if not (Path(name) / file).is_file():
            raise FewstepError(
                f"{name} has no {file}. Give a folder with {_CONFIG} and {_WEIGHTS}; pickles are not read."
            )
        return Path(name) / file
    if not is_hub_name(name):
        raise FewstepError(f"{name} is not a folder, or a hub name such as facebook/dinov2-small.")
    with missing_extra("pretrained", f"There is no folder {name}, and fetching it from the hub"):
        import huggingface_hub
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # the client and its HTTP library each fail in their own ways
        raise FewstepError(
            f"There is no folder {name}, and its {file} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the connection, or give a folder with {_CONFIG}, "
            f"{_WEIGHTS} and, if the model has one, {_PREPROCESSOR}."
        ) from error
