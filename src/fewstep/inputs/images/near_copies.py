"""Grouping the images of a class that are near copies: frames of one video, bursts, crops and re-saved photos.

Only pixels are compared. A model's features are trained to bring a whole class together, so they would group the
images that the model finds easy, and the groups would differ from one model to the next.
"""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

THRESHOLD = 0.62  # on `_distance`, for a class of up to five images. benchmarks/trials.csv has the trials

_LEVELS = 16  # of each channel, in the colour histogram
_BLACK = 8  # added to pixel values before their logarithm, so that noise in shadows counts for little
_GRID = 8  # cells along each side of a layout
_CROPS = (15 / 16, 7 / 8, 25 / 32)  # of the side, each tried in nine places
_COLOUR_NOISE, _LAYOUT_NOISE = 0.1, 0.01  # smaller distances mean nothing, as between the colours of line drawings
_SAMPLE = 256  # images, for the typical distance between classes
_BLOCK = 256  # images that are compared with their class at a time


class _Descriptors(NamedTuple):
    """Unit vectors."""

    colours: Tensor  # (images, _LEVELS³): the square root of the colour histogram
    layouts: Tensor  # (views, images, 3 · _GRID²): the whole image and then its crops, less their mean brightness


def group_near_copies(
    thumbnails: Tensor, y: Tensor, threshold: float = THRESHOLD, typical: tuple[float, ...] = ()
) -> Tensor:
    """For each image, the row of the first image of its group.

    Two images of a class are linked if they are much closer than images of different classes typically are, and a
    group is all that a chain of links joins. A larger class has more pairs that are close by chance, and chains of
    those would join it all. Their share goes with about the eighth power of the threshold, which is lowered to match.

    Args:
        thumbnails: (images, 3, side, side), of bytes.
        y: (images,), with at least two classes unless `typical` is given.
        typical: the `typical_distances` of other images, to use in place of these images' own.
    """
    typical, groups = typical or typical_distances(thumbnails, y), torch.arange(len(y))
    for rows in _rows_by_class(y):
        limit = threshold * min(1, 5 / len(rows)) ** (1 / 8)
        described, group = _describe(thumbnails[rows]), rows.clone()
        for block in torch.arange(len(rows)).split(_BLOCK):
            for row, linked in zip(block, _distance(described, block, typical) < limit, strict=True):
                linked[row] = True
                joined = group[linked].unique()
                group[torch.isin(group, joined)] = joined[0]
        groups[rows] = group
    return groups


def _distance(described: _Descriptors, rows: Tensor, typical: tuple[float, ...]) -> Tensor:
    """A geometric mean in which colour counts twice. It is about 1 between images of different classes."""
    colour, layout = _distances(described, rows)
    return ((colour / typical[0]).square() * layout / typical[1]) ** (1 / 3)


def typical_distances(thumbnails: Tensor, y: Tensor) -> tuple[float, ...]:
    """The medians between classes, in colour and in layout. They are small where every photo has the same setting."""
    classes = _rows_by_class(y)
    each = max(1, _SAMPLE // len(classes))
    sample = torch.cat([rows[:: math.ceil(len(rows) / each)] for rows in classes[:_SAMPLE]])
    colour, layout = _distances(_describe(thumbnails[sample]), torch.arange(len(sample)))
    between = y[sample, None] != y[sample]
    return colour[between].median().item(), layout.minimum(layout.T)[between].median().item()


def _rows_by_class(y: Tensor) -> tuple[Tensor, ...]:
    return y.argsort(stable=True).split(y.unique(return_counts=True)[1].tolist())


def _distances(described: _Descriptors, rows: Tensor) -> tuple[Tensor, Tensor]:
    """From `rows` to every image: Hellinger's distance between colours, and the least from a view to a whole layout."""
    colours, layouts = described
    colour = torch.cdist(colours[rows], colours) / math.sqrt(2)
    layout = torch.full_like(colour, math.inf)
    for view in layouts:
        layout = layout.minimum(torch.cdist(view[rows], layouts[0]))
    return colour + _COLOUR_NOISE, layout + _LAYOUT_NOISE


def _describe(thumbnails: Tensor) -> _Descriptors:
    blocks = thumbnails.split(_BLOCK)
    colours = torch.cat([_colours(block.float()) for block in blocks])
    return _Descriptors(colours, torch.cat([_layouts(block.float()) for block in blocks], 1))


def _colours(images: Tensor) -> Tensor:
    """Levels are even in the logarithm, and each pixel is shared among the eight bins around it."""
    level = (_LEVELS - 1) * (images.flatten(2) / _BLACK).log1p() / math.log1p(255 / _BLACK)
    lower = level.floor().clamp_max(_LEVELS - 2)
    counts = torch.zeros(len(images), _LEVELS**3)
    for corner in itertools.product((0, 1), repeat=3):
        near = lower + torch.tensor(corner)[:, None]
        red, green, blue = near.long().unbind(1)
        shares = (1 - (level - near).abs()).clamp_min(0).prod(1)
        counts.scatter_add_(1, (red * _LEVELS + green) * _LEVELS + blue, shares)
    return (counts / level.shape[2]).sqrt()


def _layouts(images: Tensor) -> Tensor:
    side, views = images.shape[-1], [images]
    for size in (round(share * side) for share in _CROPS):
        starts = (0, (side - size) // 2, side - size)
        views += [images[..., top : top + size, left : left + size] for top in starts for left in starts]
    cells = torch.stack([F.adaptive_avg_pool2d(view, _GRID).flatten(1) for view in views])
    return F.normalize(cells - cells.mean(2, keepdim=True), dim=2, eps=1.0)  # a blank image stays near zero
