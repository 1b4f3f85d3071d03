"""The checks and choices that a learner makes when it wraps a model."""

import logging
import operator
import warnings
from typing import get_args

from torch import Tensor, nn

from fewstep.errors import FewstepError, check_choice
from fewstep.learners.functional import batch_norms, loose_values, tensors_of
from fewstep.learners.normalization import Normalization
from fewstep.learners.selection import Patterns, output_layer, select
from fewstep.rules.base import InnerRule, Preconditioner

log = logging.getLogger("fewstep")


def check_model(model: nn.Module, normalization: str) -> None:
    check_choice("normalization", normalization, get_args(Normalization))
    if not isinstance(model, nn.Module):
        raise FewstepError(f"The model must be an instance of torch.nn.Module, not {model!r}.")
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(model).values()):
        raise FewstepError("The model has lazy layers with no shape yet. Run one batch through it before wrapping it.")
    if normalization == "running" and any(layer.running_mean is None for layer in batch_norms(model)):
        raise FewstepError(
            "normalization='running' needs stored statistics, but a BatchNorm layer has track_running_stats=False. "
            "Use normalization='support'."
        )
    _check_registered(model)


def _check_registered(model: nn.Module) -> None:
    """Refuse parameters in plain containers. PyTorch does not see them, so they would neither adapt nor train."""
    registered = {id(weight) for weight in model.parameters()}
    for name, module in model.named_modules():
        for value in () if isinstance(module, nn.RNNBase) else loose_values(module):
            is_part = isinstance(value, nn.Module) and all(each is not model for each in value.modules())
            weights = value.parameters() if is_part else [value] if isinstance(value, nn.Parameter) else []
            if any(weight.requires_grad and id(weight) not in registered for weight in weights):
                raise FewstepError(
                    f"{name or 'The model'} keeps parameters or layers in a plain list, tuple or dict alone, where "
                    "they cannot train. Use nn.ParameterList, nn.ModuleList or their dicts, or freeze them."
                )


def check_same_names(model: nn.Module, wrapped: frozenset[str]) -> None:
    if changed := wrapped.symmetric_difference(name for name, _ in model.named_parameters()):
        raise FewstepError(
            f"The model has {'lost' if min(changed) in wrapped else 'gained'} the parameter {min(changed)!r} since it "
            "was wrapped, which is when the adapted ones are chosen. Make a new learner around it."
        )


def check_same_shape(model: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    if (now := operator.attrgetter(name)(model).shape) != shape:
        raise FewstepError(
            f"The parameter {name!r} had the shape {tuple(shape)} when the model was wrapped, and now has "
            f"{tuple(now)}. Make a new learner around the model."
        )


def warn_without_statistics(model: nn.Module, normalization: str) -> None:
    if normalization == "running" and any(map(_has_no_statistics, batch_norms(model))):
        log.warning(
            "normalization='running' uses stored BatchNorm statistics and never updates them, but this model's are "
            "still 0 and 1, which normalise nothing. It suits pretrained models; otherwise use 'support'."
        )


def _has_no_statistics(layer: nn.Module) -> bool:
    return not layer.get_buffer("running_mean").any() and bool((layer.get_buffer("running_var") == 1).all())


def adapted_names(model: nn.Module, patterns: Patterns | None) -> list[str]:
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    if not trainable:
        raise FewstepError(
            "The model has nothing to train: it has no parameters, or all are frozen. "
            "Call requires_grad_(True) on those that should adapt."
        )
    if patterns is None:
        return trainable
    chosen = select(model, patterns)
    if not chosen.intersection(trainable):
        raise FewstepError(f"adapted={patterns!r} leaves nothing to adapt. Choose parameters that are not frozen.")
    return [name for name in trainable if name in chosen]


def learned_rate(lr: Tensor, like: Tensor) -> nn.Parameter:
    """Check an inner rate that is to be learned, and move it to the device and type of `like`."""
    if not isinstance(lr, nn.Parameter) or lr.numel() != 1 or not lr.is_floating_point() or not lr.isfinite():
        raise FewstepError(
            "lr must be a number, or an nn.Parameter that holds one finite number, as in "
            "nn.Parameter(torch.tensor(0.01)). For a rate for each weight, use rule=fewstep.MetaSGD()."
        )
    lr.data = lr.data.to(like).reshape(())
    return lr


def attach_rule(
    rule: InnerRule | None,
    model: nn.Module,
    adapted: list[str],
    patterns: Patterns | None,
    steps: int,
    has_output_layer: bool,
) -> InnerRule | None:
    """Choose the adapted weights that the rule acts on, and return the rule built for them."""
    if rule is None:
        if patterns is not None:
            raise FewstepError("There are preconditioned patterns but no preconditioner. Give one, or drop them.")
        return None
    if not isinstance(rule, InnerRule):
        raise FewstepError(f"The rule must be an instance of fewstep.InnerRule, such as fewstep.GAP(), not {rule!r}.")
    weights: dict[str, Tensor] = {name: model.get_parameter(name) for name in adapted}
    if patterns is None:
        last = output_layer(model) if has_output_layer else set()
        chosen = {name for name, weight in weights.items() if rule.acts_on(weight, name in last)}
    else:
        chosen = select(model, patterns)
    if not (weights := {name: weight for name, weight in weights.items() if name in chosen}):
        problem = f"{type(rule).__name__} acts on none of the adapted weights"
        if not isinstance(rule, Preconditioner):
            raise FewstepError(f"{problem}. Choose some with `preconditioned`.")
        warnings.warn(f"{problem}, so this is plain MAML. Choose some with `preconditioned`.", stacklevel=3)
    rule = rule.attach(weights, steps)
    # A preconditioner makes each weight's parameters in a type of its own choice.
    return rule if isinstance(rule, Preconditioner) else rule.to(next(iter(weights.values())))
