"""Hugging Face's ResNet with BatchNorm folded into its convolutions, and the conversion of its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fewstep.models.layers import channels_last

_EPS = 1e-5


class Stem(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, width, 7, stride=2, padding=3)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.conv(channels_last(x))).relu()


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        narrow = width // 4
        self.convs = nn.ModuleList(
            [nn.Conv2d(inputs, narrow, 1), nn.Conv2d(narrow, narrow, 3, stride, 1), nn.Conv2d(narrow, width, 1)]
            if bottleneck
            else [nn.Conv2d(inputs, width, 3, stride, 1), nn.Conv2d(width, width, 3, 1, 1)]
        )
        self.shortcut = nn.Identity() if (inputs, stride) == (width, 1) else nn.Conv2d(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index, conv in enumerate(self.convs):
            y = conv(y.relu() if index else y)
        return (y + self.shortcut(x)).relu()


class GlobalAverage(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `stages` for a published configuration."""
    return {
        "stem": config["embedding_size"],
        "widths": config["hidden_sizes"],
        "depths": config["depths"],
        "bottleneck": config["layer_type"] == "bottleneck",
    }


def stages(
    image_size: int, *, stem: int, widths: Sequence[int], depths: Sequence[int], bottleneck: bool
) -> tuple[list[nn.Module], int]:
    """Build the stem, the blocks and the pooling, and return them with the number of features."""
    blocks, inputs = [], stem
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for index in range(depth):
            blocks.append(Block(inputs, width, 2 if stage and not index else 1, bottleneck))
            inputs = width
    return [Stem(stem), *blocks, GlobalAverage()], inputs


def weights(published: Mapping[str, Tensor], config: Mapping[str, Any], image_size: int) -> dict[str, Tensor]:
    """Convert published weights to the state dict of `stages`."""
    blocks = [f"encoder.stages.{s}.layers.{n}" for s, depth in enumerate(config["depths"]) for n in range(depth)]
    names = {"0.conv": "embedder.embedder"}
    for index, block in enumerate(blocks, 1):
        convs = 3 if config["layer_type"] == "bottleneck" else 2
        names |= {f"{index}.convs.{n}": f"{block}.layer.{n}" for n in range(convs)}
        if f"{block}.shortcut.convolution.weight" in published:
            names[f"{index}.shortcut"] = f"{block}.shortcut"
    state = {}
    for ours, theirs in names.items():
        gain, offset, mean, variance = (
            published[f"{theirs}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain * (variance + _EPS).rsqrt()
        state[f"{ours}.weight"] = published[f"{theirs}.convolution.weight"] * scale.view(-1, 1, 1, 1)
        state[f"{ours}.bias"] = offset - mean * scale
    return state
