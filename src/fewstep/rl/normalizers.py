"""Taking over Gymnasium's normalising wrappers, whose statistics would differ between copies and not be saved."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import ObservationWrapper, RewardWrapper, wrappers

from fewstep.errors import FewstepError
from fewstep.rl.simulator import Array, SimulationError, Statistics

_ONLY_RESHAPE = (wrappers.FlattenObservation, wrappers.ReshapeObservation)
_REMEDY = (
    "The policy holds the statistics and takes what that wrapper is given, so make it the outermost, or remove it."
)


class Normalizer:
    """Replaces one copy's NormalizeObservation. It scales by the policy's statistics, and keeps the raw values."""

    def __init__(self, wrapper: Any) -> None:
        own, updated = wrapper.obs_rms, wrapper.update_running_mean
        mean, variance = (
            np.broadcast_to(each, wrapper.observation_space.shape).ravel() for each in (own.mean, own.var)
        )
        self.initial = Statistics(
            mean.astype(float), variance.astype(float), wrapper.epsilon, round(own.count), updated
        )
        self.mean: Array | float = 0.0
        self.deviation: Array | float = 1.0
        wrapper.observation = self._normalize

    def raw(self, observed: Array) -> Array:
        """Return the observation from before normalising, given the flat one that the whole environment returned."""
        if observed.astype(np.float32).tobytes() != self._given:
            raise SimulationError(f"A wrapper changes the observations after NormalizeObservation. {_REMEDY}")
        return self._raw

    def _normalize(self, observation: Any) -> Array:
        self._raw = np.array(observation, float).ravel()
        scaled = ((self._raw - self.mean) / self.deviation).astype(np.float32)
        self._given = scaled.tobytes()
        return scaled.reshape(np.shape(observation))


def take_over(layers: Sequence[Any]) -> Normalizer | None:
    """Stop the running statistics in one copy's wrappers, which `layers` lists from the outermost.

    Rewards are left unscaled: advantages are standardised anyway, and returns must stay comparable.
    """
    normalizer = None
    for index, layer in enumerate(layers):
        outer = layers[:index]
        if isinstance(layer, wrappers.NormalizeObservation):
            _check_observations_pass(layer, outer)
            normalizer = Normalizer(layer)
        elif isinstance(layer, wrappers.NormalizeReward) and layer.update_running_mean:
            if changing := [type(each).__name__ for each in outer if isinstance(each, RewardWrapper)]:
                raise FewstepError(
                    f"{changing[0]} changes the rewards after NormalizeReward, whose scale would differ in each copy "
                    "of the environment. Remove NormalizeReward: advantages are standardised within each task."
                )
            layer.update_running_mean, layer.epsilon = False, 0.0
            layer.return_rms.var = np.ones(())
    return normalizer


def _check_observations_pass(normalizing: Any, outer: Sequence[Any]) -> None:
    if type(normalizing).observation is not wrappers.NormalizeObservation.observation:
        raise FewstepError(
            f"{type(normalizing).__name__} has a custom normalisation, which a policy cannot save. "
            "Use Gymnasium's NormalizeObservation itself, or scale by fixed numbers."
        )
    for layer in outer:
        if isinstance(layer, ObservationWrapper | wrappers.FrameStackObservation) and type(layer) not in _ONLY_RESHAPE:
            raise FewstepError(f"{type(layer).__name__} changes the observations after NormalizeObservation. {_REMEDY}")
