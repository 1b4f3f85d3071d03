"""Recognising a table's task by its columns, even after other columns were rounded, added or removed.

Sharing a column does not make two tasks copies: two shops have the same weather. A task is a copy of a seen one if they
share a distinctive column (the same values, in any order, which chance does not explain) and one of these holds:

- That column is the target in both.
- The targets agree row by row, to 0.1% of their spread beyond rounding.
- The targets have different names, and most of the distinctive columns are shared, and belong to no other task.

Tasks that share a column, but whose targets differ by over 5% of their spread, have only their design in common.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.digests import matching_pairs
from fewstep.data.tables.row_identities import number_codes, splitmix64, text_codes
from fewstep.data.tables.schema import Schema

Columns = NDArray[np.void]  # a `COLUMN` for each column of each task

COLUMN = np.dtype(
    [
        ("task", "<i8"),
        ("digest", "<i8"),  # a digest of its values, in any order
        ("target", "<i8"),  # a digest of the name of the table's target
        ("is_target", "?"),
        ("distinctive", "?"),  # another task is not expected to have these values by chance
        ("private", "?"),  # no other task of the table has them
        ("sums", "<f8", 8),  # random projections of the answers, with weights hashed from the column's values
        ("spread", "<f4"),  # the answers' standard deviation, or 0 if another task's could be equal by chance
        ("step", "<f4"),  # the precision that the answers are rounded to
    ]
)

_SURPRISE = math.log(1000)  # evidence counts if chance gives it less than once in 1,000
_MAX_RECORDED = 32  # columns per task
_DESIGNED_SHARE = 0.1  # if more tasks than this share their answers with two others, the answers are a fixed design
_DECIMALS = 7
_SAME, _OTHER = 0.001, 0.05  # differences between two tasks' answers, as shares of their spread


def identify_columns(schema: Schema, values: NDArray[Any], answers: NDArray[Any], sizes: NDArray[np.int64]) -> Columns:
    """Return a `COLUMN` for each task and each numeric or date column. Rows are in a `TableSet`'s order."""
    task, starts = np.repeat(np.arange(len(sizes)), sizes), sizes.cumsum() - sizes
    measured = [each for column, each in zip(schema.columns, values.T, strict=True) if column.kind != "category"]
    if schema.classes:
        answers = (text_codes(schema.classes) / 2**63)[answers.astype(np.int64)]
    else:
        measured.append(answers)
    columns = np.zeros((len(sizes), len(measured)), COLUMN)
    columns["task"], columns["target"] = np.arange(len(sizes))[:, None], text_codes([schema.target])
    columns["spread"], columns["step"] = _spreads(answers, task)[:, None], _rounding_steps(answers, starts)[:, None]
    for column, numbers in zip(columns.T, measured, strict=True):
        codes = splitmix64(number_codes(numbers))
        column["digest"] = np.add.reduceat(codes, starts)
        weights = (codes.astype("<i8").view(np.uint8).reshape(-1, 8) - 127.5) / 73.9  # of mean 0 and variance 1
        column["sums"] = np.add.reduceat(weights * answers[:, None], starts) / np.sqrt(sizes)[:, None]
        _, kinds, counts = np.unique(column["digest"], return_inverse=True, return_counts=True)
        column["private"] = counts[kinds] == 1
        column["distinctive"] = _surprises(numbers, task, len(sizes)) > _SURPRISE + 2 * math.log(len(sizes))
        if numbers is answers:  # the answers may be a fixed design too, such as a calibration's standards
            column["is_target"] = True
            column["distinctive"] &= (counts[kinds] > 2).mean() <= _DESIGNED_SHARE
    return columns


def to_record(columns: Columns) -> Columns:
    """Select the distinctive columns of some tasks for a run's record, and number those tasks from 0."""
    order = np.lexsort((columns["digest"], ~columns["is_target"], ~columns["distinctive"]))[:, :_MAX_RECORDED]
    kept = np.take_along_axis(columns, order, 1)
    kept["task"] = np.arange(len(kept))[:, None]
    return kept[kept["distinctive"]]


