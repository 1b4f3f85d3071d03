"""Several labels for one example: lists and sets in Python, and cells that hold a list or have a separator."""

import contextlib
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fewstep.data.tables.targets import usual_spellings
from fewstep.errors import FewstepError, advice

log = logging.getLogger("fewstep")

LabelSet = tuple[Hashable, ...]

_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(-?\d+)""")
_LIST = re.compile(rf"\[(?:\s*(?:{_ITEM.pattern})(?:\s*,|\s|(?=\])))*\s*\]")  # as Python or NumPy prints one


def holds_sets(labels: Sequence[Any], expected: bool) -> bool:
    """Whether Python's labels are lists or sets. A tuple is one class.

    Unless sets are `expected`, a list of one number is one label too, as in a column of them.
    """
    sets = [label for label in labels if isinstance(label, list | set | frozenset) or getattr(label, "ndim", 0) == 1]
    return any(
        expected or isinstance(each, set | frozenset) or len(each) != 1 or isinstance(each[0], str) for each in sets
    )


def python_sets(labels: Sequence[Any], known: Collection[Hashable] = ()) -> list[LabelSet]:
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
    is_known = set(items) <= set(known) and all(len(set(each)) == len(each) for each in lists)
    if set(items) <= {0, 1} and len(set(map(len, lists))) == 1 and len(lists[0]) > 1 and not is_known:
        raise FewstepError("The labels are rows of 0 and 1. Give each example's class, or the list of its labels.")
    return [tuple(dict.fromkeys(each)) for each in lists]


def written_sets(
    labels: Sequence[Any], separator: str | None, known: Collection[Hashable] = ()
) -> list[LabelSet] | None:
    """Split labels that were written as text, or return None if each is one class. An empty separator says so.

    `known` are a model's classes, if it has some already.
    """
    texts = {label for label in labels if isinstance(label, str)}
    if separator == "" or not texts:
        return None
    lists, parts = {text: items for text in texts if (items := _items(text)) is not None}, list[list[Any]]()
    if not lists and not separator:
        _check_single(texts, known)
        return None
    for label in labels:
        parts.append(lists.get(label, list(_parts(label, separator)) if separator and label in texts else [label]))
    python_sets(parts, known)  # refuses rows of 0 and 1
    usual = usual_spellings((each for items in parts for each in items if isinstance(each, str)), "The labels")
    return [tuple(dict.fromkeys(usual.get(each, each) for each in items)) for items in parts]


def _items(text: str) -> list[Any] | None:
    if text.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return list(json.loads(text))
    if not _LIST.fullmatch(text):
        return None
    return [int(number) if number else single or double for single, double, number in _ITEM.findall(text)]


def _parts(text: str, separator: str) -> Iterable[str]:
    return filter(None, map(str.strip, text.split(separator)))


def _check_single(labels: set[str], known: Collection[Hashable]) -> None:
    """Refuse labels that look like several. With a comma, which names often have, a part must be a label itself."""
    distinct = labels | set(map(str, known))
    for mark in ";|,":
        counts = Counter(part for label in distinct for part in set(_parts(label, mark)))
        joined = sorted(label for label in labels - set(known) if len(list(_parts(label, mark))) > 1)
        flags = f"--separator '{mark}'", "--separator ''"
        several, one = (advice(flag, flag.replace("--separator ", "separator=")) for flag in flags)
        for label in joined:
            if any(part in distinct or (mark != "," and counts[part] > 1) for part in _parts(label, mark)):
                raise FewstepError(
                    f"The label {label!r:.80} looks like several. Give {several}, or if it is one, {one}."
                )
        if joined and mark != ",":
            log.warning("The label %.80r is read as one class. If it is several labels, give %s.", joined[0], several)
