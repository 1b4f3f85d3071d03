"""Building any backbone from JSON values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fewstep.models.class_probabilities import WithClassProbabilities
from fewstep.models.conv4 import Conv4, PooledConv4
from fewstep.models.mlp import MLP
from fewstep.models.pretrained_net import Architecture, Pretrained
from fewstep.models.r2d2 import R2D2
from fewstep.models.resnet12 import ResNet12
from fewstep.models.resnet18 import ResNet18
from fewstep.models.scaling import Scaling
from fewstep.models.sentence_encoder import SentenceEncoder

_CONVOLUTIONAL = {"conv4": Conv4, "r2d2": R2D2, "resnet12": ResNet12, "resnet18": ResNet18}
BUILT_IN = ("mlp", *_CONVOLUTIONAL, "conv4-pooled")


@dataclass(frozen=True)
class Blueprint:
    """Describes a backbone. Every one has a `body`, and a `head` that is linear or passes the features on."""

    backbone: str  # a built-in one, or where a pretrained one came from
    width: int
    channels: int  # the inputs, for a vector
    image_size: int  # 1 for a vector
    architecture: Architecture | None = None
    scaling: Scaling | None = None  # of a built-in one's pixels
    depth: int = 2  # of an mlp
    mirrored: bool = False  # whether mirroring an image keeps its class
    training_classes: int = 0  # if their probabilities are among the features

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Blueprint":
        architecture = record["architecture"] and Architecture(**record["architecture"])
        return cls(**{**record, "architecture": architecture, "scaling": _scaling(record)})

    def build(self, outputs: int | None, body: Mapping[str, Tensor] | None = None, blocks: int = 0) -> nn.Module:
        """Build the backbone. A pretrained one needs the weights of its `body`, and a built-in one may take some."""
        if self.architecture is not None and self.architecture.family == SentenceEncoder.family:
            return SentenceEncoder(self.architecture.sizes, body or {}, outputs, blocks)
        if self.architecture is not None:
            return Pretrained(self.architecture, body or {}, outputs, blocks)
        model: nn.Module
        if outputs is None and self.training_classes:
            model = self.build(self.training_classes, body)
            model.head = WithClassProbabilities(model.get_submodule("head"))
            return model
        if self.backbone == "mlp":
            model = MLP(self.channels * self.image_size**2, outputs, hidden=[self.width] * self.depth)
        elif self.backbone == "conv4-pooled":
            size, width = self.image_size, self.width
            model = PooledConv4(self.channels, outputs, image_size=size, width=width, mirrored=self.mirrored)
        else:
            model = _CONVOLUTIONAL[self.backbone](self.channels, outputs, image_size=self.image_size, width=self.width)
        if body and not next(model.parameters()).is_meta:
            model.get_submodule("body").load_state_dict(body)
        if self.scaling is not None:
            model.register_forward_pre_hook(self.scaling)
        return model


@dataclass(frozen=True)
class Start:
    """What a built-in backbone takes over from another model. A run keeps the `weights` in its checkpoints."""

    scaling: Scaling | None
    saw_imagenet: bool
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # of the body

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Start":
        return cls(_scaling(record), bool(record["saw_imagenet"]))

    def record(self) -> dict[str, Any]:
        return {"scaling": self.scaling and vars(self.scaling), "saw_imagenet": self.saw_imagenet}


def _scaling(record: Mapping[str, Any]) -> Scaling | None:
    return Scaling(**record["scaling"]) if record.get("scaling") else None


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
