"""MAML's meta-gradient in each peer library, in its usual idiom. Each leaves the batch's mean in `.grad`."""

import importlib.util
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

import fewstep

Peer = Callable[[nn.Module, Sequence[fewstep.Episode], int, float], object]


def with_higher(
    model: nn.Module, episodes: Sequence[fewstep.Episode], steps: int, rate: float, loss: Callable = F.cross_entropy
) -> float:
    import higher

    inner, total = torch.optim.SGD(model.parameters(), lr=rate), 0
    for support_x, support_y, query_x, query_y in episodes:
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (fast, optimizer):
            for _ in range(steps):
                optimizer.step(loss(fast(support_x), support_y))
            (part := loss(fast(query_x), query_y) / len(episodes)).backward()
        total += part.detach()
    return float(total)


def with_learn2learn(model: nn.Module, episodes: Sequence[fewstep.Episode], steps: int, rate: float) -> None:
    from learn2learn.algorithms.maml import MAML

    for support_x, support_y, query_x, query_y in episodes:
        fast = MAML(model, lr=rate).clone()
        for _ in range(steps):
            fast.adapt(F.cross_entropy(fast(support_x), support_y))
        (F.cross_entropy(fast(query_x), query_y) / len(episodes)).backward()


def with_torchopt(model: nn.Module, episodes: Sequence[fewstep.Episode], steps: int, rate: float) -> None:
    import torchopt

    start = torchopt.extract_state_dict(model, by="reference", detach_buffers=True)
    for support_x, support_y, query_x, query_y in episodes:
        optimizer = torchopt.MetaSGD(model, lr=rate)
        for _ in range(steps):
            optimizer.step(F.cross_entropy(model(support_x), support_y))
        (F.cross_entropy(model(query_x), query_y) / len(episodes)).backward()
        torchopt.recover_state_dict(model, start)


def installed() -> dict[str, Peer]:
    libraries = {"higher": with_higher, "learn2learn": with_learn2learn, "torchopt": with_torchopt}
    return {name: peer for name, peer in libraries.items() if importlib.util.find_spec(name)}
