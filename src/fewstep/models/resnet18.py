"""The ResNet-18 of He et al. (2016), which Meta-Dataset uses."""

from collections import OrderedDict

from torch import Tensor, nn

from fewstep.models.layers import channels_last, output_layer


class ResNet18(nn.Module):
    """ResNet-18: a 7×7 stem, four stages of two residual blocks, and global average pooling (He et al. 2016).

    Under `body`, parameters have timm's and torchvision's names, such as `body.layer1.0.conv1.weight`. `channels` and
    `outputs` are as for `Conv4`.

    Args:
        image_size: ignored, since it takes images of any size.
        width: the channels of the first stage. The widths are 64-128-256-512, or in that ratio.
    """

    def __init__(self, channels: int, outputs: int | None, *, image_size: int = 84, width: int = 64) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=_conv(channels, width, 7, 2),
            bn1=nn.BatchNorm2d(width),
            pool=nn.MaxPool2d(3, stride=2, padding=1),
            relu=nn.ReLU(),
        )
        for stage in range(4):
            inputs, wide = width * 2 ** max(stage - 1, 0), width * 2**stage
            layers[f"layer{stage + 1}"] = nn.Sequential(_Block(inputs, wide, 2 if stage else 1), _Block(wide, wide, 1))
        self.body = nn.Sequential(layers)
        self.head = output_layer(8 * width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(channels_last(x)).mean((2, 3)))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, 1), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([_conv(inputs, width, 1, stride), nn.BatchNorm2d(width)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def _conv(inputs: int, width: int, size: int, stride: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, width, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv
