"""The tiny runs and models that each format version keeps in tests/fixtures.

After raising the format's version, write its fixture once with:

    python tests/saved_files.py tests/fixtures/vN
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import machines
from tiny_encoder import save_encoder, sentences

import fewstep

_TINY = {"engine": "plain", "iterations": 4, "validate_every": 2, "validation_episodes": 2, "test_episodes": 3}


def frame(rows):
    return pd.DataFrame(rows[1:], columns=rows[0]).drop(columns="noise")


def pairs(shape, classes, first=0):
    """Three examples of each class, as a fixed function of their position."""
    waves = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    numbers = range(3 * first, 3 * (first + classes))
    return [((np.sin((n // 3 + 1) * waves) * 0.4 + np.sin(n * waves**2) * 0.1 + 0.5), f"c{n // 3}") for n in numbers]


_TWO_WAY = {"ways": 2, "width": 2, "queries": 1, "test_queries": 1}
# For each kind: the settings of its run, a support set, and an input.
CASES = {
    "table": (
        {"data": frame(machines(6)), "task": "machine", "target": "power", "shots": 5, "width": 4, "method": "ridge"},
        frame(machines(1, first=99))[:10],
        frame(machines(1, first=99))[10:11],
    ),
    "gp": (
        {"data": frame(machines(6)), "task": "machine", "target": "power", "shots": 5},
        frame(machines(1, first=99))[:10],
        frame(machines(1, first=99))[10:11],
    ),
    "images": (
        {"data": pairs((16, 16), 6), "image_size": 16, "channels": 1, "method": "gap", **_TWO_WAY},
        pairs((16, 16), 2, first=6),
        pairs((16, 16), 1, first=8)[0][0],
    ),
    "vectors": (
        {"data": pairs((5,), 6), "method": "alfa", **_TWO_WAY, "width": 6},
        pairs((5,), 2, first=6),
        pairs((5,), 1, first=8)[0][0],
    ),
    "policy": (
        {"recipe": "navigation", "method": "gap", "width": 4, "rollouts": 2, "batch_size": 2, "horizon": 5},
        [0.3, -0.2],
        [0.5, 0.25],
    ),
}


def train(kind, folder, **changes):
    return fewstep.train(out=folder, quiet=True, **_TINY | CASES[kind][0] | changes)


def answer(kind, model):
    if kind == "policy":
        return model.act(CASES[kind][2]).tolist()
    (each,) = model.predict(CASES[kind][2])
    return list(each.probabilities or [each.prediction])


def text_answer(model):
    """What the model, and the model with a further class, say of a text of several windows."""
    found = [
        each.predict(" ".join(sentences(2, seed=1)[0]))[0] for each in (model, model.add(*sentences(5, ["repair"])))
    ]
    return [value for each in found for value in (*each.probabilities, each.familiarity)]


if __name__ == "__main__":
    (out := Path(sys.argv[1])).mkdir()
    expected = {}
    for kind, (_, support, _) in CASES.items():
        result = train(kind, out / kind)
        for name in ("report.html", "scores.json", ".fewstep.lock"):
            (out / kind / name).unlink(missing_ok=True)
        (model := fewstep.adapt(out / kind, support)).save(out / f"{kind}.fewstep")
        expected[kind] = {"mean": result.mean, "answer": answer(kind, model)}
    with tempfile.TemporaryDirectory() as folder:
        encoder = save_encoder(Path(folder, "encoder"), dense=True, width=8)
        fewstep.adapt(encoder, *sentences(7), tune=False).save(out / "text.fewstep")
    expected["text"] = {"answer": text_answer(fewstep.load(out / "text.fewstep"))}
    (out / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
