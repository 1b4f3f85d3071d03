"""The recipes of reinforcement learning. benchmarks/trials.csv has the trials that chose the quick ones' values."""

from fewstep.experiments.recipes.recipe import Defaults, Recipe, Settings

_NAVIGATION_PAPER = {
    "dataset": "navigation",
    "width": 100,
    "steps": 1,
    "test_steps": 1,
    "inner_lr": 0.1,
    "inner_loss": "log",
    "iterations": 500,
    "batch_size": 40,
    "curvature_tasks": 10,
    "preconditioner_lr": 1e-4,
    "validate_every": 50,
    "validation_episodes": 40,
    "test_episodes": 200,
}
_DIRECTION_PAPER = dict(_NAVIGATION_PAPER, dataset="cheetah-direction", preconditioner_lr=1e-3, test_episodes=40)

_NAVIGATION = dict(
    _NAVIGATION_PAPER,
    inner_loss="ratio",
    iterations=100,
    batch_size=20,
    curvature_tasks=5,
    preconditioner_lr=0.03,
    validate_every=20,
)
_DIRECTION = dict(
    _DIRECTION_PAPER,
    inner_loss="ratio",
    iterations=300,
    batch_size=10,
    rollouts=10,
    curvature_tasks=4,
    damping=0.03,
    preconditioner_lr=0.01,
    validation_episodes=20,
)
_ENVIRONMENT = dict(_DIRECTION, dataset="environment", iterations=100, validate_every=20)


def _recipe(summary: str, settings: Settings, published: bool = False) -> Recipe:
    context = 5 if settings["dataset"] == "navigation" else 50
    cavia = {"preconditioner_optimizer": "trpo", "inner_lr": 0.2, "context": context}
    quick: Defaults = {} if published else {"modgrad": {"preconditioner_lr": 3e-3}}
    return Recipe(summary, settings, {"cavia": cavia} | quick, published)


POLICY_RECIPES = {
    "navigation": _recipe("Reinforcement learning: find a hidden goal in the plane", _NAVIGATION),
    "cheetah-direction": _recipe("A half-cheetah must run forward or backward", _DIRECTION),
    "cheetah-velocity": _recipe("It must keep to a velocity", dict(_DIRECTION, dataset="cheetah-velocity")),
    "environment": _recipe("Your own Gymnasium environment; needs --env", _ENVIRONMENT),
    "navigation-paper": _recipe("Navigation with GAP's settings", _NAVIGATION_PAPER, published=True),
    "cheetah-direction-paper": _recipe("The cheetah's direction with GAP's settings", _DIRECTION_PAPER, published=True),
    "cheetah-velocity-paper": _recipe(
        "Its velocity with GAP's settings", dict(_DIRECTION_PAPER, dataset="cheetah-velocity"), published=True
    ),
}
