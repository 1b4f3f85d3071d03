"""The four-block convolutional net of the few-shot literature."""

from torch import Tensor, nn

from fewstep.errors import check_count
from fewstep.models.layers import block, channels_last, head


class Conv4(nn.Module):
    """Four blocks of 3×3 convolution, BatchNorm, ReLU and 2×2 max-pool, then a linear head.

    (batch, channels, image_size, image_size) → (batch, outputs), or the features if `outputs` is None. Parameters are
    named `body.{0-3}.conv.weight`, `body.{0-3}.norm.*` and `head.*`.
    """

    def __init__(self, channels: int, outputs: int | None, *, image_size: int = 28, width: int = 64) -> None:
        super().__init__()
        check_count("Conv-4's image size", image_size, minimum=16)
        self.body = nn.Sequential(*(block(inputs, width, relu=nn.ReLU()) for inputs in (channels, width, width, width)))
        self.head = head(width * (image_size // 16) ** 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(channels_last(x)).flatten(1))
