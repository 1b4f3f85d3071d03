"""The measurements that `diagnose` makes of a run, and their table."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from fewstep.analysis.geometry import Clustering, Projection, Theorem
from fewstep.analysis.preconditioning import Cost, Preconditioning
from fewstep.analysis.travel import Travel
from fewstep.training.evaluation import Score

LabelledRow = tuple[str, list[str]]  # a label, and a cell for each run


@dataclass(frozen=True)
class Geometry:
    classes: list[str]
    examples: int
    clustering: Clustering
    theorem: Theorem
    projection: Projection


@dataclass(frozen=True)
class Diagnosis:
    run: str
    method: str
    iteration: int
    scores: Mapping[str, Score]  # under "own" and under each fine-tuner
    geometry: Geometry | None  # None for regression
    travel: Travel | None  # None for a learner that only fits a head
    preconditioning: Preconditioning | None = None
    costs: Mapping[str, Cost] = dataclasses.field(default_factory=dict)  # by method, the plain one first

    def record(self) -> dict[str, Any]:
        own, geometry, travel = self.scores["own"], self.geometry, self.travel
        record = {"run": self.run, "method": self.method, "iteration": self.iteration, **dataclasses.asdict(own)}
        record |= {field.name: None for kind in (Clustering, Theorem) for field in dataclasses.fields(kind)}
        record |= {"classes": None, "examples": None, "vacuous": None}
        if geometry is not None:
            record |= dataclasses.asdict(geometry.clustering) | dataclasses.asdict(geometry.theorem)
            record |= {"classes": len(geometry.classes), "examples": geometry.examples}
            record["vacuous"] = geometry.theorem.pairs_with_a_bound == 0
        record["fine_tuners"] = {k: {"mean": v.mean, "ci95": v.ci95} for k, v in self.scores.items() if k != "own"}
        record["travel"] = 0.0 if travel is None else travel.distance.mean().item()
        record["travel_filter_normalized"] = 0.0 if travel is None else travel.filter_normalized.mean().item()
        record["preconditioner"] = self.preconditioning and dataclasses.asdict(self.preconditioning)
        record["costs"] = {name: dataclasses.asdict(cost) for name, cost in self.costs.items()} or None
        return record


def run_names(diagnoses: Sequence[Diagnosis]) -> list[str]:
    """Return the names of the runs' folders, or their paths if the names are equal."""
    names = [PurePath(diagnosis.run).name or diagnosis.run for diagnosis in diagnoses]
    return names if len(set(names)) == len(names) else [diagnosis.run for diagnosis in diagnoses]


def side_by_side(diagnoses: Sequence[Diagnosis], cka: float | None) -> dict[str, list[LabelledRow]]:
    """Format the measurements as rows of text, grouped under headings."""
    records = [diagnosis.record() for diagnosis in diagnoses]

    def row(label: str, key: str, form: str = ".3f") -> LabelledRow:
        return label, [format(record[key], form) for record in records]

    groups: dict[str, list[LabelledRow]] = {}
    if diagnoses[0].geometry is not None:
        groups["Clustering (lower is tighter)"] = [
            row("R_FC, tables' scale (noise: 4)", "r_fc"),
            row("R_HV, tables' scale (noise: 2)", "r_hv"),
            row(f"R_FC, formula over {records[0]['classes']} classes", "r_fc_formula", ".2f"),
            row("R_HV, formula (0 to 1)", "r_hv_formula"),
        ]
        groups["The one-shot theorem, two classes"] = [
            row("ε (a bound needs under 0.03)", "epsilon"),
            ("bound on accuracy", ["vacuous" if record["vacuous"] else f"{record['bound']:.2%}" for record in records]),
            ("pairs with a bound", [f"{record['pairs_with_a_bound']} of {record['pairs']}" for record in records]),
            row("measured accuracy", "one_shot_accuracy", ".2%"),
        ]
    metric = diagnoses[0].scores["own"].metric
    groups[f"{'Accuracy' if metric == 'accuracy' else metric.upper()} by fine-tuner"] = [
        (name, [str(diagnosis.scores[name]).removeprefix(f"{metric} ") for diagnosis in diagnoses])
        for name in diagnoses[0].scores
    ] + [row("BatchNorm mode", "normalization", "")]
    distances = groups["Distance travelled in adapting"] = []
    for label, key in (("all weights", "travel"), ("filter-normalised", "travel_filter_normalized")):
        pairs = zip(diagnoses, records, strict=True)
        distances.append((label, ["none: only a head" if d.travel is None else f"{r[key]:.3g}" for d, r in pairs]))
    if cka is not None:
        groups["Similarity of the features"] = [("linear CKA (0 to 1)", [f"{cka:.3f}", ""])]
    for heading, cells in (("The preconditioner", _preconditioner_cells), ("Cost on this machine", _cost_cells)):
        columns = [cells(diagnosis) for diagnosis in diagnoses]
        if labels := dict.fromkeys(label for column in columns for label in column):
            groups[heading] = [(label, [column.get(label, "") for column in columns]) for label in labels]
    return groups


def _preconditioner_cells(diagnosis: Diagnosis) -> dict[str, str]:
    if (found := diagnosis.preconditioning) is None:
        return {}
    cells = {
        "tested without it": str(found.without).removeprefix(f"{found.without.metric} "),
        "parameters": f"{found.parameters:,}, or {found.parameters / found.model_parameters:.2%} of the model's",
    }
    if modes := found.parameters_by_mode:
        cells[f"the same by unfolding mode, 1 to {len(modes)}"] = ", ".join(f"{count:,}" for count in modes.values())
    if layers := found.layers.values():
        cells["mean |cosine| of G's rows, by layer"] = ", ".join(f"{x.row_cosine[x.shape[1]]:.2f}" for x in layers)
        cells["P's distance from the identity"] = ", ".join(f"{layer.from_identity:.2f}" for layer in layers)
        cells["from another task's P"] = ", ".join(f"{layer.across_tasks:.2f}" for layer in layers)
        cells["from the last step's P"] = ", ".join(f"{layer.across_steps[-1]:.2f}" for layer in layers)
    return cells


def _cost_cells(diagnosis: Diagnosis) -> dict[str, str]:
    cells = {}
    for label, field, unit, word in (
        ("an iteration", "iteration_seconds", 1e-3, "ms"),
        ("a test task", "task_seconds", 1e-3, "ms"),
        ("peak memory", "peak_bytes", 2**20, "MB"),
    ):
        values = {name: value for name, cost in diagnosis.costs.items() if (value := getattr(cost, field))}
        for name, value in values.items():
            cells[f"{label}, {name}"] = f"{value / unit:,.1f} {word} ({value / next(iter(values.values())):.2f}×)"
    return cells
