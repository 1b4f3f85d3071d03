"""Timing several pieces of work side by side, on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

Work = Callable[[], object]
Rounds = list[dict[str, float]]


def seconds(work: Work, least: float = 0.0) -> float:
    """The time of one call, averaged over at least `least` seconds."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < least:
        work()
        calls += 1
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def multiply_rate(device: torch.device | str = "cpu") -> float:
    """FLOP/s of the faster of PyTorch's two libraries: its BLAS can be far from a CPU's limit."""
    square, images = torch.randn(1024, 1024, device=device), torch.randn(32, 256, 16, 16, device=device)
    images, filters = images.contiguous(memory_format=torch.channels_last), images.new_ones(256, 256, 3, 3)
    works = {
        2 * 1024**3: lambda: square @ square,
        18 * 256 * images.numel(): lambda: F.conv2d(images, filters, padding=1),
    }
    return max(flops / seconds(work) for flops, work in works.items() for _ in range(30))


def take_turns(works: Mapping[str, Work], rounds: int, least: float = 0.3) -> Rounds:
    """Time each piece of work once in each round, after one call to warm it up."""
    for work in works.values():
        work()
    return [{name: seconds(work, least) for name, work in works.items()} for _ in range(rounds)]


def fastest(times: Rounds, names: list[str]) -> str:
    return min(names, key=lambda name: statistics.median(each[name] for each in times))


def ratio(times: Rounds, first: str, second: str) -> str:
    """The median and the quartiles of one time over another. Each round is compared with itself, so drift cancels."""
    low, middle, high = statistics.quantiles((each[first] / each[second] for each in times), method="inclusive")
    return f"{middle:.2f}× ({low:.2f}–{high:.2f})"


def show(times: Rounds, peer: str, flops: float = 0, device: torch.device | str = "cpu") -> None:
    """Print each time, its speed-up over the peer, and the share of the machine's rate at which it does `flops`."""
    rate = multiply_rate(device) if flops else 0
    print(f"{'':34}{'ms':>10}  speed-up (quartiles)" + (f"  share of {rate / 1e9:.0f} GFLOP/s" if flops else ""))
    for name in times[0]:
        median = statistics.median(each[name] for each in times)
        share = f"{flops / median / rate:8.0%}" if flops else ""
        print(f"{name:34}{1e3 * median:10.4g}  {ratio(times, peer, name):22}{share}", flush=True)
