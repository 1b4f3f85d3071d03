"""The head of ProtoNet."""

from torch import Tensor

from fewstep.heads.base import LinearHead
from fewstep.heads.fitted import LinearMap


class Prototypes(LinearHead):
    """The nearest class mean cₖ.

        logit = scale · (‖q‖² − ‖q − cₖ‖²)

    ‖q‖² is the same for every class, so it changes no probability, and it makes the head linear.

    Args:
        scale: where the learned factor on the logits starts.
        normalize: divide the features by the support set's root-mean-square norm.

    Reference: Snell et al. 2017, "Prototypical Networks for Few-shot Learning".
    """

    def __init__(self, *, scale: float = 1.0, normalize: bool = False) -> None:
        super().__init__(scale, normalize)

    def _solve(self, features: Tensor, targets: Tensor, classifying: bool) -> LinearMap:
        means = features.T @ targets / targets.sum(0).clamp_min(1)
        return LinearMap(2 * means, -means.square().sum(0))
