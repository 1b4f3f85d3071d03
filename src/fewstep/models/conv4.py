"""The four-block convolutional net of the few-shot literature."""

from collections import OrderedDict

from torch import Tensor, nn

from fewstep.errors import check_count


class Conv4(nn.Module):
    """Four blocks of 3×3 convolution, BatchNorm, ReLU and 2×2 max-pool, then a linear head.

    (batch, channels, image_size, image_size) → (batch, outputs). Parameters are named `body.{0-3}.conv.weight`,
    `body.{0-3}.norm.*` and `head.*`.
    """

    def __init__(self, channels: int, outputs: int, *, image_size: int = 28, width: int = 64) -> None:
        super().__init__()
        check_count("Conv-4's image size", image_size, minimum=16)
        self.body = nn.Sequential(*(_block(inputs, width) for inputs in (channels, width, width, width)))
        self.head = nn.Linear(width * (image_size // 16) ** 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).flatten(1))


def _block(inputs: int, width: int) -> nn.Module:
    # The usual block for less work: BatchNorm would cancel a bias, and ReLU commutes with max-pool.
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(inputs, width, 3, padding=1, bias=False),
            norm=nn.BatchNorm2d(width),
            pool=nn.MaxPool2d(2),
            relu=nn.ReLU(),
        )
    )
