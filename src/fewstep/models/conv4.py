"""The four-block convolutional net of the few-shot literature."""

from torch import Tensor, nn

from fewstep.errors import check_count
from fewstep.models.layers import channels_last, conv_block, output_layer


class Conv4(nn.Module):
    """Four blocks of 3×3 convolution, BatchNorm, ReLU and 2×2 max-pool, then a linear layer.

    It maps (batch, channels, image_size, image_size) to (batch, outputs). Parameters are named
    `body.{0-3}.conv.weight`, `body.{0-3}.norm.*` and `head.*`.

    Args:
        channels: 1 for grey images, or 3 for colour.
        outputs: the number of classes, or None to return the features.
        image_size: the images' side in pixels, at least 16.
        width: the channels of each block.
    """

    def __init__(self, channels: int, outputs: int | None, *, image_size: int = 28, width: int = 64) -> None:
        super().__init__()
        check_count("Conv-4's image size", image_size, minimum=16)
        self.body = nn.Sequential(
            *(conv_block(inputs, width, relu=nn.ReLU()) for inputs in (channels, width, width, width))
        )
        self.head = output_layer(width * (image_size // 16) ** 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(channels_last(x)).flatten(1))
