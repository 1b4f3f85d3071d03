"""GAP without the decomposition."""

from torch import Tensor

from fewstep.rules.unfolded import UnfoldedPreconditioner


class ApproximateGAP(UnfoldedPreconditioner):
    """Scale each row of the unfolded gradient by a learned positive number.

        P(G) = M G

    It is what GAP becomes when the rows of G are orthogonal, which they approach as they grow long. It acts on
    the same weights as `GAP`.

    Args:
        mode: the weight's dimension, from 1, that gives G its rows. A tall G is transposed.

    Reference: Kang et al. 2023, "Meta-Learning with a Geometry-Adaptive Preconditioner", arXiv 2304.01552.
    """

    def _scale(self, matrix: Tensor, diagonal: Tensor) -> Tensor:
        return diagonal[:, None] * matrix
