"""The head of ProtoNet."""

from torch import Tensor

from fewstep.heads.base import Head, Rule


class Prototypes(Head):
    """The nearest class mean cₖ.

        logit = scale · (‖q‖² − ‖q − cₖ‖²)

    ‖q‖² is the same for every class, so it changes no probability, and it makes the rule linear.

    Reference: Snell et al. 2017, "Prototypical Networks for Few-shot Learning".
    """

    def __init__(self, *, scale: float = 1.0, normalize: bool = False) -> None:
        super().__init__(scale, normalize)

    def _solve(self, features: Tensor, targets: Tensor, classifying: bool) -> Rule:
        means = features.T @ targets / targets.sum(0).clamp_min(1)
        return Rule(2 * means, -means.square().sum(0))
