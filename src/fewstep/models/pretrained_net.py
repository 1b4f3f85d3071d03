"""A published image model, cut into a frozen trunk and the last blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import FewstepError, check_count, option
from fewstep.models import resnet, vit
from fewstep.models.adapters import Tunable
from fewstep.models.layers import output_layer
from fewstep.resizing import Resize

FAMILIES = {"vit": vit, "resnet": resnet}
FEATURE_NORM = 8.0  # features are scaled to this norm, so that learning rates and penalties suit every backbone
MAX_BLOCKS = 500


@dataclass(frozen=True)
class Architecture:
    """Everything that is needed to build the model, as JSON values."""

    family: str
    sizes: Mapping[str, Any]
    image_size: int
    mean: list[float]
    std: list[float]


class Pretrained(Tunable):
    """A published model, from (batch, 3, size, size) in [0, 1] to (batch, outputs), or to features.

    It also accepts the output of `trunk`, so that the frozen part need run only once per image. Only `head`, the last
    `blocks` blocks and the norm after them are trainable.
    """

    mean: Tensor
    std: Tensor
    resize: Resize | None = None  # the published one, where `pretrained` built the module

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Tensor], outputs: int | None, blocks: int
    ) -> None:
        super().__init__()
        check_count("blocks", blocks, minimum=0)
        if architecture.sizes.get("depth", 0) + sum(architecture.sizes.get("depths", ())) > MAX_BLOCKS:
            raise FewstepError(f"The backbone has over {MAX_BLOCKS} blocks, the limit.")
        with torch.device("meta"):
            stages, features = FAMILIES[architecture.family].stages(architecture.image_size, **architecture.sizes)
        if blocks > len(stages) - 2:
            raise FewstepError(
                f"The backbone has {len(stages) - 2} blocks, so {option('blocks')} cannot be {blocks}. Lower it."
            )
        self.frozen = len(stages) - (blocks + 1 if blocks else 0)
        self.body = nn.Sequential(*stages)
        self.body.load_state_dict({name: tensor.clone() for name, tensor in weights.items()}, assign=True)
        self.body[: self.frozen].requires_grad_(False)
        self.head = output_layer(features, outputs)
        for weight in self.head.parameters():  # a random head would send noisy gradients into good features
            nn.init.zeros_(weight)
        for name, values in (("mean", architecture.mean), ("std", architecture.std)):
            self.register_buffer(name, torch.tensor(values, device="cpu").view(3, 1, 1), persistent=False)

    def trunk(self, images: Tensor) -> Tensor:
        x = (images - self.mean) / self.std
        for stage in list(self.body)[: self.frozen]:
            x = stage(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        with self.with_adapters():
            if x.ndim == 4 and x.shape[1] == 3:
                x = self.trunk(x)
            for stage in list(self.body)[self.frozen :]:
                x = stage(x)
        return self.head(FEATURE_NORM * F.normalize(x, dim=1))
