"""A checkpoint is one safetensors file with JSON in its header, so it is replaced in one step and runs no code."""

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


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, dict[str, Tensor]]  # by group: "learner", and in the latest one "optimizer" and "random"
    state: dict[str, Any]

    def load_into(self, learner: nn.Module) -> None:
        saved, own = self.tensors.get("learner", {}), learner.state_dict()
        for name in sorted(saved.keys() | own.keys()):
            theirs, ours = (tuple(side[name].shape) if name in side else "absent" for side in (saved, own))
            if theirs != ours:
                raise FewstepError(
                    f"{self.path} is of another learner: {name} is {theirs} there and {ours} here. "
                    "Build the same learner, or choose another folder."
                )
        learner.load_state_dict(saved)


def encode(tensors: Mapping[str, Mapping[str, Tensor]], state: Mapping[str, Any]) -> bytes:
    flat = {  # copies, because safetensors refuses tied tensors
        f"{group}/{name}": tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for group, members in tensors.items()
        for name, tensor in members.items()
    }
    header = {**state, "format_version": FORMAT_VERSION}
    return safetensors.torch.save(flat, {"fewstep": json.dumps({"sha256": checksum(flat, header), **header})})


def load(path: Path) -> Checkpoint:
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
    if version == 1 and "sha256" not in state:
        if _ends_in_zeros(path):
            raise FewstepError(f"{path} is damaged (its second half is zeros). Restore a copy.")
    elif state.pop("sha256", None) != checksum(flat, state):
        raise FewstepError(f"{path} is damaged (its contents do not match its checksum). Restore a copy.")
    tensors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in flat.items():
        group, _, name = key.partition("/")
        tensors.setdefault(group, {})[name] = tensor
    return Checkpoint(path, tensors, state)


def checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> str:
    """SHA-256 of the header, and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        if tensor.numel():
            digest.update(tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _ends_in_zeros(path: Path) -> bool:
    """What an interrupted copy leaves. Version 1 has no checksum, so this is the only damage that shows in it."""
    with path.open("rb") as file:
        file.seek(-(path.stat().st_size // 2), os.SEEK_END)
        return not any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b""))


def load_weights(learner: nn.Module, checkpoint: str | os.PathLike[str]) -> None:
    """Load a checkpoint file, such as `out/best.safetensors`, into a learner built like the one that was saved."""
    load(Path(checkpoint)).load_into(learner)


def check_version(path: Path, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise FewstepError(
            f"{path} has format version {version!r}, and this fewstep reads up to {FORMAT_VERSION}. Upgrade fewstep."
        )


def finite_or_null(record: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(record, Mapping):
        return {key: finite_or_null(value) for key, value in record.items()}
    if isinstance(record, list):
        return list(map(finite_or_null, record))
    return None if isinstance(record, float) and not math.isfinite(record) else record
