"""tiered-ImageNet (Ren et al. 2018). Its images take 16 GB, so neither form is ever loaded whole."""

import math
import pickletools
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fewstep.data.benchmarks import contents
from fewstep.data.benchmarks.contents import Contents, Packed, wrong_contents
from fewstep.data.benchmarks.pickles import DOWNLOAD_AGAIN, text
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError

MAX_NAME_BYTES = 2**22
_PNG = b"\x89PNG\r\n\x1a\n"


def class_name(split: Split, name: str) -> str:
    """Qualify a class name by its split, since a name such as "crane" means different classes in two splits."""
    return f"tiered-imagenet/{split}/{name}"


def read_synsets(folder: Path, split: Split) -> dict[str, str]:
    """Read each class's synset from the two lists in the authors' archive. Ambiguous names are skipped."""
    files = [folder / "class_names.txt", folder / "synsets.txt"]
    if not all(file.is_file() for file in files):
        return {}
    if large := [file for file in files if file.stat().st_size > MAX_NAME_BYTES]:
        raise wrong_contents(large[0], f"at most {MAX_NAME_BYTES >> 20} MiB", "more")
    names, synsets = ([line.strip() for line in file.read_text("latin1").strip().splitlines()] for file in files)
    if len(names) != len(synsets):
        raise wrong_contents(files[1], f"{len(names):,} lines, as {files[0].name} does", f"{len(synsets):,}")
    counts = Counter(names)
    return {class_name(split, name): synset for name, synset in zip(names, synsets, strict=True) if counts[name] == 1}


def read(folder: Path, wanted: Collection[Split]) -> Contents:
    forms = {split: [folder / f"{split}_images_png.pkl", folder / f"{split}_images.npz"] for split in SPLITS}
    usual = 1 if any(arrays.is_file() for _, arrays in forms.values()) else 0  # the form to ask for if one is missing
    files = {split: next(filter(Path.is_file, each), each[usual]) for split, each in forms.items()}
    return contents.by_split("tiered-ImageNet", files, wanted, _read_split)


def _read_split(file: Path, split: Split) -> Packed:
    labelling = contents.require(file.with_name(f"{split}_labels.pkl"), file)
    record = contents.pickled(labelling)
    key = next((key for key in ("label_specific", "labels") if key in record), None)
    if key is None:
        raise wrong_contents(labelling, "the key label_specific or labels", ", ".join(list(record)[:10]) or "none")
    numbers = contents.whole_numbers(record[key], labelling, key).tolist()
    given = record.get("label_specific_str")
    words = [text(word) for word in given if isinstance(word, str | bytes)] if isinstance(given, list) else []
    named = dict(enumerate(words)) if len(set(words)) == len(words) else {}
    names = {number: class_name(split, named.get(number, f"{number:03}")) for number in set(numbers)}
    labels = [names[number] for number in numbers]
    synsets = read_synsets(file.parent, split)
    if file.suffix != ".npz":
        return Packed(file, labels, partial(_read_pngs, file), synsets)
    step = -1 if key == "label_specific" else 1  # the authors' own arrays are in OpenCV's order: blue, green, red
    return Packed(file, labels, lambda: (x[..., ::step] if x.ndim == 3 else x for x in _read_arrays(file)), synsets)


def _read_pngs(file: Path) -> Iterator[bytes]:
    """Yield the PNGs in a pickle by scanning its opcodes, without unpickling anything."""
    try:
        with file.open("rb") as stream:
            for _, argument, _ in pickletools.genops(stream):
                value = argument.encode("latin1", "replace") if isinstance(argument, str) else argument
                if isinstance(value, bytes | bytearray) and value.startswith(_PNG):
                    yield bytes(value)
    except (ValueError, OverflowError, MemoryError) as error:
        raise FewstepError(f"{file} is not a whole pickle of PNG images. {DOWNLOAD_AGAIN}") from error


def _read_arrays(file: Path) -> Iterator[NDArray[np.uint8]]:
    try:
        with zipfile.ZipFile(file) as archive:
            if "images.npy" not in archive.namelist():
                raise wrong_contents(
                    file, "the array images", ", ".join(archive.namelist()[:10]).replace(".npy", "") or "none"
                )
            with archive.open("images.npy") as stream:
                first = np.lib.format.read_magic(stream) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, fortran, dtype = header(stream)
                contents.check_pixels("an array in Fortran order" if fortran else dtype, shape, file)
                for _ in range(shape[0]):
                    yield np.frombuffer(stream.read(math.prod(shape[1:])), np.uint8).reshape(shape[1:])
    except FewstepError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise FewstepError(f"{file} is not a whole .npz file. {DOWNLOAD_AGAIN}") from error
