"""Backbones. They are ordinary modules and know nothing of meta-learning."""

from fewstep.models.conv4 import Conv4
from fewstep.models.mlp import MLP

__all__ = ["MLP", "Conv4"]
