"""Calling an inner rule, and refusing a result that breaks the terms of `InnerRule`."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_unflatten

from fewstep.errors import FewstepError
from fewstep.rules.base import InnerRule, InnerTask, State, Tensors, only_preconditions


def checked_init(rule: InnerRule, weights: Tensors, task: InnerTask) -> tuple[Tensors, State]:
    if only_preconditions(rule):
        return rule.init(weights, task)
    where, versions = f"{type(rule).__name__}.init", _versions(*weights.values())
    new_weights, state = _checked_weights(where, weights, rule.init(dict(weights), task))
    _check_unchanged(where, versions, *weights.values())
    for path, value in tree_flatten_with_path(state)[0]:
        if value is not None and not isinstance(value, Tensor):
            raise FewstepError(
                f"{where} gave state{keystr(path)} as {_describe(value)}. "
                "The state must be tensors, in dicts, lists or tuples."
            )
    return new_weights, state


def checked_update(
    rule: InnerRule, weights: Tensors, state: State, task: InnerTask, step: int
) -> tuple[Tensors, State]:
    if only_preconditions(rule):
        return rule.update(weights, state, task, step)
    where, (leaves, layout) = f"{type(rule).__name__}.update", tree_flatten(state)
    versions = _versions(*weights.values(), *leaves)
    result = rule.update(dict(weights), tree_unflatten(leaves, layout), task, step)  # it may assign to these copies
    new_weights, new_state = _checked_weights(where, weights, result)
    _check_unchanged(where, versions, *weights.values(), *leaves)
    try:
        new_leaves = layout.flatten_up_to(new_state)
    except ValueError:
        new_leaves = None
    if new_leaves is None or not all(map(_is_like, leaves, new_leaves)):
        old, new = ({keystr(k): _describe(v) for k, v in tree_flatten_with_path(s)[0]} for s in (state, new_state))
        key = next((key for key in [*new, *old] if old.get(key) != new.get(key)), None)
        change = (
            "the state's containers"
            if key is None
            else f"state{key} from {old.get(key, 'absent')} to {new.get(key, 'absent')}"
        )
        raise FewstepError(
            f"{where} changed {change}. The state keeps its keys, shapes and types, so make all of it in `init`."
        )
    return new_weights, tree_unflatten(new_leaves, layout)


def _checked_weights(where: str, given: Tensors, result: Any) -> tuple[Tensors, State]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
        raise FewstepError(f"{where} must return a pair: a dict of the weights by name, and the state.")
    weights, state = result
    if weights.keys() != given.keys():
        name = min(weights.keys() ^ given.keys(), key=str)
        raise FewstepError(
            f"{where} {'left out' if name in given else 'added'} the weight {name!r}. "
            "Return exactly the weights that it was given, changed or not."
        )
    for name, weight in given.items():
        if not _is_like(weight, weights[name]):
            raise FewstepError(
                f"{where} changed the weight {name!r} from {_describe(weight)} to {_describe(weights[name])}. "
                "Keep each weight's shape and type."
            )
    return weights, state


def _versions(*tensors: Tensor | None) -> list[int]:
    return [tensor._version for tensor in tensors if tensor is not None]  # noqa: SLF001


def _check_unchanged(where: str, versions: list[int], *tensors: Tensor | None) -> None:
    if _versions(*tensors) != versions:
        raise FewstepError(f"{where} changed a weight or its state in place. Write `a = a + b`, not `a += b`.")


def _is_like(old: Tensor | None, new: object) -> bool:
    if old is None:
        return new is None
    return isinstance(new, Tensor) and new.shape == old.shape and new.dtype == old.dtype


def _describe(value: object) -> str:
    return f"a {value.dtype} tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.40}"
