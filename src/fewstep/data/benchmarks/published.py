"""The benchmarks' published splits, and checked downloads."""

from importlib import resources
from pathlib import Path

from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, advice


def published_split(benchmark: str) -> dict[Split, list[str]]:
    folder = resources.files("fewstep.data") / "splits"
    return {split: (folder / f"{benchmark}-{split}.txt").read_text("utf-8").split() for split in SPLITS}


def fetch(address: str, name: str, md5: str, folder: Path, wanted: str) -> None:
    """Download a file unless it is in `folder`, and check it. `wanted` names the files to fetch by hand instead."""
    import pooch  # it brings an HTTP stack that nothing else needs

    try:
        pooch.retrieve(address + name, f"md5:{md5}", name, folder)
    except (OSError, ValueError) as error:
        cause = "what arrived has the wrong checksum" if type(error) is ValueError else type(error).__name__
        raise FewstepError(
            f"Could not download {address}{name} ({cause}). Put {wanted} in {folder}, "
            f"or in any folder that you then give with {advice('--data', '`data` or `path`')}."
        ) from error
