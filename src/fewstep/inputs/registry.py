"""The kinds of input. A new kind is listed here."""

from fewstep.inputs.environments import Environments
from fewstep.inputs.format import InputFormat
from fewstep.inputs.images.kind import Images
from fewstep.inputs.images.meta_dataset import MetaDataset
from fewstep.inputs.kind import InputKind
from fewstep.inputs.sinusoids import Sinusoids
from fewstep.inputs.tables.grouped_format import GroupedFormat
from fewstep.inputs.tables.kind import Tables
from fewstep.inputs.texts.kind import Texts
from fewstep.inputs.vectors import Vectors

# Data of an unnamed kind goes to the first that recognises it.
KINDS: tuple[type[InputKind], ...] = (Environments, Texts, MetaDataset, Tables, Vectors, Images, Sinusoids)

DATASETS = {dataset: kind for kind in KINDS for dataset in kind.datasets}
FORMATS: dict[str, type[InputFormat]] = {kind.format.name: kind.format for kind in KINDS if kind.format}
FORMATS[GroupedFormat.name] = GroupedFormat
