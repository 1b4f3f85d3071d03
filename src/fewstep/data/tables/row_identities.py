"""Recognising a table's row by its values.

Rows of small whole numbers and categories can be equal by chance. So an equal row counts as a copy only if it is
distinctive: it occurs in at most two groups, and the table's columns vary enough that equal rows are not expected. Even
without distinctive rows, a group is a copy if it shares far more rows with one seen group than with the others.

An identity is two pairs of 64-bit words, each a digest of the row and a mark of how distinctive it is. The first digest
takes the cells in the order of the columns' names. The second takes them in any order, so that it survives renaming,
but it cannot tell the answers 1, 2, 3 from 3, 2, 1.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.digests import Identities, digest_of, find_digests, matching_pairs
from fewstep.data.tables import cells
from fewstep.data.tables.schema import Schema

_CHANCE_PAIRS = 0.1  # the most pairs of equal rows that independent columns may be expected to give
_COMMON_SHARE = 0.05  # the largest share of rows in three or more groups. More means that columns are not independent
_SURPRISE = math.log(1000)  # evidence counts if chance gives it less than once in 1,000
_DISTINCTIVE = 2  # this mark and the next two say what an equal row proves. Here, that it is a copy
_RARE = 1  # it stands out only by columns that are constant within a task, so it is evidence only with other rows
_DESIGNED = -1  # nothing: with a fixed design and few possible answers, two tasks may share half of their rows
_DIGESTS = (slice(0, 2), slice(2, 4))


def identify_rows(schema: Schema, values: NDArray[Any], answers: Sequence[Any], sizes: Sequence[int]) -> Identities:
    """Compute each row's identity. `values` are as the columns' readers give them, in groups of `sizes`.

    The name of a row's task or class is no part of its identity, and nor is the order of a category's levels.
    """
    columns = [
        text_codes([*column.levels, ""])[np.nan_to_num(each, nan=-1).astype(np.int64)]
        if column.kind == "category"
        else number_codes(each)
        for column, each in zip(schema.columns, values.T, strict=True)
    ]
    by_design = 0.0  # the pairs of equal rows to expect from those that differ only in their answers
    if schema.task:
        columns.append(text_codes(answers) if schema.classes else number_codes(answers))
        differing = _equal_pairs(_ordered_digests(columns[:-1], len(values))) - _equal_pairs(
            _ordered_digests(columns, len(values))
        )
        agreeing = _chance_of_agreeing(columns[-1])
        by_design = differing * agreeing / max(1 - agreeing, 1e-9)
    group = np.repeat(np.arange(len(sizes)), sizes)
    # Columns such as a patient's age make common rows look rare, although two patients of one age share them all.
    within = [codes for codes in columns if np.diff(codes)[np.diff(group) == 0].any()]
    usual = _are_common(_ordered_digests(within or columns, len(values)), group)
    designed = by_design > _COMMON_SHARE * len(values) or usual.mean() > 0.5
    words = []
    for digests, chances in (
        (_ordered_digests(columns, len(values)), list(map(_chance_of_agreeing, columns))),
        (sum(map(splitmix64, columns), np.zeros(len(values), np.int64)), _chances_in_any_column(columns)),
    ):
        common = _are_common(digests, group)
        chance_pairs = max(len(digests) ** 2 / 2 * math.prod(chances), by_design)
        varied = chance_pairs <= _CHANCE_PAIRS and common.mean() <= _COMMON_SHARE
        marks = np.where(~common & varied, np.where(usual, _RARE, _DISTINCTIVE), _DESIGNED if designed else 0)
        words += [digests, marks]
    return np.column_stack(words)


def find_rows(rows: Identities, known: Identities, any_order: bool = False, rare: bool = False) -> NDArray[np.int64]:
    """Return the index in `known` of the distinctive row that each equals, or −1. Options admit weaker evidence."""
    found = np.full(len(rows), -1)
    for digest in _DIGESTS if any_order else _DIGESTS[:1]:
        digests, marks = known[:, digest].T
        indices = find_digests(rows[:, digest.start], digests)
        counts = np.append(marks, 0)[indices] >= (_RARE if rare else _DISTINCTIVE)
        found = np.where((found < 0) & counts, indices, found)
    return found


def repeated_groups(groups: Sequence[Identities], known: Identities, sizes: Sequence[int]) -> NDArray[np.bool_]:
    """Whether each group repeats one of the known groups, even if no single row of it is distinctive."""
    by_each = [
        _repeated_by_digest([group[:, digest] for group in groups], known[:, digest], sizes) for digest in _DIGESTS
    ]
    return np.asarray(np.any(by_each, axis=0))


def _repeated_by_digest(groups: Sequence[Identities], known: Identities, sizes: Sequence[int]) -> list[bool]:
    """Whether each group shares more rows with one known group than its overlap with the others explains.

    It must share all but one row, or all but 2%. If most rows occur in only one group, half is enough, provided that
    this is four times the overlap with other groups.
    """
    if len(sizes) < 2:
        return [False] * len(groups)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    pairs, repeats = np.unique(np.column_stack([known[:, 0], owners]), axis=0, return_counts=True)
    known_digests, known_sizes = np.ascontiguousarray(pairs[:, 0]), np.array(sizes)
    mostly_unique = 2 * (np.unique(known_digests, return_counts=True)[1] == 1).sum() > len(known)
    mostly_unique &= _DESIGNED not in known[:, 1]

    def copied(group: Identities) -> bool:
        digests, counts = np.unique(group[:, 0], return_counts=True)
        here, hits = matching_pairs(digests, known_digests)
        shared = np.bincount(pairs[hits, 1], np.minimum(repeats[hits], counts[here]), len(sizes))
        totals = np.maximum(known_sizes, len(group))
        ranked = np.argsort(-shared / totals, kind="stable")
        best, third = ranked[0], ranked[:3][-1]  # the second may be another copy
        share, by_chance = shared[best] / totals[best], (shared[third] + 1) / (totals[third] + 2)
        nearly_all = totals[best] - shared[best] <= max(1, totals[best] / 50)
        if not nearly_all and not (mostly_unique and share >= 0.5 and share >= 4 * by_chance):
            return False
        surprise = totals[best] * _divergence(share, by_chance)
        return bool(surprise > _SURPRISE + math.log(len(sizes)))

    return list(map(copied, groups))


def _divergence(share: float, chance: float) -> float:
    """The KL divergence of two coins. By Chernoff's bound, n trials reach `share` with chance below exp(−n·KL)."""
    if share <= chance:
        return 0.0
    return sum(p * math.log(p / q) for p, q in ((share, chance), (1 - share, 1 - chance)) if p > 0)


