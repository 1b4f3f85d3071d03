"""A run's configuration: flat settings in, and a typed group for each part out."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fewstep.errors import FewstepError, advice, check_choice, did_you_mean, option
from fewstep.experiments.methods import find_method, methods_that
from fewstep.experiments.settings import LearnerSettings, OptimizerSettings, TrainingSettings, TrpoSettings
from fewstep.inputs.kind import InputKind
from fewstep.inputs.options import BackboneSettings, DataSettings, TaskSettings, is_pretrained
from fewstep.inputs.registry import DATASETS, KINDS
from fewstep.models.blueprint import BUILT_IN
from fewstep.settings import checked, normal_spelling, settings_of

Group = TypeVar("Group")

# The dataclasses that declare settings. Each one's docstring is its heading in the help.
SETTING_GROUPS: tuple[type, ...] = (
    *(DataSettings, TaskSettings, BackboneSettings, LearnerSettings, TrainingSettings, OptimizerSettings),
    *(base for kind in reversed(KINDS) for base in kind.__bases__ if not issubclass(base, InputKind)),
    TrpoSettings,
)
FIELDS = {name: field for owner in SETTING_GROUPS for name, field in settings_of(owner).items()}
_NOT_FOR_A_PRIOR = ("queries", "train_shots", "batch_size", "validate_every", "engine")


class Config:
    """Every setting of a run. `config["lr"]` reads one by its flat name, and each part takes its own group.

    Attributes:
        objects: the Python objects that stand for `data`, `env` or `method`, which a saved run only names.
    """

    def __init__(self, values: Mapping[str, Any], objects: Mapping[str, Any] | None = None) -> None:
        for name in values:
            if name not in FIELDS:
                listing = advice("`fewstep train --help`", "The manual's page on commands")
                raise FewstepError(f"Unknown setting {name!r}.{did_you_mean(name, FIELDS)} {listing} lists them.")
        self.values = {name: checked(field, values.get(name, field.default)) for name, field in FIELDS.items()}
        self.objects = dict(objects or {})
        kind = kind_of(self["dataset"])
        self.method = find_method(self["method"], self.objects.get("method"))
        self.values["dataset"], self.values["backbone"] = normal_spelling(self["dataset"]), _backbone(self["backbone"])
        if not self.method.is_users:
            self.values["method"] = self.method.name
        self.inputs = self._group(kind, in_memory=self.objects.get("data"))
        if self["rank"] and self.inputs.pretrained and self.method.with_adapters:
            self.method = self.method.with_adapters
        self.learner = self._group(LearnerSettings)
        self.training = self._group(TrainingSettings)
        self.optimizer = self._group(OptimizerSettings)
        self.trpo = self._group(TrpoSettings)
        self._check_method()
        self._check_training()

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.values == other.values

    def __hash__(self) -> int:
        return hash(tuple(self.values.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (self.values,)

    @property
    def fits_prior(self) -> bool:
        """Whether training fits a Gaussian process to a table's groups, with no backbone and no episodes."""
        return self.method.has_prior and self.inputs.shares_target

    def updated(self, changes: Mapping[str, Any], objects: Mapping[str, Any] | None = None) -> "Config":
        kept = {name: each for name, each in self.objects.items() if changes.get(name, self[name]) == self[name]}
        return Config(self.values | dict(changes), kept | dict(objects or {}))

    def in_effect(self) -> dict[str, Any]:
        """The settings, less those that only another method, optimiser, backbone or kind of input reads."""
        used = {*settings_of(self.inputs), *settings_of(self.training), "method", *self.method.settings}
        unused = self.inputs.unused_settings(self.method.family == "classical")
        if "preconditioner_lr" not in self.method.settings:
            unused.add("preconditioner_lr")
        if self.method.family == "tuning":
            unused.add("blocks")
        if self.fits_prior:
            unused.update(settings_of(BackboneSettings), _NOT_FOR_A_PRIOR)
        elif self.inputs.reinforcement:
            used.update(settings_of(self.trpo))
            unused.add("device")
            if "preconditioner_lr" not in self.method.settings:
                unused.add("preconditioner_optimizer")
            if self.trpo.preconditioner_optimizer != "adam":
                unused.add("preconditioner_lr")
        else:
            used.update(settings_of(self.optimizer), ["normalization"])
            if self.optimizer.optimizer != "sgd":
                unused.add("momentum")
        return {name: value for name, value in self.values.items() if name in used - unused}

    def _group(self, owner: type[Group], **more: Any) -> Group:
        return owner(**{name: self[name] for name in settings_of(owner)}, **more)

    def _check_method(self) -> None:
        inputs, method, name = self.inputs, self.method, self.method.name
        if inputs.reinforcement and not method.trains_policies:
            raise FewstepError(f"{name} cannot train a policy. These can: {methods_that('trains_policies')}.")
        if inputs.regression and not method.regresses:
            raise FewstepError(
                f"The method {name} classifies, and cannot do regression. These can: {methods_that('regresses')}."
            )
        if method.family == "classical" and not inputs.episode_ways:
            raise FewstepError(
                f"{name} needs new classes to test on. Leave out {option('task')}, or set {option('method')} to maml."
            )
        if method.family == "classical" and self.learner.class_probabilities and inputs.pretrained:
            raise FewstepError(f"{option('class_probabilities')} is for the built-in backbones. Leave it out.")
        if inputs.varying and not method.any_ways:
            raise FewstepError(
                f"{name} has a fixed number of outputs, and {inputs.title}'s tasks differ in their ways. "
                f"These methods take any number: {methods_that('any_ways')}."
            )
        if self.fits_prior and inputs.init:
            raise FewstepError(
                f"{name} has no backbone for {option('init')} to start. Set {option('method')} to ridge."
            )
        if method.family == "tuning" and inputs.blocks:
            raise FewstepError(
                f"{option('rank')} tunes adapters in place of whole blocks. Leave out {option('blocks')}."
            )
        if inputs.train_ways == 1:
            raise FewstepError(f"{option('train_ways')} must be at least 2, or 0 for as many as {option('ways')}.")
        if inputs.train_ways not in (0, inputs.ways) and not method.any_ways:
            raise FewstepError(
                f"{name} has one output per class, so {option('train_ways')} cannot differ from {option('ways')}."
            )
        if self.learner.steps == 0 and method.learns_each_step:
            raise FewstepError(f"{name} learns rates for each inner step, so {option('steps')} must be at least 1.")

    def _check_training(self) -> None:
        if self.inputs.reinforcement and self.training.device != "cpu":
            raise FewstepError(f"A policy trains and adapts on the CPU. Leave out {option('device')}.")
        if self["env"] and not self.inputs.reinforcement:
            raise FewstepError(
                f"{option('env')} is for a policy, and these tasks are {self.inputs.dataset}. Leave one out."
            )
        if self.optimizer.schedule == "step" and self.optimizer.decay_every == 1:
            raise FewstepError(
                f"The step schedule would shrink the rates at every iteration. Set {option('decay_every')}."
            )


def kind_of(dataset: object) -> type[InputKind]:
    check_choice(option("dataset"), name := normal_spelling(dataset), DATASETS)
    return DATASETS[name]


def _backbone(name: str) -> str:
    if is_pretrained(name):
        return name
    if name.lower() not in BUILT_IN:
        raise FewstepError(
            f"Unknown {option('backbone')} {name.lower()!r}.{did_you_mean(name, BUILT_IN)} Choose from: "
            f"{', '.join(BUILT_IN)}, or give a folder or a hub name, such as facebook/dinov2-small."
        )
    return name.lower()
