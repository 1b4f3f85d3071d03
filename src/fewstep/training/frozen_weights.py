"""Writing a learner's frozen parameters once, to a file that the folder's checkpoints refer to."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fewstep.files import write_whole
from fewstep.training import checkpoints
from fewstep.training.checkpoints import FROZEN_KEY, Checkpoint

MIN_BYTES = 2**20  # less than this stays in the checkpoint, which is then a file that can be copied alone
SAMPLED_VALUES = 256


class FrozenWeights:
    """Tracks which frozen parameters still equal their saved copy. One that changes goes back into the checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sha256: str | None = None  # of the file
        self._versions: dict[str, Hashable] = {}  # of the parameters that equal the file's

    def reuse(self, latest: Checkpoint, learner: nn.Module) -> None:
        """Go on using the file that `latest` refers to, for the parameters that have the same values."""
        if (reference := latest.state.get(FROZEN_KEY)) is None:
            return
        frozen, saved = _frozen(learner.state_dict(keep_vars=True)), latest.tensors["learner"]
        self._versions = {
            name: _version(weight)
            for name in reference["names"]
            if (weight := frozen.get(name)) is not None
            and weight.dtype == saved[name].dtype
            and weight.cpu().equal(saved[name])
        }
        self._sha256 = reference["sha256"] if self._versions else None

    def split_off(self, learner: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors that a checkpoint must hold, and its header's reference to the rest.

        The first call writes the file.
        """
        tensors = learner.state_dict(keep_vars=True)
        frozen = _frozen(tensors)
        versions = {name: _version(weight) for name, weight in frozen.items()}
        if self._sha256 is None or not (self._folder / checkpoints.frozen_file(self._sha256)).exists():
            if sum(weight.nbytes for weight in frozen.values()) < MIN_BYTES:
                return tensors, {}
            contents, sha256 = checkpoints.encode_with_checksum({"learner": frozen}, {})
            write_whole(self._folder / checkpoints.frozen_file(sha256), contents)
            self._sha256, self._versions = sha256, versions
        self._versions = {name: version for name, version in self._versions.items() if versions.get(name) == version}
        rest = {name: tensor for name, tensor in tensors.items() if name not in self._versions}
        return rest, {FROZEN_KEY: {"sha256": self._sha256, "names": list(self._versions)}} if self._versions else {}


def _frozen(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t for name, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad}


def _version(weight: Tensor) -> Hashable:
    """A value that changes when the tensor is written to, at a cost that does not depend on its size.

    PyTorch does not count writes through `.data`, which is how a moving average is often kept, so some values are read.
    """
    flat = weight.detach().permute(weight.dim_order()).reshape(-1)
    sample = checkpoints.checksum({"": flat[:: len(flat) // SAMPLED_VALUES | 1].cpu()}, {})
    writes = 0 if weight.is_inference() else weight._version  # noqa: SLF001
    return weight.data_ptr(), weight.shape, writes, sample
