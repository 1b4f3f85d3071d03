"""Data sets, and the streams of episodes that are drawn from them."""

from fewstep.data import loaders  # noqa: F401 - a DataLoader's spawned workers need its way to stack episodes
from fewstep.data.examples import ExampleSet
from fewstep.data.images.image_set import ImageSet
from fewstep.data.sinusoid import SinusoidTasks

__all__ = ["ExampleSet", "ImageSet", "SinusoidTasks"]
