"""Omniglot (Lake et al. 2015), split as by Vinyals et al. (2016)."""

from pathlib import Path

from fewstep.data.benchmarks.published import fetch, published_split
from fewstep.data.images.sources import ImageFile, by_folder, list_images
from fewstep.data.stream import Split
from fewstep.errors import FewstepError
from fewstep.files import cache_folder

ADDRESS = "https://github.com/brendenlake/omniglot/raw/master/python/"
CHECKSUMS = {
    "images_background": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation": "6b91aef0f799c5bb55b94e3f2daec811",
}


def vinyals_split() -> dict[Split, list[str]]:
    return published_split("omniglot")


def find(path: Path) -> Path | None:
    """Return the folder with Omniglot's two halves, if `path` is that folder, its parent, or one of the halves."""
    if path.stem in CHECKSUMS and path.exists():
        return path.parent
    folders = [path, *sorted(child for child in path.iterdir() if child.is_dir())] if path.is_dir() else []
    return next((folder for folder in folders if any(_half(folder, half) for half in CHECKSUMS)), None)


def list_characters(folder: Path) -> dict[str, list[ImageFile]]:
    """Return the files of each class, which is named "alphabet/character"."""
    characters: dict[str, list[ImageFile]] = {}
    for half in CHECKSUMS:
        source = _half(folder, half)
        if source is None:
            raise FewstepError(f"{folder} holds only half of Omniglot. Put {ADDRESS}{half}.zip there too.")
        characters |= {"/".join(parts[-2:]): files for parts, files in by_folder(list_images(source)).items()}
    missing = [name for names in vinyals_split().values() for name in names if name not in characters]
    if missing:
        raise FewstepError(
            f"The Omniglot in {folder} lacks {len(missing)} of its 1,623 characters, such as {missing[0]}. "
            f"Replace it with {' and '.join(f'{half}.zip' for half in CHECKSUMS)} from {ADDRESS}"
        )
    return characters


def download() -> Path:
    """Fetch both zips unless they are cached, check them, and return their folder."""
    folder = cache_folder() / "omniglot"
    for half, checksum in CHECKSUMS.items():
        fetch(ADDRESS, f"{half}.zip", checksum, folder, "images_background.zip and images_evaluation.zip")
    return folder


def _half(folder: Path, half: str) -> Path | None:
    return next((path for path in (folder / half, folder / f"{half}.zip") if path.exists()), None)