def _chance_of_agreeing(codes: NDArray[np.int64]) -> float:
    """Estimate the chance that two rows have the same value in this column."""
    return (2 * _equal_pairs(codes) + 1) / (len(codes) * (len(codes) - 1) + 1)


def _chances_in_any_column(columns: Sequence[NDArray[np.int64]]) -> list[float]:
    """Bound, for each column, the chance that one row's value occurs in any column of another row."""
    rows, tallies = len(columns[0]), [np.unique(codes, return_counts=True) for codes in columns]
    distinct, kinds = np.unique(np.concatenate([codes for codes, _ in tallies]), return_inverse=True)
    totals = np.bincount(kinds, np.concatenate([counts for _, counts in tallies]))
    pairs = (counts @ (totals[np.searchsorted(distinct, codes)] - 1) for codes, counts in tallies)
    return [min(1.0, (float(count) + 1) / (rows * (rows - 1) + 1)) for count in pairs]


def _ordered_digests(columns: Sequence[NDArray[np.int64]], rows: int) -> NDArray[np.int64]:
    return functools.reduce(lambda digests, codes: splitmix64(digests + codes), columns, np.zeros(rows, np.int64))


def _are_common(digests: NDArray[np.int64], group: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether each row occurs in three or more groups."""
    distinct, groups_with = np.unique(np.unique(np.column_stack([digests, group]), axis=0)[:, 0], return_counts=True)
    return np.asarray(groups_with[np.searchsorted(distinct, digests)] > 2)


def _equal_pairs(codes: NDArray[np.int64]) -> int:
    counts = np.unique(codes, return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2


def splitmix64(codes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Hash each code with SplitMix64. The sum of the hashes is a digest that ignores their order."""
    bits = codes.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits.view(np.int64)


def number_codes(numbers: Any) -> NDArray[np.int64]:
    """Encode numbers by their float32 bits, so that a table stays the same when it is saved with fewer digits."""
    with np.errstate(over="ignore"):
        single = np.asarray(numbers, np.float32) + np.float32(0)  # −0 becomes 0
    return np.where(np.isnan(single), -1, single.view(np.int32)).astype(np.int64)


def text_codes(texts: Sequence[Any]) -> NDArray[np.int64]:
    codes = {text: digest_of(cells.key(str(text)).encode(errors="replace")) for text in set(texts)}
    return np.array([codes[text] for text in texts], np.int64)
