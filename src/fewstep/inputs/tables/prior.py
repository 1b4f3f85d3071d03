"""A table as the Gaussian process takes it."""

from collections.abc import Sequence

import numpy as np
import torch

from fewstep.data.tables.linear_encoder import LinearEncoder
from fewstep.data.tables.schema import Schema
from fewstep.data.tables.table_set import TableSet
from fewstep.data.tables.time_order import in_time_order
from fewstep.heads.gaussian_process.ensemble import Ensemble
from fewstep.training.priors.families import member_count
from fewstep.training.priors.groups import GroupedRows

_MOST_CURVES = 64  # with more numeric columns, the population's trend is a line


def new_ensemble(schema: Schema) -> Ensemble:
    """An unfitted ensemble of the shape that the table calls for."""
    positive = schema.target_range is not None and schema.target_range[0] >= 0
    outputs = len(schema.classes) if len(schema.classes) > 2 else 1
    encoder = LinearEncoder(schema)
    curves = encoder.numbers if encoder.numbers <= _MOST_CURVES else 0
    return Ensemble(len(encoder.parts), outputs, member_count(positive), curves)


def grouped_rows(table: TableSet, names: Sequence[str]) -> GroupedRows:
    schema, groups = table.schema, [np.array(table.rows[name]) for name in names]
    if schema.time:
        groups = [rows[in_time_order(table.times[rows])] for rows in groups]
    rows, scale = np.concatenate(groups), schema.target_scale
    y, encoder = torch.from_numpy(table.answers[rows]), LinearEncoder(schema)
    return GroupedRows(
        x=torch.from_numpy(table.linear_values()[rows]),
        y=y.long() if scale is None else (y[:, None] - schema.target_centre) / scale,
        sizes=np.array([len(each) for each in groups]),
        times=table.times[rows],
        columns=np.array(encoder.parts),
        levels=encoder.levels,
        classes=len(schema.classes),
        zero=-schema.target_centre / (scale or 1.0),
        forecasts=bool(schema.time),
    )
