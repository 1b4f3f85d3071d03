"""An output layer that is made for each task, and then adapts with the rest."""

import copy
from typing import Literal

import torch
from torch import Tensor

from fewstep.data.labels import class_count
from fewstep.errors import FewstepError
from fewstep.heads.base import LinearHead
from fewstep.heads.fitted import LinearMap
from fewstep.rules.base import Tensors

HeadStart = LinearHead | Literal["zero"]

NAMES = (".head.weight", ".head.bias")  # no tensor of a model has a name that starts with a dot


def own_copy(head: object, like: Tensor) -> HeadStart | None:
    if isinstance(head, LinearHead):
        return copy.deepcopy(head).to(like.device, torch.promote_types(like.dtype, torch.float32))
    if head is None or (isinstance(head, str) and head == "zero"):
        return None if head is None else "zero"
    raise FewstepError(f"head must be None, 'zero' or a linear head from fewstep.heads, not {head!r}.")


def start(head: HeadStart, features: Tensor, y: Tensor) -> Tensors:
    if isinstance(head, LinearHead):
        return {name: tensor.contiguous() for name, tensor in zip(NAMES, head.solve(features, y), strict=True)}
    bias = features.new_zeros(y.shape[1:] if y.is_floating_point() else (class_count(y),))
    return dict(zip(NAMES, (features.new_zeros(features[0].numel(), bias.numel()), bias), strict=True))


def layer(state: Tensors) -> LinearMap:
    return LinearMap(*(state[name] for name in NAMES))
