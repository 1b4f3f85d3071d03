"""Reading and writing checkpoints.

A checkpoint is a safetensors file with JSON in its header, so it is replaced in one step and runs no code. Its header
may refer to a second file beside it, which holds the learner's frozen parameters.
"""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fewstep.errors import FewstepError

FORMAT_VERSION = 2
LATEST = "latest.safetensors"
BEST = "best.safetensors"
METRICS = "metrics.jsonl"
FROZEN_KEY = "frozen_weights"  # in a header: the checksum of the second file, and the names to take from it


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file."""

    path: Path
    tensors: dict[str, dict[str, Tensor]]  # by group: "learner", and in the latest one "optimizer" and "random"
    state: dict[str, Any]

    def load_into(self, learner: nn.Module) -> None:
        """Copy the weights into a learner, after checking that they fit."""
        self.check_fits(learner)
        learner.load_state_dict(self.tensors.get("learner", {}))

    def check_fits(self, learner: nn.Module) -> None:
        """Refuse a learner whose tensors have other names or shapes than the saved ones."""
        saved, own = self.tensors.get("learner", {}), learner.state_dict()
        for name in sorted(saved.keys() | own.keys()):
            theirs, ours = (tuple(side[name].shape) if name in side else "absent" for side in (saved, own))
            if theirs != ours:
                raise FewstepError(
                    f"{self.path} is of another learner: {name} is {theirs} there and {ours} here. "
                    "Build the learner as it was built there, or use another checkpoint or folder."
                )


def encode(tensors: Mapping[str, Mapping[str, Tensor]], state: Mapping[str, Any]) -> bytes:
    """Return the contents of a file that holds these groups of tensors and JSON values."""
    return encode_with_checksum(tensors, state)[0]


def encode_with_checksum(tensors: Mapping[str, Mapping[str, Tensor]], state: Mapping[str, Any]) -> tuple[bytes, str]:
    flat = {  # copies, because safetensors refuses tied tensors
        f"{group}/{name}": tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for group, members in tensors.items()
        for name, tensor in members.items()
    }
    header = {**state, "format_version": FORMAT_VERSION}
    sha256 = checksum(flat, header)
    return safetensors.torch.save(flat, {"fewstep": json.dumps({"sha256": sha256, **header})}), sha256


def frozen_file(sha256: str) -> str:
    """The name of the file of frozen weights that has this checksum."""
    return f"frozen-{int(sha256[:12], 16):012x}.safetensors"


def load(path: str | os.PathLike[str], *, frozen: bool = True) -> Checkpoint:
    """Read and verify a checkpoint. With `frozen=False`, weights that it keeps in a second file are left out."""
    saved, _ = _read(Path(path))
    if frozen and FROZEN_KEY in saved.state:
        saved.tensors.setdefault("learner", {}).update(_read_frozen(saved.path, saved.state[FROZEN_KEY]))
    return saved


def _read_frozen(checkpoint: Path, reference: Any) -> dict[str, Tensor]:
    try:
        name = frozen_file(reference["sha256"])
        places = [checkpoint.with_name(name), checkpoint.resolve().with_name(name)]  # it may be a link
        if (path := next(filter(Path.exists, places), None)) is not None:
            saved, sha256 = _read(path)
            if sha256 != reference["sha256"]:
                raise FewstepError(f"{path} is not the file that {checkpoint.name} was saved with. Restore a copy.")
            return {name: saved.tensors["learner"][name] for name in reference["names"]}
    except FewstepError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise FewstepError(f"{checkpoint} is damaged ({error}). Restore a copy.") from error
    raise FewstepError(
        f"{places[0]} is missing, and it holds the frozen weights of {checkpoint.name}. "
        "Copy it from the folder that training wrote, and keep the two files together."
    )


def _read(path: Path) -> tuple[Checkpoint, str | None]:
    """Return one file's contents, and its checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = json.loads((file.metadata() or {})["fewstep"])
            flat = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 - not a dict
        version = state["format_version"]
    except FileNotFoundError:
        raise FewstepError(f"There is no checkpoint at {path}.") from None
    except PermissionError as error:
        raise FewstepError(f"Cannot read {path}: permission denied. Check its permissions.") from error
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise FewstepError(f"{path} is damaged or is not a fewstep checkpoint ({error}). Restore a copy.") from error
    check_version(path, version)
    sha256 = state.pop("sha256", None)
    if version == 1 and sha256 is None:
        if _ends_in_zeros(path):
            raise FewstepError(f"{path} is damaged (its second half is zeros). Restore a copy.")
    elif sha256 != checksum(flat, state):
        raise FewstepError(f"{path} is damaged (its contents do not match its checksum). Restore a copy.")
    tensors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in flat.items():
        group, _, name = key.partition("/")
        tensors.setdefault(group, {})[name] = tensor
    return Checkpoint(path, tensors, state), sha256


def checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> str:
    """SHA-256 of the header, and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        if tensor.numel():
            digest.update(tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _ends_in_zeros(path: Path) -> bool:
    """Whether the file looks like an interrupted copy. Version 1 has no checksum, so no other damage shows."""
    with path.open("rb") as file:
        file.seek(-(path.stat().st_size // 2), os.SEEK_END)
        return not any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b""))


def load_weights(learner: nn.Module, checkpoint: str | os.PathLike[str]) -> None:
    """Load a checkpoint file, such as `out/best.safetensors`, into a learner built like the one that was saved.

    A checkpoint of a learner with 1 MiB or more of frozen parameters needs the `frozen-….safetensors` file beside it.
    """
    load(checkpoint).load_into(learner)


def check_version(path: Path, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise FewstepError(
            f"{path} has format version {version!r}, and this fewstep reads up to {FORMAT_VERSION}. Upgrade fewstep."
        )


def finite_or_null(record: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(record, Mapping):
        return {key: finite_or_null(value) for key, value in record.items()}
    if isinstance(record, list):
        return list(map(finite_or_null, record))
    return None if isinstance(record, float) and not math.isfinite(record) else record
