"""The input formats, by the name that a model's file records."""

from fewstep.inputs.format import InputFormat
from fewstep.inputs.images.format import ImageFormat
from fewstep.inputs.tables.format import TableFormat

FORMATS: dict[str, type[InputFormat]] = {each.name: each for each in (ImageFormat, TableFormat)}
