"""The four-block net of Bertinetto et al. (2019)."""

import torch
from torch import Tensor, nn

from fewstep.errors import check_count
from fewstep.models.layers import channels_last, conv_block, output_layer


class R2D2(nn.Module):
    """The R2-D2 network: four blocks of 3×3 convolution, BatchNorm and 2×2 max-pool (Bertinetto et al. 2019).

    Blocks 1 to 3 end in LeakyReLU, and blocks 3 and 4 in dropout. The features are the joined outputs of blocks 3 and
    4. Shapes, parameter names and the other arguments are those of `Conv4`.

    Args:
        width: the channels of the first block. The widths are 96-192-384-512, or in that ratio.
    """

    def __init__(self, channels: int, outputs: int | None, *, image_size: int = 32, width: int = 96) -> None:
        super().__init__()
        check_count("The R2-D2 net's image size", image_size, minimum=16)
        last = 16 * width // 3
        self.body = nn.Sequential(
            conv_block(channels, width, relu=nn.LeakyReLU(0.1)),
            conv_block(width, 2 * width, relu=nn.LeakyReLU(0.1)),
            conv_block(2 * width, 4 * width, relu=nn.LeakyReLU(0.1), drop=nn.Dropout(0.1)),
            conv_block(4 * width, last, drop=nn.Dropout(0.3)),
        )
        self.head = output_layer(4 * width * (image_size // 8) ** 2 + last * (image_size // 16) ** 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        first, second, third, fourth = self.body
        x = third(second(first(channels_last(x))))
        return self.head(torch.cat([x.flatten(1), fourth(x).flatten(1)], 1))
