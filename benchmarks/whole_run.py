"""Where the time of a whole `fewstep train` goes at 84 px, beside its updates.

    python benchmarks/whole_run.py PHOTOS [--width 32] [--crop 8] [--jitter 0.4]

PHOTOS holds class folders. It makes a short run of the recipe mini-imagenet-paper-1shot, and scales each part to a run
of 8,000 iterations with the recipe's validations and test.
"""

import argparse
import collections
import tempfile
import time
from collections.abc import Callable
from unittest import mock

from machine import describe

import fewstep
from fewstep.experiments import reports, supervised
from fewstep.experiments.resolve import resolve
from fewstep.training import trainer

RECIPE, ITERATIONS, SHORT, TASKS = "mini-imagenet-paper-1shot", 8000, 40, 50

spent: dict[str, list[float]] = collections.defaultdict(list)


def timed(owner: object, name: str) -> mock._patch:
    function: Callable = getattr(owner, name)

    def wrapper(*arguments: object, **options: object) -> object:
        start, result = time.perf_counter(), function(*arguments, **options)
        spent[name].append(time.perf_counter() - start)
        return result

    return mock.patch.object(owner, name, wrapper)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--crop", type=int)
    parser.add_argument("--jitter", type=float)
    given = vars(parser.parse_args())
    parts = [(trainer.TaskReader, "draw"), (trainer.Trainer, "_update"), (trainer, "score_share")]
    parts += [(supervised, "test_scores"), (supervised, "result_with_baselines"), (reports, "write_report")]
    for owner, name in parts:
        timed(owner, name).start()
    with tempfile.TemporaryDirectory() as out:
        sizes = {"iterations": SHORT, "validation_episodes": TASKS, "test_episodes": TASKS}
        fewstep.train(RECIPE, out=out, quiet=True, **given, **sizes)
    recipe = resolve(RECIPE, {}).training
    validated = ITERATIONS / recipe.validate_every * recipe.validation_episodes
    seconds = {
        "updates": sum(spent["_update"][1:]) / (SHORT - 1) * ITERATIONS,
        "compiling": spent["_update"][0],
        "sampling and augmentation": sum(spent["draw"][1:]) / (SHORT - 1) * ITERATIONS,
        "validation": sum(spent["score_share"]) / TASKS * validated,
        "test": sum(spent["test_scores"]) / TASKS * recipe.test_episodes,
        "baselines": sum(spent["result_with_baselines"]) / TASKS * recipe.test_episodes,
        "report": sum(spent["write_report"]),
    }
    print(describe(), given, sep="\n")
    for name, value in seconds.items():
        print(f"{name:28}{value:8.0f} s{value / sum(seconds.values()):7.1%}")


if __name__ == "__main__":
    main()
