"""`fewstep adapt` on text against SetFit, with the same encoder and examples.

    python benchmarks/text.py TEXT_FOLDER SET... [--methods tuned frozen setfit] [--encoder NAME] [--validation]

SetFit runs with num_iterations=20 and otherwise its defaults, and needs `pip install setfit`. Its second figure is for
a head whose penalty is chosen on the validation file. Times are CPU seconds for adapting, and fewstep's include its
estimate. With one draw the interval is over the test texts, and with five it is over the draws. See text_sets.py.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from machine import describe
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from text_sets import ENCODER, draws, read

import fewstep


def setfit(encoder: str, support: pd.DataFrame, valid: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    started, model = time.process_time(), SetFitModel.from_pretrained(encoder)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, num_iterations=20, save_strategy="no", show_progress_bar=False)
        Trainer(model, settings, train_dataset=Dataset.from_dict(support.to_dict("list"))).train()
    seconds = time.process_time() - started
    x, checked, asked = (model.encode(list(part.text), show_progress_bar=False) for part in (support, valid, test))
    heads = [LogisticRegression(C=c, max_iter=2000).fit(x, support.label) for c in (0.1, 1, 10, 100, 1000)]
    best = max(heads, key=lambda head: head.score(checked, valid.label))
    scores = {"accuracy": model.model_head.score(asked, test.label), "with a tuned head": best.score(asked, test.label)}
    return {name: 100 * score for name, score in scores.items()} | {"seconds": seconds}


def own(encoder: str, tune: bool, support: pd.DataFrame, test: pd.DataFrame, outside: list[str]) -> dict[str, float]:
    started = time.process_time()
    model = fewstep.adapt(encoder, support, tune=tune)
    seconds, found = time.process_time() - started, model.predict_frame(test)
    right = found.prediction == test.label
    scores = {"accuracy": right.mean(), "estimate": model.summary["mean"], "mean probability": found.probability.mean()}
    if outside:
        both = pd.concat([found, model.predict_frame(pd.DataFrame({"text": outside}))])
        member, rejected = np.arange(len(both)) < len(found), both.familiarity < 0.05
        scores |= {"members rejected": rejected[member].mean(), "strangers rejected": rejected[~member].mean()}
        scores |= {f"AUROC of {name}": roc_auc_score(member, both[name]) for name in ("familiarity", "probability")}
    return {name: 100 * score for name, score in scores.items()} | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--methods", nargs="+", default=["frozen", "tuned", "setfit"])
    parser.add_argument("--encoder", default=ENCODER)
    parser.add_argument("--validation", action="store_true", help="score on the validation files, with other draws")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe())
    part = "valid" if given.validation else "test"
    for name in given.sets:
        valid, test = read(given.folder, name, "valid"), read(given.folder, name, part)
        outside = list(read(given.folder, name, f"outside-{part}").text) if name == "clinc150" else []
        for method in given.methods:
            runs = pd.DataFrame(
                setfit(given.encoder, support, valid, test)
                if method == "setfit"
                else own(given.encoder, method == "tuned", support, test, outside)
                for support in draws(given.folder, name, first_seed=100 * given.validation)
            )
            mean = runs.accuracy.mean()
            error = 2.776 * runs.accuracy.sem() if len(runs) > 1 else 1.96 * (mean * (100 - mean) / len(test)) ** 0.5
            rest = ", ".join(f"{key} {value:.1f}" for key, value in runs.mean().drop("accuracy").items())
            print(
                f"{name}, {method}: {mean:.1f} ± {error:.1f}, {rest}. Draws: {runs.accuracy.round(1).tolist()}",
                flush=True,
            )


if __name__ == "__main__":
    main()
