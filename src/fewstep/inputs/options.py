"""The settings that every kind of input has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewstep.models.blueprint import BUILT_IN
from fewstep.settings import setting


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data"""

    dataset: str = setting("sinusoid", "the kind of data, if it is not what --data appears to be")
    data: str = setting("", "class folders, a zip, a manifest, a table, or a benchmark's files", placeholder="PATH")
    target: str = setting("", "a table's column to predict, or a manifest's column of labels", placeholder="COLUMN")
    split_seed: int = setting(0, "assigns classes to the splits, where the data has no split of its own", 0, 2**63 - 1)


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Tasks"""

    ways: int = setting(5, "classes in a task", 2, 10_000)
    shots: int = setting(10, "examples to adapt to: of each class, or of each sinusoid or --task", 1, 10_000)
    queries: int = setting(10, "examples to predict in training, counted as --shots is", 1, 10_000)
    test_queries: int = setting(100, "examples to predict in validation and testing", 1, 10_000)
    train_ways: int = setting(0, "classes in a training task or a classical batch; 0 for --ways", 0, 10_000)
    train_shots: int = setting(0, "examples to adapt to in training; 0 for --shots", 0, 10_000)
    uneven: bool = setting(False, "a class with too few examples for its queries repeats them")


@dataclass(frozen=True, kw_only=True)
class BackboneSettings:
    """Network"""

    backbone: str = setting("mlp", f"{', '.join(BUILT_IN)}, or a pretrained model's hub name or folder")
    init: str = setting("", "a run, or timm/resnet18.a1_in1k, whose weights a built-in backbone starts from")
    blocks: int = setting(0, "how many of a pretrained backbone's last blocks train; the rest are frozen", 0, 1000)
    width: int = setting(40, "hidden units, or channels in the first block", 1, 8192)
    depth: int = setting(2, "hidden layers of the mlp", 1, 100)

    @property
    def pretrained(self) -> bool:
        return self.backbone not in BUILT_IN


def is_pretrained(backbone: str) -> bool:
    """Whether a backbone is given as a hub name or an absolute path. Both have a slash."""
    return "/" in backbone or "\\" in backbone


def pretrained_variant(settings: Mapping[str, Any]) -> str:
    """The recipe's variant for a pretrained backbone. It has adapters, unless the settings ask for whole blocks."""
    whole = settings.get("blocks") or settings.get("adapted") or settings.get("rank") == 0
    return "pretrained blocks" if whole else "pretrained"
