"""A checkpoint is one safetensors file with JSON in its header, so it is replaced in one step and runs no code."""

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

FORMAT_VERSION = 1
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
    header = json.dumps({"format_version": FORMAT_VERSION, **state})
    return safetensors.torch.save(flat, {"fewstep": header})


def load(path: Path) -> Checkpoint:
    tensors: dict[str, dict[str, Tensor]] = {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = json.loads((file.metadata() or {})["fewstep"])
            for key in file.keys():  # noqa: SIM118 - not a dict
                group, _, name = key.partition("/")
                tensors.setdefault(group, {})[name] = file.get_tensor(key).clone()
        version = state["format_version"]
    except FileNotFoundError:
        raise FewstepError(f"There is no checkpoint at {path}.") from None
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FewstepError(f"{path} is damaged or is not a fewstep checkpoint ({error}). Restore a copy.") from error
    check_version(path, version)
    return Checkpoint(path, tensors, state)


def load_weights(learner: nn.Module, checkpoint: str | os.PathLike[str]) -> None:
    """Load a checkpoint file, such as `out/best.safetensors`, into a learner built like the one that was saved."""
    load(Path(checkpoint)).load_into(learner)


def check_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise FewstepError(
            f"{path} has format version {version!r}, and this fewstep reads version {FORMAT_VERSION}. Upgrade fewstep."
        )


def finite_or_null(record: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(record, Mapping):
        return {key: finite_or_null(value) for key, value in record.items()}
    if isinstance(record, list):
        return list(map(finite_or_null, record))
    return None if isinstance(record, float) and not math.isfinite(record) else record
