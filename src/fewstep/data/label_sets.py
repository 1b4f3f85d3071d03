"""Several labels for one example: lists and sets in Python, and cells that hold a list or have a separator."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fewstep.data.tables.targets import usual_spellings
from fewstep.errors import FewstepError, advice

log = logging.getLogger("fewstep")

LabelSet = tuple[Hashable, ...]

_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(-?\d+)""")
_LIST = re.compile(rf"\[(?:\s*(?:{_ITEM.pattern})(?:\s*,|\s|(?=\])))*\s*\]")  # as Python, NumPy or JSON writes one


def holds_sets(labels: Sequence[Any]) -> bool:
    """Whether Python's labels are lists or sets. A tuple is one class, and a column of numbers is one label each."""
    kinds = [label for label in labels if isinstance(label, list | set | frozenset) or getattr(label, "ndim", 0) == 1]
    return any(isinstance(each, set | frozenset) or len(each) != 1 or isinstance(each[0], str) for each in kinds)


def python_sets(labels: Sequence[Any]) -> list[LabelSet]:
    lists = [each.tolist() if hasattr(each, "tolist") else each for each in labels]
    lists = [sorted(each, key=str) if isinstance(each, set | frozenset) else each for each in lists]
    lists = [each if isinstance(each, list) else [each] for each in lists]
    lists = [[item.item() if isinstance(item, np.generic) else item for item in each] for each in lists]
    items = [item for each in lists for item in each]
    if odd := [item for item in items if not isinstance(item, str | int)]:
        raise FewstepError(
            f"Each example has several labels, and one of them is {odd[0]!r:.60}. Give one class or one number for "
            "each example, or a list of texts or whole numbers."
        )
    if set(items) <= {0, 1} and len(set(map(len, lists))) == 1 and len(lists[0]) > 1:
        raise FewstepError("The labels are rows of 0 and 1. Give each example's class, or the list of its labels.")
    return [tuple(dict.fromkeys(each)) for each in lists]


def written_sets(labels: Sequence[Any], separator: str | None) -> list[LabelSet] | None:
    """Split labels that were written as text, or return None if each is one class. An empty separator says so."""
    texts = [label for label in labels if isinstance(label, str)]
    if separator == "" or not texts:
        return None
    if any(_LIST.fullmatch(text) for text in texts) and (separator or all(text[:1] == "[" for text in texts)):
        parts = [_items(str(label)) for label in labels]
        python_sets(parts)  # refuses rows of 0 and 1
    elif separator:
        parts = [list(_parts(str(label), separator)) for label in labels]
    else:
        _check_single(texts)
        return None
    usual = usual_spellings((each for items in parts for each in items if isinstance(each, str)), "The labels")
    return [tuple(dict.fromkeys(usual.get(each, each) for each in items)) for items in parts]


def _items(text: str) -> list[Any]:
    if not _LIST.fullmatch(text):
        return [text]
    return [int(number) if number else single or double for single, double, number in _ITEM.findall(text)]


def _parts(text: str, separator: str) -> Iterable[str]:
    return filter(None, map(str.strip, text.split(separator)))


def _check_single(labels: Sequence[str]) -> None:
    """Refuse labels that look like several. With a comma, which names often have, a part must be a label itself."""
    distinct = set(labels)
    for mark in ";|,":
        counts = Counter(part for label in distinct for part in set(_parts(label, mark)))
        joined = sorted(label for label in distinct if len(list(_parts(label, mark))) > 1)
        flags = f"--separator '{mark}'", "--separator ''"
        several, one = (advice(flag, flag.replace("--separator ", "separator=")) for flag in flags)
        for label in joined:
            if any(part in distinct or (mark != "," and counts[part] > 1) for part in _parts(label, mark)):
                raise FewstepError(
                    f"The label {label!r:.80} looks like several. Give {several}, or if it is one, {one}."
                )
        if joined and mark != ",":
            log.warning("The label %.80r is read as one class. If it is several labels, give %s.", joined[0], several)
