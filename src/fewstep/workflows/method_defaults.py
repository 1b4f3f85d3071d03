"""What a recipe changes for each method. docs/tuning.md says how the values were chosen."""

from typing import Any

Settings = dict[str, Any]
Defaults = dict[str, Settings]  # by method. One that is absent takes the recipe as it is


def _heads(shared: Settings, protonet: Settings, ridge: Settings, svm: Settings) -> Defaults:
    shared = {"normalization": "running", **shared}
    return {"protonet": shared | protonet, "ridge": shared | ridge, "svm": shared | svm}


def _classical(shared: Settings, fc: float, hv: float) -> Defaults:
    shared = {"normalization": "running", "batch_size": 1, "train_shots": 1, "queries": 1, **shared}
    return {
        "classical": shared,
        "classical-fc": shared | {"coefficient": fc},
        "classical-hv": shared | {"coefficient": hv},
    }


def _reptile(shared: Settings, wc: float) -> Defaults:
    shared = {"optimizer": "sgd", "lr": 1.0, "schedule": "linear", "decay_every": 1, "clip": 0.0, **shared}
    shared["inner_batch"] = 10
    return {"reptile": shared, "reptile-wc": shared | {"coefficient": wc}}


SINUSOID: Defaults = {
    "ridge": {"ridge_penalty": 0.01},
    **_reptile({"train_shots": 50, "queries": 10, "inner_lr": 0.01, "test_steps": 30}, wc=0.1),
}

OMNIGLOT: Defaults = {
    **_heads({"batch_size": 1, "train_ways": 20, "lr": 1e-2}, {}, {"logit_scale": 10.0}, {"logit_scale": 5.0}),
    **_classical({"rotations": False, "train_ways": 120, "lr": 1e-2}, fc=0.3, hv=1.0),
    **_reptile({"train_shots": 10, "queries": 1, "steps": 5, "inner_lr": 1e-2, "test_steps": 20}, wc=0.003),
}

# Each method sees 120 images in an iteration.
CIFAR: Defaults = {
    **_heads(
        {"batch_size": 1, "train_ways": 12, "train_shots": 5, "lr": 3e-3, "logit_scale": 10.0},
        protonet={"logit_scale": 0.005},
        ridge={"ridge_penalty": 50.0},
        svm={},
    ),
    **_classical({"train_ways": 60, "lr": 3e-3, "head": "ridge"}, fc=0.03, hv=0.1),
    **_reptile(
        {"batch_size": 2, "train_shots": 8, "queries": 1, "steps": 6, "inner_lr": 3e-3, "test_steps": 20}, wc=0.03
    ),
}

# These ask for no more classes, and no more images of each, than the recipe does with MAML.
IMAGES: Defaults = {
    **_heads({"lr": 3e-3}, {"logit_scale": 0.1}, {"logit_scale": 10.0, "ridge_penalty": 10.0}, {"logit_scale": 3.0}),
    **_classical({"train_ways": 60, "lr": 3e-3, "head": "ridge"}, fc=0.03, hv=0.1),
    **_reptile({"train_shots": 5, "queries": 1, "steps": 4, "inner_lr": 3e-3, "test_steps": 20}, wc=0.01),
}

# One source's running statistics would not suit the next, so the heads normalise by each task's support set.
META_DATASET: Defaults = {
    **_heads(
        {"normalization": "support"},
        {"logit_scale": 0.1},
        {"logit_scale": 10.0, "ridge_penalty": 10.0},
        {"logit_scale": 3.0},
    ),
    **_classical({"train_ways": 60, "head": "ridge"}, fc=0.03, hv=0.1),
}

_PLAIN_STEPS = {"steps": 3, "test_steps": 5, "engine": "plain"}

TABLE: Defaults = {
    **_heads({}, {}, {"ridge_penalty": 1.0}, {}),
    **dict.fromkeys(("maml", "gap", "approx-gap"), _PLAIN_STEPS),
    **_classical({"train_ways": 32, "head": "ridge"}, fc=0.03, hv=0.1),
    **_reptile({"steps": 5, "inner_lr": 3e-3, "test_steps": 20}, wc=0.01),
}

# These go over the settings of the recipe `images`.
_LAST_BLOCK = {"blocks": 1, "lr": 1e-4, "batch_size": 1}
PRETRAINED: Defaults = {
    **_heads(_LAST_BLOCK | {"logit_scale": 10.0}, {"logit_scale": 0.2}, {"ridge_penalty": 10.0}, {}),
    **dict.fromkeys(
        ("maml", "gap", "approx-gap"), _LAST_BLOCK | {"steps": 2, "test_steps": 5, "inner_lr": 0.05, "engine": "plain"}
    ),
    **_classical(_LAST_BLOCK | {"train_ways": 16, "head": "ridge"}, fc=0.03, hv=0.1),
    **_reptile(
        {"blocks": 1, "batch_size": 2, "train_shots": 5, "queries": 1, "steps": 5, "inner_lr": 3e-4, "test_steps": 20},
        wc=0.01,
    ),
}


def imagenet(train_shots: int) -> Defaults:
    """The authors' own settings, on the recipe's backbone and iterations, with a cosine for their stepped rates."""
    sgd = {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 5e-4, "schedule": "cosine", "crop": 8, "jitter": 0.4}
    episodes = {"lr": 0.1, "batch_size": 8, "train_shots": train_shots, "queries": 6}
    reptile = {"batch_size": 5, "train_shots": 15, "queries": 1, "steps": 8, "inner_lr": 1e-3, "test_steps": 50}
    return {
        **_heads(sgd | episodes, {"logit_scale": 1 / 3200}, {"ridge_penalty": 50.0}, {}),  # 3,200 features
        **_classical(sgd | {"lr": 0.01, "train_ways": 32, "head": "ridge"}, fc=1.0, hv=1.0),
        **_reptile(reptile, wc=1e-4),
    }
