"""One source of episodes: its classes, their split, and the groups that an episode keeps within."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from fewstep.data.decoding import decode
from fewstep.data.sources import ImageFile
from fewstep.data.stream import Split

Images = Sequence[ImageFile] | NDArray[np.uint8]  # files to decode, or (images, channels, size, size)


@dataclass(frozen=True)
class Source:
    """Without `groups`, an episode takes any classes of a split.

    Attributes:
        split: empty where the source has none of its own.
        groups: Omniglot's alphabets, or the leaves under each inner node of ImageNet's graph.
        whole_groups: an episode takes all the classes of its group, as far as they fit.
        invert: the files are dark on light, and Meta-Dataset has them light on dark.
    """

    classes: Mapping[str, Images]
    split: Mapping[Split, Sequence[str]] = field(default_factory=dict)
    groups: Sequence[Sequence[str]] = ()
    whole_groups: bool = False
    invert: bool = False

    def pixels(self, name: str, index: int, size: int, channels: int) -> NDArray[np.uint8]:
        image = self.classes[name][index]
        pixels = decode(image, size, channels, _bilinear) if isinstance(image, ImageFile) else np.array(image)
        return 255 - pixels if self.invert else pixels

    def fingerprint(self, name: str) -> str:
        """Of the class's size and its first image, since a source may be too large to read."""
        first = self.classes[name][0]
        contents = first.read() if isinstance(first, ImageFile) else first.tobytes()
        return hashlib.sha256(b"%d %b" % (len(self.classes[name]), contents)).hexdigest()[:16]


def _bilinear(image: Image.Image, size: int, channels: int) -> NDArray[np.uint8]:
    """As Meta-Dataset resizes: corner to corner, and without smoothing."""
    pixels = np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    x = torch.from_numpy(pixels).permute(2, 0, 1)
    if x.shape[1:] != (size, size):
        x = F.interpolate(x[None].float(), (size, size), mode="bilinear", align_corners=True)[0].round_().byte()
    return x.contiguous().numpy()
