"""An Omniglot run on other dark-on-light handwriting, from files in mixed formats, 3 to 7 of each class.

    python benchmarks/handwriting.py OMNIGLOT RUN... [--ways N] [--tasks N]

The classes are Omniglot's test characters, and the digits of scikit-learn (UCI, by Alpaydin and Kaynak).
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from machine import describe
from PIL import Image
from sklearn.datasets import load_digits

import fewstep
from fewstep.analysis.uncertainty import estimate
from fewstep.data.benchmarks import omniglot

FORMS = (("jpg", "RGB"), ("PNG", "RGBA"), ("bmp", "L"), ("webp", "RGB"), ("tif", "CMYK"), ("png", "P"))
QUERIES = 10


def digits() -> list[list[Image.Image]]:
    """They are 8 px and fill their frame, so they are enlarged and given a margin, as a scan would have."""
    data, classes = load_digits(), [[] for _ in range(10)]
    for pixels, label in zip(data.images, data.target, strict=True):
        page = Image.new("L", (96, 96), 255)
        page.paste(Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).resize((64, 64)), (16, 16))
        classes[label].append(page)
    return classes


def accuracy(run: Path, classes: list[list[Image.Image]], ways: int, random: np.random.Generator) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEWSTEP_CACHE"] = f"{folder}/cache"
        for label in random.choice(len(classes), ways, replace=False):
            shots = random.integers(3, 8)
            for number, index in enumerate(random.permutation(len(classes[label]))[: shots + QUERIES]):
                (suffix, mode), side = FORMS[random.integers(len(FORMS))], int(random.integers(60, 200))
                path = Path(folder, "support" if number < shots else "queries", str(label), f"{number}.{suffix}")
                path.parent.mkdir(parents=True, exist_ok=True)
                classes[label][index].resize((side, side)).convert(mode).save(path)
        predictions = fewstep.adapt(run, f"{folder}/support").predict(f"{folder}/queries")
    return float(np.mean([each.prediction == Path(each.input).parent.name for each in predictions]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("omniglot", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--ways", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=30)
    arguments = parser.parse_args()
    files = omniglot.list_characters(arguments.omniglot)
    names = omniglot.vinyals_split()["test"]
    characters = [[Image.open(file.location).convert("L") for file in files[name]] for name in names]
    print(describe())
    for run in arguments.runs:
        for name, classes in (("characters", characters), ("digits", digits())):
            random = np.random.default_rng(0)
            score = estimate([[accuracy(run, classes, arguments.ways, random) for _ in range(arguments.tasks)]])
            print(f"{run.name:20}{arguments.ways} {name:12}{100 * score.mean:.1f} ± {100 * score.ci95:.1f}", flush=True)


if __name__ == "__main__":
    main()
