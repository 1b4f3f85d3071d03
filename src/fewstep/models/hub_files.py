"""The files of a published model, from the Hugging Face hub or from a folder. Pickles are never read."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fewstep.errors import FewstepError, missing_extra

CONFIG, _WEIGHTS, _SHARDS = "config.json", "model.safetensors", "model.safetensors.index.json"


class MissingFileError(FewstepError):
    """The model lacks a file, or the hub cannot be asked for it."""


def is_hub_name(name: str) -> bool:
    """Whether this looks like facebook/dinov2-small, optionally with @ and a branch, a tag or a commit."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", name) is not None


@contextlib.contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except FewstepError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        safetensors.SafetensorError,
    ) as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:120]}"
        raise FewstepError(
            f"The files of {name} are damaged or do not fit each other ({cause}). Fetch them again."
        ) from None


def read_weights(name: str, folder: str = "") -> dict[str, Tensor]:
    """Read the weights from one file, or from the shards that an index lists."""
    try:
        return safetensors.torch.load_file(find_file(name, folder + _WEIGHTS))
    except FewstepError as absent:
        try:
            shards = sorted(set(read_json(name, folder + _SHARDS)["weight_map"].values()))
        except FewstepError:
            raise absent from None
    if any(Path(shard).name != shard for shard in shards):
        raise ValueError(f"{_SHARDS} names a file in another folder")
    files = [find_file(name, folder + shard) for shard in shards]
    return {key: tensor for file in files for key, tensor in safetensors.torch.load_file(file).items()}


def read_json(name: str, file: str) -> dict[str, Any]:
    return dict(json.loads(find_file(name, file).read_bytes()))


def find_file(name: str, file: str) -> Path:
    needed = f"a folder with {CONFIG}, {_WEIGHTS} or its shards, and the model's other files"
    if Path(name).is_dir():
        if not (Path(name) / file).is_file():
            raise MissingFileError(f"{name} has no {file}. Give {needed}; pickles are not read.")
        return Path(name) / file
    if not is_hub_name(name):
        raise FewstepError(f"{name} is not a folder, or a hub name such as facebook/dinov2-small.")
    with missing_extra("pretrained", f"There is no folder {name}, and fetching it from the hub"):
        import huggingface_hub
        from huggingface_hub import errors
    repository, _, revision = name.partition("@")
    pinned: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, **pinned))
    except errors.GatedRepoError as error:
        raise FewstepError(
            f"{repository} is a gated model. Ask for access on its page, and set HF_TOKEN. The hub says: "
            f"{' '.join(str(error).split())}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FewstepError(f"{repository} has no revision {revision}. Give a branch, a tag or a commit.") from error
    except Exception as error:  # the client and its HTTP library raise many different errors
        raise (MissingFileError if isinstance(error, errors.EntryNotFoundError) else FewstepError)(
            f"There is no folder {name}, and its {file} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the connection, or give {needed}."
        ) from error
