"""Results as aligned plain text."""

from collections.abc import Sequence

from rich.cells import cell_len

from fewstep.analysis.comparison import Comparison
from fewstep.analysis.diagnosis import Diagnosis, run_names, side_by_side
from fewstep.analysis.group_errors import errors_table
from fewstep.experiments.result import Result


def result_text(result: Result) -> str:
    table = result.sources.table() if result.sources else None
    if result.errors:
        table = errors_table(result.errors, result.run.config.inputs.shots)
    return f"{result}\n\n{aligned(table)}\n" if table else str(result)


def comparison_text(comparison: Comparison) -> str:
    return "\n\n".join([comparison.heading(), *map(aligned, comparison.tables().values()), comparison.caveat()])


def diagnosis_text(diagnoses: Sequence[Diagnosis], cka: float | None, conditions: str) -> str:
    rows = [["", *run_names(diagnoses)], ["", *(d.method for d in diagnoses)]]
    for heading, group in side_by_side(diagnoses, cka).items():
        rows += [[heading, *[""] * len(diagnoses)], *([f"  {label}", *cells] for label, cells in group)]
    return f"{conditions}\n\n{aligned(rows)}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(_padded, row, widths)).rstrip() for row in rows)


def _padded(cell: str, width: int) -> str:
    """A Chinese or Japanese character takes two columns of a terminal."""
    return cell + " " * (width - cell_len(cell))
