"""A named configuration."""

from dataclasses import dataclass

from fewstep.experiments import method_defaults
from fewstep.experiments.config import Config


@dataclass(frozen=True)
class Recipe:
    summary: str
    config: Config
    methods: method_defaults.Defaults
    published: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "methods", method_defaults.merged(method_defaults.ALWAYS, self.methods))
