"""A family of tasks, and how experience is gathered in each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, check_choice, check_count, check_fraction
from fewstep.models.policy_network import PolicyNetwork
from fewstep.rl.cheetah import CheetahDirection, CheetahVelocity
from fewstep.rl.navigation import Navigation
from fewstep.rl.simulator import Signature, Simulator, alike

BUILT_IN: dict[str, Callable[..., Simulator]] = {
    "navigation": Navigation,
    "cheetah-direction": CheetahDirection,
    "cheetah-velocity": CheetahVelocity,
}
DEFAULT_HORIZON = 1000  # time steps, in an environment that states no limit


class Task(NamedTuple):
    """A task and its random key. The key decides all its randomness, whichever tasks run beside it."""

    value: Any
    key: tuple[int, ...]

    def generator(self, stage: int) -> np.random.Generator:
        """Return the generator for the episodes after `stage` adaptation steps."""
        return np.random.default_rng(np.random.SeedSequence(self.key, spawn_key=[stage]))


class Tasks:
    """An environment's tasks, and the settings for gathering experience in them.

    What is counted after an episode's last step depends on how it ended:

    | The episode | What follows |
    |---|---|
    | is `terminated` | nothing |
    | is `truncated`, as by a `TimeLimit` | the value of continuing, estimated from the task's mean reward |
    | reaches `horizon` | nothing, unless the task also has truncated episodes, when it counts as one |

    Args:
        environment: "navigation", "cheetah-direction" or "cheetah-velocity"; or a class or function that makes a
            Gymnasium environment with the methods `sample_task(generator)` and `set_task(task)`.
        rollouts: episodes per task and adaptation step.
        horizon: the time steps after which a task is over. By default the environment's time limit, or 1,000.
        discount: γ, for the advantages. Reported returns are not discounted.
        gae_lambda: λ of generalised advantage estimation.
        options: go to the environment, such as navigation's `reward` and the cheetah's `frame_skip`.
    """

    def __init__(
        self,
        environment: str | Callable[..., Any],
        *,
        rollouts: int = 20,
        horizon: int | None = None,
        discount: float = 0.99,
        gae_lambda: float = 1.0,
        **options: Any,
    ) -> None:
        if isinstance(environment, str):
            check_choice("environment", environment, BUILT_IN)
            for name in options:
                check_choice(f"option of {environment}", name, inspect.signature(BUILT_IN[environment]).parameters)
        elif not callable(environment):
            raise FewstepError("Each episode needs an environment of its own. Give a class or function to make it.")
        check_count("rollouts", rollouts)
        check_fraction("discount", discount)
        check_fraction("gae_lambda", gae_lambda)
        self._environment, self._options = environment, options
        horizon = self.simulator.horizon if horizon is None else horizon
        self.expects_an_end = horizon is None
        horizon = DEFAULT_HORIZON if horizon is None else horizon
        check_count("horizon", horizon)
        self.rollouts, self.horizon = int(rollouts), int(horizon)
        self.discount, self.gae_lambda = float(discount), float(gae_lambda)

    def network(self, *, width: int = 100, depth: int = 2) -> PolicyNetwork:
        """Build a policy of `depth` ReLU layers of `width` units. Give `fewstep.MAML` its `loss` or `log_loss`."""
        check_count("width", width)
        check_count("depth", depth)
        network = PolicyNetwork(self.simulator.spaces, int(width), int(depth))
        self.start_statistics(network)
        return network

    def close(self) -> None:
        """Close the environments that have been made. Leaving a `with` block does the same."""
        self.simulator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the simulator, since another process makes its own environments."""
        return {name: value for name, value in vars(self).items() if name != "simulator"}

    @functools.cached_property
    def simulator(self) -> Simulator:
        if isinstance(self._environment, str):
            return BUILT_IN[self._environment](**self._options)
        from fewstep.rl.gymnasium_simulator import GymnasiumSimulator  # needs Gymnasium

        return GymnasiumSimulator(functools.partial(self._environment, **self._options))

    def start_statistics(self, network: PolicyNetwork) -> None:
        """Copy the environment wrapper's initial statistics into a network that has seen no observation."""
        own, given = network.statistics, self.simulator.statistics
        if own is not None and given is not None and not own.count:
            own.mean.copy_(torch.from_numpy(given.mean))
            own.variance.copy_(torch.from_numpy(given.variance))
            own.epsilon.fill_(given.epsilon)
            own.count.fill_(given.seen if given.updated else max(given.seen, 1))

    def differs_from(self, recorded: Signature | None) -> bool:
        """Whether the environment is known to differ from the one whose signature was recorded."""
        own = self.simulator.signature
        return recorded is not None and own is not None and not alike(recorded, own)

    def sample(self, split: Split, index: int, seed: int = 0) -> Task:
        key = (SPLITS.index(split), index, seed)
        return Task(self.simulator.sample_task(np.random.default_rng(key)), key)

    def as_task(self, value: Any, seed: int) -> Task:
        return Task(self.simulator.checked(value), (len(SPLITS), 0, seed))

    def resume_settings(self) -> dict[str, object]:
        """Return the settings that a checkpoint must share to be resumed."""
        own = {name: getattr(self, name) for name in ("rollouts", "horizon", "discount", "gae_lambda")}
        options = {name: value for name, value in vars(self.simulator).items() if not name.startswith("_")}
        plain = {name: value for name, value in (self._options | options).items() if type(value) in (int, float, str)}
        return plain | own | {"environment": self._environment if isinstance(self._environment, str) else "one's own"}
