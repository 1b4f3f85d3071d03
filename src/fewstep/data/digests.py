"""64-bit digests of examples, and searching for equal ones."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Identities = NDArray[np.int64]  # one row per example: its digest, then whatever else its kind needs to recognise it


def digest_of(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def find_digests(digests: NDArray[np.int64], known: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the index in `known` of each digest, or −1 if it is absent."""
    if not len(known):
        return np.full(len(digests), -1)
    order = np.argsort(known, kind="stable")
    indices = order[np.searchsorted(known[order], digests).clip(max=len(known) - 1)]
    return np.where(known[indices] == digests, indices, -1)


def matching_pairs(digests: NDArray[np.int64], known: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices (i, j) of all pairs with `digests[i] == known[j]`. `known` must be sorted."""
    first = np.searchsorted(known, digests)
    lengths = np.searchsorted(known, digests, "right") - first
    in_known = np.repeat(first - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
    return np.repeat(np.arange(len(digests)), lengths), in_known
