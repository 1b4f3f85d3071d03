"""Named configurations, and recipe files."""

import dataclasses
import logging
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewstep.data import cifar, omniglot
from fewstep.errors import FewstepError, check_choice
from fewstep.workflows import method_defaults
from fewstep.workflows.config import Config

log = logging.getLogger("fewstep")

MAX_RECIPE_BYTES = 100_000


@dataclass(frozen=True)
class Recipe:
    summary: str
    config: Config
    methods: method_defaults.Defaults


_SINUSOID = Config(
    queries=50, iterations=6000, lr=3e-3, preconditioner_lr=3e-3, clip=1.0, schedule="cosine", validate_every=1500
)

_OMNIGLOT = Config(
    dataset="omniglot",
    invert=True,
    rotations=True,
    shots=1,
    queries=5,
    test_queries=5,
    backbone="conv4",
    width=32,
    steps=1,
    test_steps=4,
    inner_lr=0.2,
    iterations=14_000,
    lr=2e-3,
    preconditioner_lr=1e-2,
    clip=10.0,
    schedule="cosine",
    validate_every=2000,
    test_episodes=1000,
)

_IMAGES = dataclasses.replace(
    _OMNIGLOT,
    dataset="images",
    image_size=32,
    channels=3,
    invert=False,
    rotations=False,
    iterations=3000,
    validate_every=500,
    test_episodes=600,
)

_CIFAR_FS = Config(
    dataset="cifar-fs",
    image_size=32,
    channels=3,
    flips=True,
    crop=4,
    jitter=0.4,
    shots=1,
    queries=5,
    test_queries=15,
    backbone="r2d2",
    width=16,
    steps=1,
    test_steps=4,
    inner_lr=0.01,
    iterations=3000,
    lr=2e-3,
    preconditioner_lr=1e-2,
    clip=10.0,
    schedule="cosine",
    validate_every=500,
    validation_episodes=100,
)


def _sinusoid_paper(shots: int, preconditioner_lr: float) -> Recipe:
    # The paper gives no number of queries. As many as shots is the convention of MAML's own experiment.
    config = Config(shots=shots, queries=shots, preconditioner_lr=preconditioner_lr)
    return Recipe(f"The GAP paper's {shots}-shot sinusoid", config, method_defaults.SINUSOID)


def _imagenet_paper(name: str, shots: int, **settings: Any) -> Recipe:
    config = Config(
        dataset="images",
        image_size=84,
        channels=3,
        flips=True,
        shots=shots,
        queries=15,
        test_queries=15,
        backbone="conv4",
        width=128,
        normalization="transductive",
        gradient="detached",
        batch_size=4 if shots == 1 else 2,
        lr=1e-4,
        preconditioner_lr=3e-3 if shots == 1 else 1e-4,
        validate_every=2000,
        **settings,
    )
    methods = method_defaults.imagenet(train_shots=15 if name == "mini-ImageNet" else 10)
    return Recipe(f"The GAP paper's {shots}-shot {name}; needs --data and a GPU", config, methods)


_TIERED = {"schedule": "cosine", "decay_every": 500}

RECIPES = {
    "sinusoid": Recipe("10-shot regression of waves; the default, no download", _SINUSOID, method_defaults.SINUSOID),
    "omniglot": Recipe("5-way 1-shot handwritten characters", _OMNIGLOT, method_defaults.OMNIGLOT),
    "cifar-fs": Recipe("5-way 1-shot on CIFAR-100, with a net sized for a CPU", _CIFAR_FS, method_defaults.CIFAR),
    "fc100": Recipe(
        "The same, with held-out classes from other superclasses",
        dataclasses.replace(_CIFAR_FS, dataset="fc100"),
        method_defaults.CIFAR,
    ),
    "images": Recipe("5-way 1-shot on your class folders, at 32 px; needs --data", _IMAGES, method_defaults.IMAGES),
    "sinusoid-paper-5shot": _sinusoid_paper(5, 1e-3),
    "sinusoid-paper-10shot": _sinusoid_paper(10, 1e-3),
    "sinusoid-paper-20shot": _sinusoid_paper(20, 1e-4),
    "mini-imagenet-paper-1shot": _imagenet_paper("mini-ImageNet", 1, iterations=80_000),
    "mini-imagenet-paper-5shot": _imagenet_paper("mini-ImageNet", 5, iterations=80_000),
    "tiered-imagenet-paper-1shot": _imagenet_paper("tiered-ImageNet", 1, iterations=130_000, **_TIERED),
    "tiered-imagenet-paper-5shot": _imagenet_paper("tiered-ImageNet", 5, iterations=200_000, **_TIERED),
}


def resolve(recipe: str | None, flags: Mapping[str, Any], quiet: bool = False) -> Config:
    """The configuration for a recipe's name or a TOML file, with the method's defaults and then the flags over it."""
    changes = dict(flags)
    if recipe is not None and recipe.lower() not in RECIPES and (Path(recipe).suffix or Path(recipe).is_file()):
        recipe, from_file = _read(Path(recipe))
        changes = from_file | changes
    name = _default(changes) if recipe is None else str(recipe).lower()
    check_choice("recipe", name, RECIPES)
    if recipe is None and changes.get("data") and "dataset" not in changes and not quiet:
        log.info("Using the recipe %s, which suits this data.", name)
    chosen = RECIPES[name]
    method = Config(dataset="images").updated({"method": changes.get("method", chosen.config.method)}).method
    config = chosen.config.updated(chosen.methods.get(method, {}) | changes)
    if config.dataset == "sinusoid" and (config.data or "ways" in flags or config.ways != _SINUSOID.ways):
        raise FewstepError("Sinusoids take neither --data nor --ways. For images, use the recipe omniglot or images.")
    return dataclasses.replace(config, data=str(Path(config.data).expanduser().absolute())) if config.data else config


def _default(changes: Mapping[str, Any]) -> str:
    if "dataset" in changes:
        return str(changes["dataset"]).lower()
    if not changes.get("data"):
        return "sinusoid"
    path = Path(str(changes["data"])).expanduser()
    return "omniglot" if omniglot.find(path) else cifar.find(path) or "images"


def _read(path: Path) -> tuple[str | None, dict[str, Any]]:
    """The recipe that a file starts from, if it names one, and its settings."""
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise FewstepError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe. Data goes in --data.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FewstepError(f'{path} is not TOML in UTF-8: {error}. A line reads like: method = "gap"') from None
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise FewstepError(f"{path} gives a setting twice, in two spellings. Keep one.")
    if isinstance(data := settings.get("data"), str) and data:
        settings["data"] = str(path.parent / Path(data).expanduser())
    return settings.pop("recipe", None), settings
