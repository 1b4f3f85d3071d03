"""Compare fewstep's pixels and features with those of transformers' own image processor and model.

python benchmarks/preprocessing.py facebook/dinov2-small microsoft/resnet-50 [--photos FOLDER]
"""

import argparse
from pathlib import Path

import matplotlib
import sklearn
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import fewstep
from fewstep.data.images.decoding import decode
from fewstep.data.images.sources import list_images, on_disk
from fewstep.models.hub import own_image_size


def sample_photos() -> list[Path]:
    """Two landscapes and a portrait that scikit-learn and matplotlib install."""
    landscapes = sorted((Path(sklearn.__file__).parent / "datasets" / "images").glob("*.jpg"))
    return [*landscapes, Path(matplotlib.get_data_path()) / "sample_data" / "grace_hopper.jpg"]


@torch.no_grad()
def compare(name: str, photos: list[Path]) -> tuple[float, float]:
    """The largest difference in a normalised pixel, and in a feature once each image's features have the norm 1."""
    size = own_image_size(name)
    ours = fewstep.models.pretrained(name, image_size=size)
    x = torch.stack([torch.tensor(decode(on_disk(str(photo), ()), size, 3, ours.resize)) for photo in photos]) / 255
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    pixels = processor([Image.open(photo).convert("RGB") for photo in photos], return_tensors="pt").pixel_values
    maps = transformers.AutoModel.from_pretrained(name).eval()(pixels).last_hidden_state
    features = F.normalize(maps[:, 0] if maps.ndim == 3 else maps.mean((2, 3)))
    return ((x - ours.mean) / ours.std - pixels).abs().max().item(), (
        F.normalize(ours(x)) - features
    ).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="+")
    parser.add_argument("--photos", type=Path, help="a folder of photos, of which the first 16 are used")
    arguments = parser.parse_args()
    photos = (
        [Path(file.location) for file in list_images(arguments.photos)[:16]] if arguments.photos else sample_photos()
    )
    transformers.logging.set_verbosity_error()
    print(f"{len(photos)} photos, transformers {transformers.__version__}")
    for name in arguments.backbones:
        pixels, features = compare(name, photos)
        print(f"{name}: pixels differ by at most {pixels:.1e}, features by {features:.1e}")


if __name__ == "__main__":
    main()