def compare_tasks(columns: Columns, known: Columns) -> tuple[NDArray[np.bool_], dict[int, list[int]]]:
    """Return whether each task copies a `known` one, and for each the known tasks that share only its design."""
    copied, width = np.zeros(len(columns), bool), columns.shape[1]
    same_design: dict[int, list[int]] = {}
    recorded = np.bincount(known["task"])
    known = known[np.argsort(known["digest"], kind="stable")]
    for start in range(
        0, len(columns) if width else 0, 64
    ):  # in chunks, since all tasks of one design match each other
        part = columns[start : start + 64].ravel()
        here, there = matching_pairs(part["digest"], known["digest"])
        ours, theirs, task = part[here], known[there], start + here // width
        pairs, same_target = np.column_stack([task, theirs["task"]]), ours["target"] == theirs["target"]
        spread, difference = np.minimum(ours["spread"], theirs["spread"]), _difference(ours, theirs)
        copied[task[(ours["is_target"] & theirs["is_target"]) | ((spread > 0) & (difference < _SAME * spread))]] = True
        other_target, counts = np.unique(
            pairs[ours["private"] & theirs["private"] & ~same_target], axis=0, return_counts=True
        )
        copied[other_target[2 * counts > np.minimum(recorded[other_target[:, 1]], width), 0]] = True
        for one, other in np.unique(pairs[same_target & (difference > _OTHER * spread)], axis=0).tolist():
            same_design.setdefault(one, []).append(other)
    return copied, same_design


def _difference(ours: Columns, theirs: Columns) -> NDArray[np.float64]:
    """Estimate the root-mean-square difference between two tasks' answers, less what rounding explains.

    Rounding moves them by 0.29 steps. Twice that is allowed, since eight sums give only a rough estimate.
    """
    spread, step = np.minimum(ours["spread"], theirs["spread"]), np.maximum(ours["step"], theirs["step"])
    rounding = np.where((ours["step"] != theirs["step"]) & (step < spread), 0.6 * step, 0)
    return np.asarray(np.sqrt(((ours["sums"] - theirs["sums"]) ** 2).mean(1)) - rounding)


def _surprises(numbers: NDArray[Any], task: NDArray[np.int64], tasks: int) -> NDArray[np.float64]:
    """Return −log of the chance that another task has all of a task's values, given how many tasks have each.

    A value that continues an even series, as days and row numbers do, adds nothing.
    """
    present = ~np.isnan(numbers)
    distinct, kinds = np.unique(numbers[present], return_inverse=True)
    task, kinds = np.divmod(np.unique(task[present] * len(distinct) + kinds), max(1, len(distinct)))
    surprise, gaps = np.log(tasks / np.bincount(kinds)[kinds]), np.diff(distinct[kinds])
    surprise[2:][(task[2:] == task[:-2]) & np.isclose(gaps[1:], gaps[:-1], rtol=1e-6, atol=0)] = 0
    return np.bincount(task, surprise, tasks).astype(np.float64)


def _spreads(answers: NDArray[Any], task: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the standard deviation of each task's answers, or 0 if they have fewer than 1,000 distinct orders."""
    sizes = np.bincount(task)
    distinct, kinds = np.unique(answers, return_inverse=True)
    pairs, repeats = np.unique(task * len(distinct) + kinds, return_counts=True)
    log_factorial = np.append(0, np.log(np.arange(1, sizes.max() + 1)).cumsum())
    orders = log_factorial[sizes] - np.bincount(pairs // len(distinct), log_factorial[repeats])
    deviations = answers - (np.bincount(task, answers) / sizes)[task]
    return np.where(orders > _SURPRISE, np.sqrt(np.bincount(task, deviations**2) / sizes), 0)


def _rounding_steps(answers: NDArray[Any], starts: NDArray[np.int64]) -> NDArray[np.float64]:
    decimals = np.zeros(len(answers))
    for count in range(_DECIMALS):
        decimals += ~np.isclose(answers, answers.round(count), rtol=1e-12, atol=0)
    return np.asarray(10.0 ** -np.maximum.reduceat(decimals, starts))
