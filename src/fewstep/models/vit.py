"""The vision transformer of ViT and DINOv2, and the conversion of their published weights."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Embedding(nn.Module):
    """Turns images into a class token and one token per patch. Tuning gives it smaller images than it was built for."""

    def __init__(self, width: int, patch: int, image_size: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.positions = nn.Parameter(torch.zeros(1 + (image_size // patch) ** 2, width))  # the first is the token

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patches(x).flatten(2).transpose(1, 2)
        smaller = patches.shape[1] < len(self.positions) - 1
        positions = _resampled(self.positions, math.isqrt(patches.shape[1])) if smaller else self.positions
        return F.pad(patches, (0, 0, 1, 0)) + positions


def _resampled(positions: Tensor, side: int) -> Tensor:
    """Return the positions of a class token and a square of patches, for another square."""
    grid = positions[1:].T.unflatten(1, (math.isqrt(len(positions) - 1), -1))
    return torch.cat([positions[:1], F.interpolate(grid[None], (side, side), mode="bicubic")[0].flatten(1).T])


class Block(nn.Module):
    """A transformer block. The `last` one computes only the class token, since nothing else is used."""

    def __init__(self, width: int, heads: int, hidden: int, eps: float, last: bool) -> None:
        super().__init__()
        self.heads = heads
        self.kept = 1 if last else None
        self.norm1, self.norm2 = (nn.LayerNorm(width, eps) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norm1(x)
        parts = self.query(normal[:, : self.kept]), self.key(normal), self.value(normal)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        if query.is_cpu and query.dtype == torch.bfloat16:  # PyTorch's kernel has a slow backward pass there
            mixed = (query / query.shape[3] ** 0.5 @ key.transpose(2, 3)).softmax(3) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        x = x[:, : self.kept] + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class ClassToken(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x[:, 0])


def sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `stages` for a published configuration."""
    width, dino = config["hidden_size"], config["model_type"] == "dinov2"
    return {
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "hidden": int(width * config["mlp_ratio"]) if dino else config["intermediate_size"],
        "patch": config["patch_size"],
        "eps": config["layer_norm_eps"],
    }


def stages(
    image_size: int, *, width: int, depth: int, heads: int, hidden: int, patch: int, eps: float
) -> tuple[list[nn.Module], int]:
    """Build the embedding, the blocks and the final norm, and return them with the number of features."""
    blocks = [Block(width, heads, hidden, eps, last=index == depth - 1) for index in range(depth)]
    return [Embedding(width, patch, image_size), *blocks, ClassToken(width, eps)], width


# Our layer → its name in ViT's files, and in DINOv2's.
_LAYERS = {
    "norm1": ("layernorm_before", "norm1"),
    "norm2": ("layernorm_after", "norm2"),
    **{name: (f"attention.attention.{name}",) * 2 for name in ("query", "key", "value")},
    "mix": ("attention.output.dense",) * 2,
    "up": ("intermediate.dense", "mlp.fc1"),
    "down": ("output.dense", "mlp.fc2"),
}
_SCALES = {"mix": "layer_scale1.lambda1", "down": "layer_scale2.lambda1"}


def weights(published: Mapping[str, Tensor], config: Mapping[str, Any], image_size: int) -> dict[str, Tensor]:
    """Convert published weights to the state dict of `stages`, folding in layer scales and resampling positions."""
    depth, dino = config["num_hidden_layers"], config["model_type"] == "dinov2"
    positions = _resampled(published["embeddings.position_embeddings"][0], image_size // config["patch_size"])
    state = {"0.positions": torch.cat([positions[:1] + published["embeddings.cls_token"][0], positions[1:]])}
    for part in ("weight", "bias"):
        state[f"0.patches.{part}"] = published[f"embeddings.patch_embeddings.projection.{part}"]
        state[f"{depth + 1}.norm.{part}"] = published[f"layernorm.{part}"]
        for index in range(depth):
            for ours, (in_vit, in_dino) in _LAYERS.items():
                value = published[f"encoder.layer.{index}.{in_dino if dino else in_vit}.{part}"]
                if dino and ours in _SCALES:
                    scale = published[f"encoder.layer.{index}.{_SCALES[ours]}"]
                    value = value * (scale[:, None] if part == "weight" else scale)
                state[f"{index + 1}.{ours}.{part}"] = value
    return state
