"""Choosing a model's parameters by name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from fewstep.errors import FewstepError
from fewstep.learners.functional import copy_with, tensors_of

Patterns = str | Sequence[str]


def select(model: nn.Module, patterns: Patterns) -> set[str]:
    """The parameters that the patterns choose, under the names that `named_parameters` gives them.

    A pattern is a parameter's or a module's name, with `*`, `?` and `[…]` as in a shell. One that starts with `!`
    removes its matches: from everything, if it comes first. A tied weight answers to any of its names.
    """
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    first_name = {id(weight): name for name, weight in model.named_parameters()}
    aliases = {name: first_name[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)}
    chosen = set(aliases.values()) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        hits = {name for alias, name in aliases.items() if fnmatchcase(alias, glob) or fnmatchcase(alias, f"{glob}.*")}
        if not hits:
            names = ", ".join(list(aliases)[:20]) + (", …" if len(aliases) > 20 else "")
            raise FewstepError(f"The pattern {pattern!r} matches no parameter. The model has: {names}.")
        chosen = chosen - hits if pattern.startswith("!") else chosen | hits
    return chosen


def output_modules(model: nn.Module) -> tuple[str, ...]:
    """The name of the last layer that holds a matrix, or of all that do if only a forward pass can tell."""
    order = _traced_order(model)
    # A parametrized layer keeps its matrix two modules further down.
    names = {
        module: f".{name}".partition(".parametrizations.")[0].removeprefix(".")
        for name, module in model.named_modules()
        if _holds_matrix(module)
    }
    last = [names[module] for module in order if module in names][-1:] if order else list(names.values())
    if not last or (last == [""] and len(set(names.values())) > 1):
        raise FewstepError(
            "The features are what enters the model's output layer, but it has none that is a module of its own. "
            "End it in a module such as nn.Linear, called as layer(features)."
        )
    return tuple(dict.fromkeys(last))


def output_layer(model: nn.Module) -> set[str]:
    """The parameters of the last layer that holds a matrix."""
    last = _last_with_matrix(model)
    own = set() if last is None else {id(weight) for weight in last.parameters(recurse=False)}
    return {name for name, weight in model.named_parameters() if id(weight) in own}


def _last_with_matrix(model: nn.Module) -> nn.Module | None:
    """Find the last module with a matrix, in order of use if that can be traced, and else of registration."""
    order = _traced_order(model)
    return next(filter(_holds_matrix, reversed(list(model.modules()) if order is None else order)), None)


def _holds_matrix(module: nn.Module) -> bool:
    return any(weight.ndim >= 2 for weight in module.parameters(recurse=False))


def _traced_order(model: nn.Module) -> list[nn.Module] | None:
    """The modules in order of use. There is no input yet, so `forward` is read symbolically."""
    try:
        with torch.random.fork_rng(devices=[]):
            graph = torch.fx.Tracer().trace(copy_with(model, tensors_of(model)))
    except Exception:  # control flow, or anything else that needs real tensors
        return None
    used: list[nn.Module] = []
    for node in graph.nodes:
        if node.op == "call_module":
            used += model.get_submodule(node.target).modules()
        elif node.op == "get_attr":
            used.append(model.get_submodule(node.target.rpartition(".")[0]))
    return used
