"""The ResNet-12 of MetaOptNet (Lee et al. 2019)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import check_count
from fewstep.models.layers import DropBlock, channels_last, output_layer


class ResNet12(nn.Module):
    """MetaOptNet's ResNet-12: four residual blocks, with no global pooling (Lee et al. 2019).

    Blocks 1 and 2 end in dropout, and blocks 3 and 4 in DropBlock, whose squares have a side of 5 for images of 64 px
    or more, and otherwise 2. Parameters are named `body.{0-3}.layers.{0-2}.conv.weight`, `body.{0-3}.shortcut.*` and so
    on, and `head.*`. Shapes and the other arguments are those of `Conv4`.

    Args:
        width: the channels of the first block. The widths are 64-160-320-640, or in that ratio.
        dropout: the rate of dropout and DropBlock, which is constant throughout training.
    """

    def __init__(
        self, channels: int, outputs: int | None, *, image_size: int = 32, width: int = 64, dropout: float = 0.1
    ) -> None:
        super().__init__()
        check_count("ResNet-12's image size", image_size, minimum=16)
        widths = (channels, width, 5 * width // 2, 5 * width, 10 * width)
        square = 5 if image_size >= 64 else 2
        drops = (nn.Dropout(dropout), nn.Dropout(dropout), DropBlock(dropout, square), DropBlock(dropout, square))
        self.body = nn.Sequential(*map(_Block, widths, widths[1:], drops))
        self.head = output_layer(widths[-1] * (image_size // 16) ** 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(channels_last(x)).flatten(1))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, drop: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(size, width, 3) for size in (inputs, width, width))
        self.shortcut = _Layer(inputs, width, 1)
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = self.layers
        residual = third(F.leaky_relu(second(F.leaky_relu(first(x), 0.1)), 0.1))
        return self.drop(F.leaky_relu(F.max_pool2d(residual + self.shortcut(x), 2), 0.1))


class _Layer(nn.Module):
    def __init__(self, inputs: int, width: int, size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, size, padding=size // 2, bias=False)
        self.norm = nn.BatchNorm2d(width)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="leaky_relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))
