"""Recognising a table's row by its values. Rows of small whole numbers and categories can be equal by chance.

An identity is two pairs of words. Each is a digest of the row, and whether an equal row must be a copy. The first
digest takes the cells in the order of the columns' names. The second takes them in any order, so that it survives
renaming, but it cannot tell the answers 1, 2, 3 from 3, 2, 1.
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
_COMMON_SHARE = 0.05  # the most rows that may come in three groups or more, as they do when columns are not independent
_SURPRISE = math.log(1000)
_DISTINCTIVE = 2
_RARE = 1  # only by columns that are constant in a task, so that it is evidence with others but not alone
_DESIGNED = -1  # in this table two tasks may share half of their rows, by their design and a few possible answers
_DIGESTS = (slice(0, 2), slice(2, 4))


def identify_rows(schema: Schema, values: NDArray[Any], answers: Sequence[Any], sizes: Sequence[int]) -> Identities:
    """`values` are as the columns' readers give them, in groups of `sizes`. `answers` are numbers or labels.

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
        differing = _equal_pairs(_in_order(columns[:-1], len(values))) - _equal_pairs(_in_order(columns, len(values)))
        agreeing = _chance_of_agreeing(columns[-1])
        by_design = differing * agreeing / max(1 - agreeing, 1e-9)
    group = np.repeat(np.arange(len(sizes)), sizes)
    # Columns such as a patient's age make common rows look rare, although two patients of one age share them all.
    within = [codes for codes in columns if np.diff(codes)[np.diff(group) == 0].any()]
    usual = _are_common(_in_order(within or columns, len(values)), group)
    designed = by_design > _COMMON_SHARE * len(values) or usual.mean() > 0.5
    words = []
    for digests, chances in (
        (_in_order(columns, len(values)), list(map(_chance_of_agreeing, columns))),
        (sum(map(mixed, columns), np.zeros(len(values), np.int64)), _chances_in_any_column(columns)),
    ):
        common = _are_common(digests, group)
        chance_pairs = max(len(digests) ** 2 / 2 * math.prod(chances), by_design)
        varied = chance_pairs <= _CHANCE_PAIRS and common.mean() <= _COMMON_SHARE
        marks = np.where(~common & varied, np.where(usual, _RARE, _DISTINCTIVE), _DESIGNED if designed else 0)
        words += [digests, marks]
    return np.column_stack(words)


def find_rows(rows: Identities, known: Identities, any_order: bool = False, rare: bool = False) -> NDArray[np.int64]:
    """The place in `known` of the distinctive row that each is equal to, or −1. The options admit weaker evidence."""
    found = np.full(len(rows), -1)
    for digest in _DIGESTS[: 1 + any_order]:
        digests, marks = known[:, digest].T
        places = find_digests(rows[:, digest.start], digests)
        counts = np.append(marks, 0)[places] >= (_RARE if rare else _DISTINCTIVE)
        found = np.where((found < 0) & counts, places, found)
    return found


def repeated_groups(groups: Sequence[Identities], known: Identities, sizes: Sequence[int]) -> NDArray[np.bool_]:
    """Whether each group repeats one of the known groups, even if no single row of it is distinctive."""
    by_each = [_copied_groups([group[:, digest] for group in groups], known[:, digest], sizes) for digest in _DIGESTS]
    return np.asarray(np.any(by_each, axis=0))


