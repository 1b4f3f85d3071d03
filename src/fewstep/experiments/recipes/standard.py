"""The recipes for everyday use, sized for a CPU."""

from dataclasses import replace
from typing import Any

from fewstep.experiments.recipes import method_defaults
from fewstep.experiments.recipes.recipe import Recipe
from fewstep.models.hub import DEFAULT_BACKBONE, IMAGE_SIZE
from fewstep.models.sentence_hub import DEFAULT_ENCODER

_SINUSOID = {
    "queries": 50,
    "iterations": 6000,
    "lr": 3e-3,
    "preconditioner_lr": 3e-3,
    "clip": 1.0,
    "schedule": "cosine",
    "validate_every": 1500,
}

_SINUSOID_BEST = {
    "method": "ridge-mixture",
    "queries": 20,
    "width": 64,
    "depth": 3,
    "ridge_penalty": 0.1,
    "iterations": 20_000,
    "batch_size": 32,
    "lr": 3e-3,
    "clip": 1.0,
    "schedule": "cosine",
    "validate_every": 5000,
    "validation_episodes": 1000,
    "test_episodes": 3000,
}

_OMNIGLOT = {
    "dataset": "omniglot",
    "invert": True,
    "rotations": True,
    "shots": 1,
    "queries": 5,
    "test_queries": 5,
    "backbone": "conv4",
    "width": 32,
    "steps": 1,
    "test_steps": 4,
    "inner_lr": 0.2,
    "iterations": 14_000,
    "lr": 2e-3,
    "preconditioner_lr": 1e-2,
    "clip": 10.0,
    "schedule": "cosine",
    "validate_every": 2000,
    "test_episodes": 1000,
}

_IMAGES = dict(
    _OMNIGLOT,
    dataset="images",
    method="ridge",
    image_size=32,
    channels=3,
    invert=False,
    rotations=False,
    iterations=3000,
    validate_every=500,
    test_episodes=600,
)

_CIFAR_FS = {
    "dataset": "cifar-fs",
    "method": "classical-fc",
    "image_size": 32,
    "channels": 3,
    "flips": True,
    "crop": 4,
    "jitter": 0.4,
    "shots": 1,
    "queries": 5,
    "test_queries": 15,
    "backbone": "conv4-pooled",
    "width": 48,
    "steps": 1,
    "test_steps": 4,
    "inner_lr": 0.05,
    "iterations": 3000,
    **method_defaults.MUON,
    "preconditioner_lr": 1e-2,
    "clip": 10.0,
    "schedule": "cosine",
    "validate_every": 300,
    "validation_episodes": 100,
}

_MINI_IMAGENET_BEST = dict(
    _CIFAR_FS,
    dataset="images",
    image_size=64,
    standardize=True,
    crop=6,
    jitter=0.0,
    width=128,
    iterations=42_000,
    clip=0.0,
    validate_every=3000,
    test_episodes=1000,
)

_META_DATASET = {
    "dataset": "meta-dataset",
    "method": "protonet",
    "image_size": 32,
    "channels": 3,
    "shots": 1,
    "max_ways": 10,
    "max_support": 50,
    "max_queries": 5,
    "backbone": "conv4",
    "width": 32,
    "steps": 1,
    "test_steps": 4,
    "inner_lr": 0.05,
    "iterations": 1500,
    "batch_size": 1,
    "lr": 3e-3,
    "preconditioner_lr": 1e-2,
    "clip": 10.0,
    "schedule": "cosine",
    "validate_every": 300,
    "validation_episodes": 100,
}

_TABLE = {
    "dataset": "table",
    "method": "gp",
    "shots": 10,
    "queries": 30,
    "test_queries": 50,
    "width": 64,
    "inner_lr": 0.03,
    "iterations": 2000,
    "batch_size": 8,
    "lr": 3e-3,
    "preconditioner_lr": 3e-3,
    "weight_decay": 1e-3,
    "clip": 1.0,
    "schedule": "cosine",
    "validate_every": 200,
}

