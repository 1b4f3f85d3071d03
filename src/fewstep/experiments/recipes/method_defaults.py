"""What the standard recipes change for each method. benchmarks/trials.csv has the trials that chose the values."""

from fewstep.experiments.methods import MAML_FAMILY
from fewstep.experiments.recipes.recipe import OWN_RULE, Defaults, Settings, classical, heads, reptile, starting_from

MUON: Settings = {"optimizer": "muon", "lr": 5e-3, "weight_decay": 0.1}

SINUSOID: Defaults = {
    "ridge": {"ridge_penalty": 0.01},
    "ridge-mixture": {"ridge_penalty": 0.1},
    "l2f": {"preconditioner_lr": 1e-2},
    **reptile({"train_shots": 50, "queries": 10, "inner_lr": 0.01, "test_steps": 30}, wc=0.1),
}

# The methods that need more than MAML's single step on a conv net. Every image recipe starts from these.
_CONVOLUTIONAL: Defaults = {
    **starting_from("zero", {"steps": 3}),
    **starting_from("prototypes", {"logit_scale": 0.1}),
    "pamela": {"steps": 3},
    "maml++": {"steps": 2, "anneal": 100},
    "anil": {"steps": 3, "inner_lr": 0.5, "lr": 1e-2},
    "cavia": {"steps": 3, "test_steps": 10, "inner_lr": 15.0, "lr": 5e-3, "batch_size": 8},
}

OMNIGLOT: Defaults = {
    **_CONVOLUTIONAL,
    "cavia": _CONVOLUTIONAL["cavia"] | {"width": 64},
    **heads({"batch_size": 1, "train_ways": 20, "lr": 1e-2}, {}, {"logit_scale": 10.0}, {"logit_scale": 5.0}),
    **classical({"rotations": False, "train_ways": 120, "lr": 1e-2}, fc=0.3, hv=1.0),
    **reptile({"train_shots": 10, "queries": 1, "steps": 5, "inner_lr": 1e-2, "test_steps": 20}, wc=0.003),
}

_PHOTO_REPTILE = {"train_shots": 8, "queries": 1, "steps": 6, "inner_lr": 3e-3, "weight_decay": 0.0}

# Each method of the clustering paper sees 120 images in an iteration.
CIFAR: Defaults = {
    **_CONVOLUTIONAL,
    **heads(
        {"batch_size": 1, "train_ways": 12, "train_shots": 5, "logit_scale": 10.0},
        protonet={"logit_scale": 0.05},
        ridge={"ridge_penalty": 500.0},
        svm={"svm_c": 5e-4},
    ),
    **classical({"train_ways": 60, "head": "ridge", "class_probabilities": True}, fc=0.1, hv=0.1),
    **reptile(_PHOTO_REPTILE | {"batch_size": 2, "test_steps": 20}, wc=0.03),
}

# Only classical-fc was tuned for this recipe.
MINI_IMAGENET_BEST: Defaults = {
    **_CONVOLUTIONAL,
    **heads({"batch_size": 1, "train_ways": 16, "queries": 3}, {"logit_scale": 0.05}, {"logit_scale": 10.0}, {}),
    **classical({"train_ways": 32, "head": "ridge", "class_probabilities": True}, fc=0.1, hv=0.3),
    **reptile(_PHOTO_REPTILE, wc=0.03),
}

# These ask for no more classes, and no more images of each, than the recipe does with MAML.
IMAGES: Defaults = {
    **_CONVOLUTIONAL,
    **heads(MUON, {"logit_scale": 0.1}, {"logit_scale": 10.0, "ridge_penalty": 10.0}, {"logit_scale": 3.0}),
    **classical(MUON | {"train_ways": 60, "head": "ridge"}, fc=0.03, hv=0.1),
    **reptile({"train_shots": 5, "queries": 1, "steps": 4, "inner_lr": 3e-3, "test_steps": 20}, wc=0.01),
}

# One source's running statistics would not suit the next, so the heads normalise by each task's support set.
META_DATASET: Defaults = {
    **_CONVOLUTIONAL,
    **heads(
        {"normalization": "support"},
        {"logit_scale": 0.1},
        {"logit_scale": 10.0, "ridge_penalty": 10.0},
        {"logit_scale": 3.0},
    ),
    **classical({"train_ways": 60, "head": "ridge"}, fc=0.03, hv=0.1),
}

_PLAIN_STEPS = {"steps": 3, "test_steps": 5, "engine": "plain"}

TABLE: Defaults = {
    "gp": {"iterations": 120},
    **heads({}, {}, {"ridge_penalty": 1.0}, {}),
    **dict.fromkeys(MAML_FAMILY, _PLAIN_STEPS),
    **classical({"train_ways": 32, "head": "ridge"}, fc=0.03, hv=0.1),
    **reptile({"steps": 5, "inner_lr": 3e-3, "test_steps": 20}, wc=0.01),
}

# These go over the settings of the recipe `images`.
_LAST_BLOCK = {"blocks": 1, "lr": 1e-4, "batch_size": 1}
_LAST_BLOCK_STEPS = _LAST_BLOCK | {"steps": 2, "test_steps": 5, "inner_lr": 0.05, "engine": "plain"}
PRETRAINED: Defaults = {
    **heads(_LAST_BLOCK | {"logit_scale": 10.0}, {"logit_scale": 0.2}, {"ridge_penalty": 10.0}, {}),
    **dict.fromkeys((*MAML_FAMILY, OWN_RULE), _LAST_BLOCK_STEPS),
    **starting_from("prototypes", _LAST_BLOCK_STEPS | {"logit_scale": 0.2}),
    **classical(_LAST_BLOCK | {"train_ways": 16, "head": "ridge"}, fc=0.03, hv=0.1),
    **reptile(
        {"blocks": 1, "batch_size": 2, "train_shots": 5, "queries": 1, "steps": 5, "inner_lr": 3e-4, "test_steps": 20},
        wc=0.01,
    ),
}

# A task takes seconds, so there are fewer of them.
_TUNING = {
    "rank": 8,
    "steps": 5,
    "test_steps": 5,
    "inner_lr": 6e-3,
    "lr": 1e-3,
    "preconditioner_lr": 3e-2,
    "batch_size": 1,
    "engine": "plain",
    "iterations": 100,
    "validation_episodes": 20,
}
WITH_ADAPTERS: Defaults = {
    **PRETRAINED,
    **dict.fromkeys(("maml", "gap", "approx-gap", "meta-sgd"), _TUNING),
    "meta-curvature": _TUNING | {"preconditioner_lr": 1e-3},
}
