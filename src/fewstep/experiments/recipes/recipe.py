"""A named configuration, and helpers for writing what it changes for each method."""

from dataclasses import dataclass
from typing import Any

from fewstep.experiments.config import FIELDS
from fewstep.experiments.methods import MAML_FAMILY, METHODS, Method

Settings = dict[str, Any]
Defaults = dict[str, Settings]  # by method. One that is absent takes the recipe as it is
OWN_RULE = "own rule"


@dataclass(frozen=True)
class Recipe:
    summary: str
    settings: Settings
    methods: Defaults
    published: bool = False

    def base(self) -> Settings:
        """Every setting, before a method's own."""
        return {name: field.default for name, field in FIELDS.items()} | self.settings

    def for_method(self, method: Method) -> Settings:
        """What the recipe changes for a method. A user's own rule is treated as GAP is, unless it has an entry."""
        own = self.methods.get(OWN_RULE, self.methods.get("gap")) if method.is_users else self.methods.get(method.name)
        return dict(method.defaults) | (own or {})


def heads(shared: Settings, protonet: Settings, ridge: Settings, svm: Settings) -> Defaults:
    shared = {"normalization": "running", **shared}
    return {
        "protonet": shared | protonet,
        "ridge": shared | ridge,
        "ridge-mixture": shared | ridge,
        "svm": shared | svm,
    }


def classical(shared: Settings, fc: float, hv: float) -> Defaults:
    shared = {"normalization": "running", "batch_size": 1, "train_shots": 1, "queries": 1, **shared}
    return {
        "classical": shared,
        "classical-fc": shared | {"coefficient": fc},
        "classical-hv": shared | {"coefficient": hv},
    }


def reptile(shared: Settings, wc: float) -> Defaults:
    shared = {"optimizer": "sgd", "lr": 1.0, "schedule": "linear", "decay_every": 1, "clip": 0.0, **shared}
    shared["inner_batch"] = 10
    return {"reptile": shared, "reptile-wc": shared | {"coefficient": wc}}


def starting_from(head: str, settings: Settings) -> Defaults:
    return {name: settings for name in MAML_FAMILY if METHODS[name].head == head}


def merged(*layers: Defaults) -> Defaults:
    """Later layers win."""
    names = dict.fromkeys(name for layer in layers for name in layer)
    return {name: {k: v for layer in layers for k, v in layer.get(name, {}).items()} for name in names}