def _copied_groups(groups: Sequence[Identities], known: Identities, sizes: Sequence[int]) -> list[bool]:
    """They must share more rows than chance explains, judging by the rows shared with other groups: all but one or 2%
    of them. Where most rows come in one group only, half of them is enough, if that is four times as many.
    """
    if len(sizes) < 2:
        return [False] * len(groups)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    pairs, repeats = np.unique(np.column_stack([known[:, 0], owners]), axis=0, return_counts=True)
    known_digests, known_sizes = np.ascontiguousarray(pairs[:, 0]), np.array(sizes)
    mostly_own = 2 * (np.unique(known_digests, return_counts=True)[1] == 1).sum() > len(known)
    mostly_own &= _DESIGNED not in known[:, 1]

    def copied(group: Identities) -> bool:
        digests, counts = np.unique(group[:, 0], return_counts=True)
        here, hits = matching_pairs(digests, known_digests)
        shared = np.bincount(pairs[hits, 1], np.minimum(repeats[hits], counts[here]), len(sizes))
        totals = np.maximum(known_sizes, len(group))
        ranked = np.argsort(-shared / totals, kind="stable")
        best, rival = ranked[0], ranked[:3][-1]  # the second may be one more copy
        share, by_chance = shared[best] / totals[best], (shared[rival] + 1) / (totals[rival] + 2)
        nearly_all = totals[best] - shared[best] <= max(1, totals[best] / 50)
        if not nearly_all and not (mostly_own and share >= 0.5 and share >= 4 * by_chance):
            return False
        surprise = totals[best] * _divergence(share, by_chance)
        return bool(surprise > _SURPRISE + math.log(len(sizes)))

    return list(map(copied, groups))


def _divergence(share: float, chance: float) -> float:
    """By Chernoff's bound, n trials give this `share` of hits with a probability below exp(−n · divergence)."""
    if share <= chance:
        return 0.0
    return sum(p * math.log(p / q) for p, q in ((share, chance), (1 - share, 1 - chance)) if p > 0)


def _chance_of_agreeing(codes: NDArray[np.int64]) -> float:
    """That two rows have the same value in this column."""
    return (2 * _equal_pairs(codes) + 1) / (len(codes) * (len(codes) - 1) + 1)


def _chances_in_any_column(columns: Sequence[NDArray[np.int64]]) -> list[float]:
    """For each column, a bound on the chance that one row's value is somewhere in another row."""
    rows, tallies = len(columns[0]), [np.unique(codes, return_counts=True) for codes in columns]
    distinct, kinds = np.unique(np.concatenate([codes for codes, _ in tallies]), return_inverse=True)
    totals = np.bincount(kinds, np.concatenate([counts for _, counts in tallies]))
    pairs = (counts @ (totals[np.searchsorted(distinct, codes)] - 1) for codes, counts in tallies)
    return [min(1.0, (float(count) + 1) / (rows * (rows - 1) + 1)) for count in pairs]


def _in_order(columns: Sequence[NDArray[np.int64]], rows: int) -> NDArray[np.int64]:
    return functools.reduce(lambda digests, codes: mixed(digests + codes), columns, np.zeros(rows, np.int64))


def _are_common(digests: NDArray[np.int64], group: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether each row comes in three groups or more."""
    distinct, groups_with = np.unique(np.unique(np.column_stack([digests, group]), axis=0)[:, 0], return_counts=True)
    return np.asarray(groups_with[np.searchsorted(distinct, digests)] > 2)


def _equal_pairs(codes: NDArray[np.int64]) -> int:
    counts = np.unique(codes, return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2


def mixed(codes: NDArray[np.int64]) -> NDArray[np.int64]:
    """SplitMix64 of each. A sum of these is a digest of the codes in any order."""
    bits = codes.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits.view(np.int64)


def number_codes(numbers: Any) -> NDArray[np.int64]:
    """In single precision, so that a table is the same after a program has saved it with fewer digits."""
    with np.errstate(over="ignore"):
        single = np.asarray(numbers, np.float32) + np.float32(0)  # −0 becomes 0
    return np.where(np.isnan(single), -1, single.view(np.int32)).astype(np.int64)


def text_codes(texts: Sequence[Any]) -> NDArray[np.int64]:
    codes = {text: digest_of(cells.key(str(text)).encode(errors="replace")) for text in set(texts)}
    return np.array([codes[text] for text in texts], np.int64)
