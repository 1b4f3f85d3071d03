"""Images of 16 bits or of floats, brought to 8 bits.

Each type has one range. An image is never stretched to its own values, since that would make dark and bright images
alike. One that does not fit the range, or would come out nearly black, is refused.
"""

import numpy as np
from PIL import Image

from fewstep.errors import FewstepError

_NEARLY_BLACK = 16  # of 256 levels. Twelve bits in a file of 16 stay below it
_BITS_PER_SAMPLE = 258  # a tag of TIFF


def to_bytes(image: Image.Image) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise FewstepError("it has values that are NaN or infinite, and all must be from 0 to 1")
    if image.mode == "F":
        white, expected = (1 if high <= 1 else 255), "floats must span 0 to 1, or 0 to 255"
    else:
        white = 4095 if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,) else 65535
        expected = f"whole numbers of over 8 bits must span 0 to {white:,}"
    if low < 0 or high > white or (white > 1 and 0 < high < (white + 1) * _NEARLY_BLACK / 256):
        raise FewstepError(f"its values run from {low:g} to {high:g}, and {expected}, so it needs rescaling")
    if image.mode == "F":
        return (image.point(lambda value: value * 255 + 0.5) if white == 1 else image).convert("L")
    levels = (np.arange(white + 1) / (white / 255)).round().astype(np.uint8)
    return Image.fromarray(levels[values])


def check_deep_colour(image: Image.Image) -> None:
    """Call it before the image is loaded. Pillow keeps only the upper byte of 16-bit colour."""
    tiles = getattr(image, "tile", None)
    if tiles and image.mode in ("RGB", "RGBA") and any(f";16{order}" in str(tiles[0][3]) for order in "BLN"):
        high = max(np.asarray(image.getchannel(band)).max() for band in "RGB")
        if high < _NEARLY_BLACK:
            raise FewstepError(
                f"its values stay below {256 * (int(high) + 1)}, and whole numbers of over 8 bits must span 0 to "
                "65,535, so it needs rescaling"
            )
