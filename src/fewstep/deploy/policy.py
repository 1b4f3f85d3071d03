"""An adapted policy, as a model whose predictions are actions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fewstep.deploy.model import Model
from fewstep.errors import FewstepError
from fewstep.inputs.observations import ObservationFormat
from fewstep.models.actions import Continuous
from fewstep.models.policy_network import PolicyNetwork


class Policy(Model):
    """A policy that is adapted to one task of reinforcement learning. `fewstep.load` opens a saved one.

    Called on a tensor, it is the exported graph: (batch, observations) → the likeliest actions, within their bounds.
    `predict` takes a table with the columns o1, o2, …. A policy that was trained under NormalizeObservation holds the
    statistics, and takes the observations from before that wrapper.
    """

    def __init__(self, network: PolicyNetwork, summary: Mapping[str, Any]) -> None:
        self._spaces, self._standard = network.spaces, network.is_standard()
        self._sizes = {"width": network.width, "depth": network.depth}
        super().__init__(ObservationFormat.of_size(network.spaces.observations), network, [], summary=summary)

    @property
    def prediction_size(self) -> int:
        return self._spaces.actions.size

    def outputs(self, x: Tensor, interval: float | None = None) -> dict[str, Tensor]:
        return {"action": self._actions(x, None)}

    def describe(self) -> dict[str, Any]:
        return {"observations": self._spaces.observations, "actions": dataclasses.asdict(self._spaces.actions)}

    @torch.no_grad()
    def act(self, observation: ArrayLike, *, generator: np.random.Generator | None = None) -> Any:
        """Return the action to give an environment's `step`.

        Args:
            observation: one flat observation. Use `gymnasium.spaces.flatten` for a Discrete, Dict or Tuple space.
            generator: with one, the action is drawn as in training. Without, it is the likeliest.
        """
        weight, size = next(self.parameters()), self._spaces.observations
        try:
            x = torch.from_numpy(np.array(observation, float).reshape(1, size)).to(weight)
        except (TypeError, ValueError):
            raise FewstepError(
                f"This policy takes one observation of {size} number(s), not {observation!r:.80}. For a Discrete, Dict "
                "or Tuple space, give gymnasium.spaces.flatten(space, observation)."
            ) from None
        if not x.isfinite().all():
            raise FewstepError(f"The observation holds NaN or infinity: {observation!r:.80}.")
        noise = None if generator is None else torch.from_numpy(self._spaces.actions.noise(generator, 1)).to(weight)
        return self._actions(x, noise).numpy(force=True)[0]

    def _actions(self, x: Tensor, noise: Tensor | None) -> Tensor:
        kind, outputs = self._spaces.actions, self.extractor(x)
        if noise is not None and isinstance(kind, Continuous):
            noise = noise * outputs[:, kind.units :].exp()
        return kind.allowed(kind.chosen(outputs[:, : kind.units], noise)).reshape(-1, *kind.shape)

    def _record(self) -> dict[str, Any]:
        if not self._standard:
            raise FewstepError(
                "A saved policy holds weights and no code, so it would lose this network's own layers, hooks or "
                "forward. Export it to .onnx or .pt2, which keep what it computes."
            )
        return {"policy": {"spaces": dataclasses.asdict(self._spaces), **self._sizes}, "summary": self.summary}
