"""Building any backbone from JSON values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fewstep.models.conv4 import Conv4
from fewstep.models.mlp import MLP
from fewstep.models.pretrained_net import Architecture, Pretrained
from fewstep.models.r2d2 import R2D2
from fewstep.models.resnet12 import ResNet12

_CONVOLUTIONAL = {"conv4": Conv4, "r2d2": R2D2, "resnet12": ResNet12}
BUILT_IN = ("mlp", *_CONVOLUTIONAL)


@dataclass(frozen=True)
class Blueprint:
    """Every backbone has a `body`, and a `head` that is linear or does nothing."""

    backbone: str  # a built-in one, or where a pretrained one came from
    width: int
    channels: int  # the inputs, for a vector
    image_size: int  # 1 for a vector
    architecture: Architecture | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Blueprint":
        return cls(**{**record, "architecture": record["architecture"] and Architecture(**record["architecture"])})

    def build(self, outputs: int | None, body: Mapping[str, Tensor] | None = None, blocks: int = 0) -> nn.Module:
        """A pretrained backbone needs the weights of its `body`."""
        if self.architecture is not None:
            return Pretrained(self.architecture, body or {}, outputs, blocks)
        if self.backbone == "mlp":
            return MLP(self.channels * self.image_size**2, outputs, hidden=(self.width, self.width))
        return _CONVOLUTIONAL[self.backbone](self.channels, outputs, image_size=self.image_size, width=self.width)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
