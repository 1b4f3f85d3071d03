"""timm's ResNets and vision transformers, restated as transformers would have saved them. timm itself is not used."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fewstep.errors import FewstepError
from fewstep.models.preprocessing import Preprocessing, read_normalization
from fewstep.resizing import Resize

_RESNET = r"resnet(18|26|34|50|101|152)"
_VIT = r"(vit|deit)_(tiny|small|base|large)_(patch(8|16|32)_(224|384)|patch14_dinov2)"
_HEAD_WIDTH = 64

# Each pattern in a weight's name, and what replaces it.
_VIT_NAMES = {
    r"^cls_token": "embeddings.cls_token",
    r"^pos_embed": "embeddings.position_embeddings",
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^norm\.": "layernorm.",
    r"^blocks": "encoder.layer",
    r"attn\.proj": "attention.output.dense",
    r"ls(\d)\.gamma": r"layer_scale\1.lambda1",
}
_WITHOUT_LAYER_SCALES = {
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}
_RESNET_NAMES: dict[str, Any] = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def is_timm(config: Mapping[str, Any]) -> bool:
    return "architecture" in config and "pretrained_cfg" in config


def timm_preprocessing(name: str, config: Mapping[str, Any]) -> Preprocessing:
    """Check that the model is supported, and return how timm prepares its images for testing."""
    architecture, stated = config["architecture"], config["pretrained_cfg"]
    pooling = "avg" if re.fullmatch(_RESNET, architecture) else "token"
    usual = config.get("global_pool", pooling) == pooling and stated.get("crop_mode", "center") == "center"
    if not (re.fullmatch(f"{_RESNET}|{_VIT}", architecture) and usual) or config.get("model_args"):
        raise FewstepError(
            f"{name} is timm's {architecture!s:.60}, which is not supported in this form. Give one of its plain "
            "ResNets, ViTs, DeiTs or DINOv2s, such as timm/resnet50.a1_in1k."
        )
    size = stated["input_size"][-1]
    resize = Resize(stated["interpolation"], shortest_edge=math.floor(size / stated.get("crop_pct", 0.875)))
    mean, std = read_normalization(name, {"image_mean": stated["mean"], "image_std": stated["std"]})
    return Preprocessing(size, resize, mean, std)


def from_timm(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the configuration, which follows from the weights' shapes, and the weights under their other names."""
    if re.fullmatch(_RESNET, config["architecture"]):
        last = "bn3" if "layer1.0.bn3.weight" in weights else "bn2"
        return {
            "model_type": "resnet",
            "embedding_size": len(weights["bn1.weight"]),
            "hidden_sizes": [len(weights[f"layer{stage}.0.{last}.weight"]) for stage in range(1, 5)],
            "depths": [_count(weights, rf"layer{stage}\.\d+\.bn1\.weight") for stage in range(1, 5)],
            "layer_type": "bottleneck" if last == "bn3" else "basic",
        }, _renamed(weights, _RESNET_NAMES)
    (hidden, width), scaled = weights["blocks.0.mlp.fc1.weight"].shape, "blocks.0.ls1.gamma" in weights
    renamed = _renamed(weights, _VIT_NAMES | ({} if scaled else _WITHOUT_LAYER_SCALES))
    for name in [name for name in renamed if "attn.qkv" in name]:
        for part, tensor in zip(("query", "key", "value"), renamed.pop(name).chunk(3), strict=True):
            renamed[name.replace("attn.qkv", f"attention.attention.{part}")] = tensor
    return {
        "model_type": "dinov2" if scaled else "vit",
        "hidden_size": width,
        "num_hidden_layers": _count(weights, r"blocks\.\d+\.norm1\.weight"),
        "num_attention_heads": width // _HEAD_WIDTH,
        "intermediate_size": hidden,
        "mlp_ratio": hidden / width,
        "patch_size": weights["patch_embed.proj.weight"].shape[-1],
        "layer_norm_eps": 1e-6,
    }, renamed


def _count(weights: Mapping[str, Tensor], pattern: str) -> int:
    return sum(re.fullmatch(pattern, name) is not None for name in weights)


def _renamed(weights: Mapping[str, Tensor], names: Mapping[str, Any]) -> dict[str, Tensor]:
    renamed = dict(weights)
    for pattern, replacement in names.items():
        renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in renamed.items()}
    return renamed
