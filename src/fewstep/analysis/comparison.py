"""Comparing methods over several seeds on the same tasks: means, paired differences, and training times."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.analysis.uncertainty import Estimate, estimate
from fewstep.errors import option
from fewstep.training.evaluation import better_sign, metric_label, two_digits

Floats = NDArray[np.float64]
CLOCKS = ("training_seconds", "cpu_seconds")
BY_STEPS = "Return against adaptation steps"


@dataclass(frozen=True)
class Entry:
    """One method's runs. Every array has a row per seed."""

    method: str
    scores: Floats  # by test task
    validation: Floats  # by validation, in order
    clocks: Mapping[str, Floats]  # the time spent training up to each validation
    returns: Floats | None = None  # for a policy: by number of adaptation steps, and test task

    @property
    def by_steps(self) -> list[Estimate]:
        return [] if self.returns is None else [estimate(scores) for scores in self.returns.swapaxes(0, 1)]

    @property
    def estimate(self) -> Estimate:
        return estimate(self.scores)

    def seconds(self, clock: str) -> float:
        return float(self.clocks[clock][:, -1].mean())


@dataclass(frozen=True)
class Difference:
    first: Entry
    second: Entry
    estimate: Estimate  # of first − second
    better: str | None  # None within noise, or if a run diverged
    level: float  # the best validation score that both reach
    seconds: Mapping[str, list[float]]  # by clock: when the first and the second reach it

    @property
    def within_noise(self) -> bool:
        return self.better is None and math.isfinite(self.estimate.mean)

    @property
    def verdict(self) -> str:
        if self.better is None:
            return "within noise" if self.within_noise else "not finite"
        return f"{self.better} is better{' on this seed' if len(self.first.scores) == 1 else ''}"

    @property
    def times(self) -> str:
        """The times at which the two reach `level`. One that is met at the first validation is an upper bound."""
        clock = CLOCKS[0]
        return " and ".join(
            ("at most " if seconds <= entry.clocks[clock][:, 0].mean() else "") + duration(seconds)
            for entry, seconds in zip((self.first, self.second), self.seconds[clock], strict=True)
        )


@dataclass(frozen=True)
class Comparison:
    metric: str
    seeds: Sequence[int]
    entries: Sequence[Entry]
    conditions: Mapping[str, Any]  # the test's settings, which are the same for all
    normalizations: Mapping[str, str]

    def differences(self) -> list[Difference]:
        return [self._difference(*pair) for pair in itertools.combinations(self.entries, 2)]

    def record(self) -> dict[str, Any]:
        policies = self.metric == "return"
        methods = [
            {
                "method": entry.method,
                **vars(entry.estimate),
                "by_seed": entry.scores.mean(1).tolist(),
                "normalization": self.normalizations[entry.method],
                **{clock: entry.seconds(clock) for clock in CLOCKS},
                **({"by_steps": [{"steps": k, **vars(e)} for k, e in enumerate(entry.by_steps)]} if policies else {}),
            }
            for entry in self.entries
        ]
        differences = [
            {
                "first": pair.first.method,
                "second": pair.second.method,
                **vars(pair.estimate),
                "within_noise": pair.within_noise,
                "better": pair.better,
                "equal_at": {"validation": pair.level, **pair.seconds},
            }
            for pair in self.differences()
        ]
        counts = {"seeds": list(self.seeds), "counts_seeds": len(self.seeds) > 1}
        return {"metric": self.metric, **self.conditions, **counts, "methods": methods, "differences": differences}

    def tables(self) -> dict[str, list[list[str]]]:
        """Format the results as tables of text, each with its header first."""
        accuracy = self.metric == "accuracy"
        unit, form = (100, ".2f") if accuracy else (1, ".4g")
        methods = [["method", metric_label(self.metric), "by seed", "training", "BatchNorm"]]
        for entry in self.entries:
            mean = f"{unit * entry.estimate.mean:{form}} ± {unit * entry.estimate.ci95:{form}}"
            by_seed = "  ".join(f"{unit * value:{form}}" for value in entry.scores.mean(1))
            time = duration(entry.seconds(CLOCKS[0]))
            methods.append([entry.method, mean, by_seed, time, self.normalizations[entry.method]])
        pairs = [["pair", "difference", "verdict", "time to equal validation"]]
        for pair in self.differences():
            pairs.append([
                f"{pair.first.method} − {pair.second.method}",
                f"{unit * pair.estimate.mean:+{form}} ± {unit * pair.estimate.ci95:{form}}",
                pair.verdict,
                f"{pair.times}, to {unit * pair.level:.3g}{'%' if accuracy else ''}",
            ])  # fmt: skip
        tables = {"Methods": methods} | ({"Paired differences": pairs} if pairs[1:] else {})
        if self.metric != "return":
            return tables
        rows = [
            [e.method, *(f"{each.mean:.4g} ± {two_digits(each.ci95)}" for each in e.by_steps)] for e in self.entries
        ]
        header = ["return after", *(steps_text(k) for k in range(len(rows[0]) - 1))]
        return tables | {"Methods": [row[:-1] for row in methods], BY_STEPS: [header, *rows]}

    def heading(self) -> str:
        if self.metric == "return":
            text = "The same {episodes} test tasks for every run, after {steps} step(s) of {rollouts} rollouts."
            return text.format(**self.conditions)
        ways, shots, episodes, tuner = (self.conditions[key] for key in ("ways", "shots", "episodes", "fine_tuner"))
        shape = f"{ways}-way {shots}-shot" if ways else f"{shots}-shot" if shots else "Meta-Dataset"
        under = (
            f", under the fine-tuner {tuner}. In validation, each method adapts as it does in training" if tuner else ""
        )
        return (
            f"The same {episodes} {shape} test tasks for every run{under}. {self.conditions.get('caveat', '')}".strip()
        )

    def caveat(self) -> str:
        if len(self.seeds) == 1:
            return (
                "One seed: the 95% intervals count tasks only, and another seed may differ by more. "
                f"Add {option('seeds')}."
            )
        many = " With many pairs, expect one in twenty to pass by chance." if len(self.entries) > 3 else ""
        return f"The 95% intervals count the variation between {len(self.seeds)} seeds and between tasks.{many}"

    def _difference(self, first: Entry, second: Entry) -> Difference:
        sign = better_sign(self.metric)
        gap = estimate(first.scores - second.scores)
        better = (first if sign * gap.mean > 0 else second).method if gap.excludes_zero else None
        curves = [np.nan_to_num(sign * entry.validation.mean(0), nan=-np.inf) for entry in (first, second)]
        level = min(curve.max() for curve in curves)
        reached = [(entry, np.argmax(curve >= level)) for entry, curve in zip((first, second), curves, strict=True)]
        seconds = {clock: [float(entry.clocks[clock][:, at].mean()) for entry, at in reached] for clock in CLOCKS}
        return Difference(first, second, gap, better, float(sign * level), seconds)


def steps_text(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"


def duration(seconds: float) -> str:
    if math.isnan(seconds):
        return "unknown"
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:.0f} min"
