"""A researcher's own inner rule as a method: loading it, and noticing that it has changed since a run began."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fewstep.data.episode import Episode
from fewstep.errors import FewstepError, did_you_mean, option
from fewstep.experiments.config import Config
from fewstep.experiments.settings import LearnerSettings
from fewstep.experiments.user_code import import_source
from fewstep.inputs.kind import Problem
from fewstep.models import MLP, Conv4
from fewstep.rules.base import InnerRule

Fingerprint = Sequence[float | None]


def load_rule(given: Any) -> tuple[str, Callable[[], InnerRule]]:
    """The name and a maker of the rule that is given as FILE.py:CLASS, as a class or as an instance."""
    name, found = None, given
    if isinstance(given, str):
        name, (source, _, class_name) = given, given.rpartition(":")
        if not source or not class_name.isidentifier():
            raise FewstepError(f"{given!r} does not name a rule. Write {option('method')} as FILE.py:CLASS.")
        module = import_source(source, "method")
        if (found := getattr(module, class_name, None)) is None:
            raise FewstepError(f"{source} has no class {class_name!r}.{did_you_mean(class_name, dir(module))}")
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, InnerRule):
        raise FewstepError(
            f"{name or repr(given)} is not an inner rule. Give {option('method')} a method's name, or a subclass of "
            "fewstep.InnerRule or fewstep.Preconditioner."
        )
    maker = partial(_construct, kind) if found is kind else partial(copy.deepcopy, found)
    return name or f"{kind.__module__}:{kind.__name__}", maker


def rule_fingerprint(config: Config) -> Fingerprint | None:
    """What a user's rule computes on two tiny fixed problems. Unlike its source, that is unchanged by a comment."""
    if not config.method.is_users:
        return None
    settings = LearnerSettings(steps=max(config.learner.steps, 1), inner_lr=0.1)
    config.objects.get("method", lambda: None)()  # a rule that cannot be made is an error, not a fingerprint
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        vectors, values = torch.randn(2, 6, 3, dtype=torch.float64), torch.randn(2, 6, 1, dtype=torch.float64)
        images, labels = torch.rand(2, 6, 1, 16, 16, dtype=torch.float64), torch.arange(6) % 3
        regression = Problem(lambda outputs: MLP(3, outputs, hidden=[5, 4]), F.mse_loss, 1, 0)
        classification = Problem(lambda outputs: Conv4(1, outputs, image_size=16, width=3), F.cross_entropy, 3, 0)
        return [
            *_probe(config, settings, regression, Episode(vectors[0], values[0], vectors[1], values[1])),
            *_probe(config, settings, classification, Episode(images[0], labels, images[1], labels)),
        ]


def same_fingerprint(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    pairs = zip(first or (), second or (), strict=False)
    return all(a == b or (a is not None and b is not None and math.isclose(a, b, rel_tol=1e-5)) for a, b in pairs)


def _construct(kind: type[InnerRule]) -> InnerRule:
    try:
        return kind()
    except TypeError as error:
        raise FewstepError(
            f"{kind.__name__}() failed: {error}. Define its abstract methods, and give every argument a default."
        ) from error


def _probe(config: Config, settings: LearnerSettings, problem: Problem, episode: Episode) -> list[float | None]:
    """The loss and its gradient's norm, with noise on the parameters, since most rules start as plain descent."""
    try:
        learner = config.method.build(settings, problem).double()
        parameters = [each for each in learner.parameters() if each.requires_grad]
        for parameter in parameters:
            nn.init.normal_(noise := torch.empty_like(parameter), std=0.05)
            parameter.data += noise
        loss = learner.meta_loss(episode)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        numbers = [loss.item(), math.hypot(*(gradient.norm().item() for gradient in gradients))]
    except Exception:  # the rule is for another kind of network
        return [None, None]
    return [number if math.isfinite(number) else None for number in numbers]
