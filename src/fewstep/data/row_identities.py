"""Recognising a table's row by its values. Rows of small whole numbers and categories can be equal by chance.

An identity is two words: a digest of the row, and whether it is distinctive, so that an equal row must be a copy.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data import cells
from fewstep.data.identities import Identities, find_digests
from fewstep.data.schema import Schema

_CHANCE_PAIRS = 0.1  # the most pairs of equal rows that independent columns may be expected to give
_COMMON_SHARE = 0.05  # the most rows that may come in three groups or more, as they do when columns are not independent
_SURPRISE = math.log(1000)


def identify_rows(schema: Schema, values: NDArray[Any], answers: Sequence[Any], sizes: Sequence[int]) -> Identities:
    """`values` are as the columns' readers give them, in groups of `sizes`. `answers` are numbers or labels.

    The name of a row's task or class is no part of its identity, and nor is the order of a category's levels.
    """
    columns = [
        _text_codes([*column.levels, ""])[np.nan_to_num(each, nan=-1).astype(np.int64)]
        if column.kind == "category"
        else _number_codes(each)
        for column, each in zip(schema.columns, values.T, strict=True)
    ]
    if schema.task:
        columns.append(_text_codes(answers) if schema.classes else _number_codes(answers))
    digests = np.array([_digest(row.tobytes()) for row in np.column_stack(columns).astype("<i8")], np.int64)
    group = np.repeat(np.arange(len(sizes)), sizes)
    distinct, groups_with = np.unique(np.unique(np.column_stack([digests, group]), axis=0)[:, 0], return_counts=True)
    common = groups_with[np.searchsorted(distinct, digests)] > 2
    chance_pairs = len(digests) ** 2 / 2 * math.prod(map(_chance_of_agreeing, columns))
    varied = chance_pairs <= _CHANCE_PAIRS and common.mean() <= _COMMON_SHARE
    return np.column_stack([digests, ~common & varied])


def find_rows(rows: Identities, known: Identities) -> NDArray[np.int64]:
    """The place in `known` of the distinctive row that each is equal to, or −1."""
    places = find_digests(rows[:, 0], known[:, 0])
    return np.where(np.append(known[:, 1], 0)[places] > 0, places, -1)


def copied_groups(groups: Sequence[Identities], known: Identities, sizes: Sequence[int]) -> list[bool]:
    """Whether each group repeats one of the known groups, even if no single row of it is distinctive.

    They must share more rows than chance explains, judging by the rows shared with other groups: all but one or 2% of
    them. Where most rows come in one group only, half of them is enough, if that is four times as many.
    """
    if len(sizes) < 2:
        return [False] * len(groups)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    pairs, repeats = np.unique(np.column_stack([known[:, 0], owners]), axis=0, return_counts=True)
    known_digests, known_sizes = np.ascontiguousarray(pairs[:, 0]), np.array(sizes)
    mostly_own = 2 * (np.unique(known_digests, return_counts=True)[1] == 1).sum() > len(known)

    def copied(group: Identities) -> bool:
        digests, counts = np.unique(group[:, 0], return_counts=True)
        first = np.searchsorted(known_digests, digests)
        lengths = np.searchsorted(known_digests, digests, "right") - first
        hits = np.repeat(first - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
        shared = np.bincount(pairs[hits, 1], np.minimum(repeats[hits], np.repeat(counts, lengths)), len(sizes))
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
    counts = np.unique(codes, return_counts=True)[1]
    return float(((counts * (counts - 1)).sum() + 1) / (len(codes) * (len(codes) - 1) + 1))


def _number_codes(numbers: Any) -> NDArray[np.int64]:
    """In single precision, so that a table is the same after a program has saved it with fewer digits."""
    with np.errstate(over="ignore"):
        single = np.asarray(numbers, np.float32) + np.float32(0)  # −0 becomes 0
    return np.where(np.isnan(single), -1, single.view(np.int32)).astype(np.int64)


def _text_codes(texts: Sequence[Any]) -> NDArray[np.int64]:
    codes = {text: _digest(cells.key(str(text)).encode(errors="replace")) for text in set(texts)}
    return np.array([codes[text] for text in texts], np.int64)


def _digest(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)
