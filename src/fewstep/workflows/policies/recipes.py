"""The recipes of reinforcement learning. docs/rl-results.md says how the quick ones' values were chosen."""

from dataclasses import replace

from fewstep.workflows.config import Config
from fewstep.workflows.method_defaults import Defaults
from fewstep.workflows.recipe import Recipe

_NAVIGATION_PAPER = Config(
    dataset="navigation",
    width=100,
    steps=1,
    test_steps=1,
    inner_lr=0.1,
    iterations=500,
    batch_size=40,
    curvature_tasks=10,
    preconditioner_lr=1e-4,
    validate_every=50,
    validation_episodes=40,
    test_episodes=200,
)
_DIRECTION_PAPER = replace(_NAVIGATION_PAPER, dataset="cheetah-direction", preconditioner_lr=1e-3, test_episodes=40)

_NAVIGATION = replace(
    _NAVIGATION_PAPER, iterations=100, batch_size=20, curvature_tasks=5, preconditioner_lr=0.03, validate_every=20
)
_DIRECTION = replace(
    _DIRECTION_PAPER,
    iterations=300,
    batch_size=10,
    rollouts=10,
    curvature_tasks=4,
    damping=0.03,
    preconditioner_lr=0.03,
    validation_episodes=20,
)
_ENVIRONMENT = replace(_DIRECTION, dataset="environment", iterations=100, validate_every=20)

_MODGRAD = {"preconditioner_lr": 3e-3}
_CAVIA = {"preconditioner_optimizer": "trpo"}
_IN_NAVIGATION: Defaults = {"cavia": _CAVIA | {"context": 5}}
_IN_OTHERS: Defaults = {"cavia": _CAVIA | {"context": 50}}

POLICY_RECIPES = {
    "navigation": Recipe("Reinforcement learning: find a hidden goal in the plane", _NAVIGATION, _IN_NAVIGATION),
    "cheetah-direction": Recipe("A half-cheetah must run forward or backward", _DIRECTION, _IN_OTHERS),
    "cheetah-velocity": Recipe(
        "A half-cheetah must keep to a velocity", replace(_DIRECTION, dataset="cheetah-velocity"), _IN_OTHERS
    ),
    "environment": Recipe("Your own Gymnasium environment; needs --env", _ENVIRONMENT, _IN_OTHERS),
    "navigation-paper": Recipe("Navigation with GAP's settings", _NAVIGATION_PAPER, _IN_NAVIGATION, published=True),
    "cheetah-direction-paper": Recipe(
        "The cheetah's direction with GAP's settings", _DIRECTION_PAPER, _IN_OTHERS, published=True
    ),
    "cheetah-velocity-paper": Recipe(
        "The cheetah's velocity with GAP's settings",
        replace(_DIRECTION_PAPER, dataset="cheetah-velocity"),
        _IN_OTHERS,
        published=True,
    ),
}
