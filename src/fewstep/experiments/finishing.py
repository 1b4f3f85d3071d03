"""Choosing among the ways to fit a support set, measuring the choice, and calibrating it into a model."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from fewstep.analysis import cross_validation
from fewstep.analysis.cross_validation import HeldOut
from fewstep.deploy.model import Model
from fewstep.errors import DivergenceError, option
from fewstep.experiments.adapters import Adapter
from fewstep.experiments.grouping import Grouping
from fewstep.inputs.support import Support
from fewstep.models.blueprint import Blueprint


def finish(
    adapters: Mapping[str, Adapter],
    blueprint: Blueprint,
    support: Support,
    grouping: Grouping,
    classes: list[Hashable] | None,
) -> Model:
    candidates, y, groups = {name: adapter.predict for name, adapter in adapters.items()}, grouping.y, grouping.groups
    chosen = cross_validation.choose(candidates, y, groups)
    network, held = adapters[chosen].network().cpu(), cross_validation.held_out(candidates[chosen], y, groups)
    summary = {
        "backbone": blueprint.backbone,
        "method": chosen,
        "examples": len(y),
        "classes": classes and len(classes),
        "metric": "mse" if classes is None else "accuracy",
        "tested": 0 if held is None else len(held.rows),
        "groups": 0 if held is None else len(held.groups.unique()),
    }
    summary |= {"mean": None, "low": None, "high": None, "baseline": None, "calibrated": False, "suspects": []}
    summary |= {"no_estimate": grouping.why_no_estimate(), "notes": grouping.notes()}
    offset, factor = support.target_offset, support.target_scale or 1.0
    if held is not None:
        _check_finite(chosen, held.outputs)
        nested = cross_validation.nested(candidates, y, groups) if len(candidates) > 1 else None
        summary |= estimate(nested or held, y, groups, factor)
        summary["suspects"] = [
            {
                "input": support.names[row],
                "label": support.labels[row],
                "expected": offset + factor * guess if classes is None else classes[int(guess)],
            }
            for row, guess in cross_validation.suspects(held)
        ]
        if classes is not None:
            factor, summary["calibrated"] = cross_validation.sharpness(held), True
    head = network.get_submodule("head")
    head.load_state_dict({name: factor * tensor for name, tensor in head.state_dict().items()})
    _check_finite(chosen, *network.state_dict().values())
    return Model(support.format, blueprint, network, classes, summary, offset=offset)


def estimate(held: HeldOut, y: Tensor, groups: Tensor, scale: float = 1.0) -> dict[str, float]:
    """Each group counts as one example. `baseline` is what the support set's mean or its commonest class scores."""
    if y.is_floating_point():
        constant = cross_validation.held_out(lambda fitted, tested: y[fitted].mean(0).expand(len(tested), 1), y, groups)
        assert constant is not None
        mean, baseline = (
            scale**2 * each.by_group((each.outputs - each.y).square().flatten()).mean().item()
            for each in (held, constant)
        )
        return {"mean": mean, "baseline": baseline}
    labels, mean = held.by_group(held.y).long(), cross_validation.accuracy(held)
    low, high = cross_validation.wilson(mean * len(labels), len(labels))
    return {"mean": mean, "low": low, "high": high, "baseline": int(labels.bincount().max()) / len(labels)}


def _check_finite(method: str, *tensors: Tensor) -> None:
    if not all(torch.isfinite(tensor).all() for tensor in tensors):
        raise DivergenceError(f"Adapting by {method} diverged on these examples. Use another {option('method')}.")
