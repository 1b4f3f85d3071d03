"""The four-block convolutional net of the few-shot literature."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import check_count
from fewstep.models.layers import channels_last, conv_block, output_layer

_FEATURE_NORM = 10.0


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
        self.body = _blocks(channels, width, image_size)
        self.head = output_layer(width * (image_size // 16) ** 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(channels_last(x)).flatten(1))


class PooledConv4(nn.Module):
    """`Conv4` with one feature for each channel: its mean over the image, standardised by BatchNorm.

    The features are scaled to one length, so the distance between two of them depends only on their cosine. For photos,
    this suits the nearest class mean better than Conv-4's features, which depend on where things are in the image.
    The other arguments are those of `Conv4`.

    Args:
        mirrored: in evaluation mode, take the mean over the image and its mirror image, which takes twice as long. Use
            it only where mirroring keeps the class.
    """

    def __init__(
        self, channels: int, outputs: int | None, *, image_size: int = 28, width: int = 64, mirrored: bool = False
    ) -> None:
        super().__init__()
        self.mirrored = mirrored
        self.body = _blocks(channels, width, image_size).append(nn.BatchNorm1d(width, affine=False))
        self.head = output_layer(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.mirrored and not self.training:  # in one batch, as a saved BatchNorm holds the statistics of one call
            means = self._channel_means(torch.cat([x, x.flip(-1)])).unflatten(0, (2, -1)).mean(0)
        else:
            means = self._channel_means(x)
        return self.head(_FEATURE_NORM * F.normalize(self.body[-1](means)))

    def _channel_means(self, x: Tensor) -> Tensor:
        first, second, third, fourth, _ = self.body
        return fourth(third(second(first(channels_last(x))))).mean((2, 3))


def _blocks(channels: int, width: int, image_size: int) -> nn.Sequential:
    check_count("Conv-4's image size", image_size, minimum=16)
    return nn.Sequential(*(conv_block(inputs, width, relu=nn.ReLU()) for inputs in (channels, width, width, width)))
