"""Bringing the records of a run that an earlier release saved to today's form."""

from collections.abc import Mapping
from typing import Any

# What format version 1 did where its config.json has no setting. Today's defaults are free to differ.
_VERSION_1_SETTINGS: dict[str, Any] = {
    "target": "",
    "task": "",
    "time": "",
    "text": "",
    "ignore": (),
    "categorical": (),
    "classify": False,
    "train_ways": 0,
    "train_shots": 0,
    "uneven": False,
    "crop": 0,
    "jitter": 0.0,
    "noise": 0.0,
    "train_sources": (),
    "test_sources": (),
    "max_ways": 50,
    "max_support": 500,
    "max_queries": 10,
    "env": "",
    "rollouts": 20,
    "horizon": 0,
    "reward": "squared",
    "frame_skip": 1,
    "discount": 0.99,
    "gae_lambda": 1.0,
    "init": "",
    "blocks": 0,
    "depth": 2,
    "inner_loss": "log",
    "context": 100,
    "anneal": 5000,
    "logit_scale": 1.0,
    "ridge_penalty": 1.0,
    "experts": 16,
    "svm_c": 0.1,
    "head": "prototypes",
    "class_probabilities": False,
    "coefficient": 0.0,
    "inner_batch": 10,
    "optimizer": "adam",
    "momentum": 0.0,
    "weight_decay": 0.0,
    "max_kl": 0.01,
    "cg_steps": 10,
    "damping": 1e-05,
    "backtracks": 15,
    "backtrack_factor": 0.8,
    "curvature_tasks": 0,
    "preconditioner_optimizer": "adam",
    "precision": "fp32",
    "standardize": False,
    "query_loss": False,
    "rank": 0,
}

# A recipe's value of these has changed since a release. A run keeps its own, so the command that began it resumes it.
CHANGED_DEFAULTS = frozenset({"inner_loss", "standardize", "image_size"})
FORMER_METHODS = {"gp": ("ridge", "maml"), "ridge": ("gap",)}  # likewise, by the method that is now the default


def migrated(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config.json, with everything that the current version holds."""
    if record["format_version"] > 1:
        return dict(record)
    later: dict[str, Any] = {"superseded": [], "origin": None, "recorded": False, "rule": None}
    return {**later, **record, "config": _VERSION_1_SETTINGS | record["config"]}