_SHARED_CLASSES = {"classify": True, "inner_lr": 0.1}
_CLASSES_AS_TASKS = {
    "method": "protonet",
    "shots": 1,
    "queries": 5,
    "test_queries": 5,
    "batch_size": 4,
    "inner_lr": 0.1,
}
_PRETRAINED = {
    "method": "ridge",
    "backbone": DEFAULT_BACKBONE,
    "image_size": IMAGE_SIZE,
    "channels": 3,
    "invert": False,
    "rotations": False,
    "flips": False,
    "crop": 0,
    "jitter": 0.0,
    "iterations": 200,
    "validate_every": 50,
    "validation_episodes": 50,
    "test_episodes": 200,
}
_TEXT = {
    "dataset": "text",
    "method": "protonet",
    "backbone": DEFAULT_ENCODER,
    "shots": 5,
    "queries": 5,
    "test_queries": 10,
    "iterations": 200,
    "clip": 10.0,
    "schedule": "cosine",
    "validate_every": 50,
    "validation_episodes": 50,
    "test_episodes": 200,
    "engine": "plain",  # texts differ in length, so each task would be compiled anew
}


STANDARD_RECIPES = {
    "sinusoid": Recipe(
        "10-shot regression of sinusoids; the default, no download", _SINUSOID, method_defaults.SINUSOID
    ),
    "sinusoid-best": Recipe(
        "The most accurate recipe for sinusoids; takes --shots", _SINUSOID_BEST, method_defaults.SINUSOID
    ),
    "omniglot": Recipe("5-way 1-shot handwritten characters", _OMNIGLOT, method_defaults.OMNIGLOT),
    "cifar-fs": Recipe("5-way 1-shot on CIFAR-100, with a net sized for a CPU", _CIFAR_FS, method_defaults.CIFAR),
    "fc100": Recipe(
        "The same, with held-out classes from other superclasses",
        dict(_CIFAR_FS, dataset="fc100"),
        method_defaults.CIFAR,
    ),
    "mini-imagenet-best": Recipe(
        "The most accurate Conv-4 that we measured on mini-ImageNet; needs --data",
        _MINI_IMAGENET_BEST,
        method_defaults.MINI_IMAGENET_BEST,
    ),
    "images": Recipe("5-way 1-shot on your class folders; needs --data", _IMAGES, method_defaults.IMAGES),
    "meta-dataset": Recipe(
        "Varying ways and shots over several sources, sized for a CPU; needs --data",
        _META_DATASET,
        method_defaults.META_DATASET,
    ),
    "table": Recipe("10 rows of each patient or machine; needs --data and --target", _TABLE, method_defaults.TABLE),
    "text": Recipe("5-way 5-shot on your texts in many classes; needs --data", _TEXT, method_defaults.WITH_ADAPTERS),
}


def with_variant(recipe: Recipe, variant: str | None) -> Recipe:
    """The recipe as it is for a variant that the kind of input has named."""
    if variant in ("pretrained", "pretrained blocks") and recipe.base()["dataset"] != "text":
        tasks = ("dataset", "ways", "shots", "max_ways", "max_support", "max_queries")
        recipe = replace(recipe, settings=_IMAGES | {name: recipe.base()[name] for name in tasks} | _PRETRAINED)
    if variant == "pretrained":
        settings = recipe.settings | {"method": "maml", "test_episodes": 50}  # tuning takes seconds for each
        return replace(recipe, settings=settings, methods=method_defaults.WITH_ADAPTERS)
    if variant == "pretrained blocks":
        return replace(recipe, methods=method_defaults.PRETRAINED)
    changes: dict[str | None, Any] = {
        None: {},
        "shared classes": _SHARED_CLASSES,
        "classes as tasks": _CLASSES_AS_TASKS,
    }
    methods = recipe.methods | {"gp": {}} if variant == "classes as tasks" else recipe.methods  # it then has a backbone
    return replace(recipe, settings=recipe.settings | changes[variant], methods=methods)
