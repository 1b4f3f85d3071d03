"""Choosing among the ways to fit a support set, measuring the choice, and calibrating it into a model."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from fewstep.adapted.model import Model
from fewstep.analysis import cross_validation
from fewstep.analysis.cross_validation import HeldOut
from fewstep.errors import DivergenceError
from fewstep.models.blueprint import Blueprint
from fewstep.workflows.adapters import Adapter
from fewstep.workflows.support import Support


def finish(
    adapters: Mapping[str, Adapter], blueprint: Blueprint, support: Support, y: Tensor, classes: list[Hashable] | None
) -> Model:
    candidates = {name: adapter.predict for name, adapter in adapters.items()}
    chosen = cross_validation.choose(candidates, y)
    network, held = adapters[chosen].network().cpu(), cross_validation.held_out(candidates[chosen], y)
    if not all(tensor.isfinite().all() for tensor in (*network.parameters(), *(held or ()))):
        raise DivergenceError(f"Adapting by {chosen} diverged on these examples. Lower --steps, or use --method auto.")
    summary = {
        "backbone": blueprint.backbone,
        "method": chosen,
        "examples": len(y),
        "classes": classes and len(classes),
    }
    summary |= {"metric": "mse" if classes is None else "accuracy", "tested": 0 if held is None else len(held.rows)}
    summary |= {"mean": None, "low": None, "high": None, "baseline": None, "calibrated": False, "suspects": []}
    offset, factor = support.units if classes is None else (0.0, 1.0)
    if held is not None:
        nested = cross_validation.nested(candidates, y) if len(candidates) > 1 else None
        summary |= _estimate(nested or held, y, factor)
        summary["suspects"] = [
            {
                "input": support.names[row],
                "label": support.answers[row],
                "expected": offset + factor * guess if classes is None else classes[int(guess)],
            }
            for row, guess in cross_validation.suspects(held)
        ]
        if classes is not None:
            factor, summary["calibrated"] = cross_validation.sharpness(held), True
    head = network.get_submodule("head")
    head.load_state_dict(
        {"weight": factor * head.get_parameter("weight"), "bias": factor * head.get_parameter("bias") + offset}
    )
    return Model(support.inputs, blueprint, network, classes, summary)


def _estimate(held: HeldOut, y: Tensor, scale: float) -> dict[str, float]:
    """`baseline` is what the support set's mean or its commonest class scores."""
    if y.is_floating_point():
        constant = cross_validation.held_out(lambda fitted, tested: y[fitted].mean(0).expand(len(tested), 1), y)
        assert constant is not None
        mean, baseline = (scale**2 * (each.outputs - each.y).square().mean().item() for each in (held, constant))
        return {"mean": mean, "baseline": baseline}
    right, count = cross_validation.right(held), len(held.y)
    low, high = cross_validation.wilson(right, count)
    return {"mean": right / count, "low": low, "high": high, "baseline": int(held.y.bincount().max()) / count}
