"""What every classifier can do: reject strangers, grow, take several labels, and cope with many classes.

    python benchmarks/classifiers.py strangers BIRDS [--images 25 --half 1 --tasks 100]
    python benchmarks/classifiers.py copies SIGNS --tracks --half 0
    python benchmarks/classifiers.py growth|labels TEXT_FOLDER
    python benchmarks/classifiers.py embeddings TEXT_FOLDER|BIRDS OUT.npz    (for vectors.py)
    python benchmarks/classifiers.py scale

See features.py for the images, and text_sets.py for the texts.
"""

import argparse
import logging
import resource
import time
from pathlib import Path

import features
import numpy as np
import pandas as pd
import torch
from machine import describe
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from text_sets import ENCODER, read

import fewstep
from fewstep.deploy.known_examples import linked_copies
from fewstep.training.intervals import ci95


def show(rows: list[dict[str, float]]) -> None:
    for name, values in pd.DataFrame(rows).items():
        print(f"{name}: {100 * values.mean():.1f} ± {100 * ci95(values.tolist()):.1f}")


def strangers(given: argparse.Namespace) -> None:
    """5-way 5-shot tasks, in which the images of all other classes are the strangers."""
    images, random, rows = features.read(given), np.random.default_rng(0), []
    for _ in range(given.tasks):
        support, queries = features.draw(random, images, shots=5)
        x, y = images.features[np.concatenate(support)], features.labels(support)
        asked = np.setdiff1d(np.arange(len(images.features)), np.concatenate(support))
        model, member = fewstep.adapt("vectors", x, y, method="discriminant"), np.isin(asked, np.concatenate(queries))
        outputs = model.outputs(images.features[asked], familiarity=True)
        own, softmax = (
            roc_auc_score(member, each) for each in (outputs["familiarity"], outputs["probabilities"].amax(1))
        )
        rejected = outputs["familiarity"].numpy() < 0.05
        rows.append({"AUROC of familiarity": own, "AUROC of the softmax": softmax, "lead": own - softmax})
        rows[-1] |= {"members rejected": rejected[member].mean(), "strangers rejected": rejected[~member].mean()}
    show(rows)


def copies(given: argparse.Namespace) -> None:
    """How often an added image is grouped with a model's own: a frame of the same video, and one of another."""
    images = features.read(given)
    for near in (0.2, 0.3, 0.4, 0.5, 0.6):
        random, rows = np.random.default_rng(0), []
        for _ in range(given.tasks):
            support, queries = features.draw(random, images, tracks=2, frames=True)
            old, y = [each[1:] for each in support], torch.arange(5)
            x = images.features[[*np.concatenate(old), *(each[0] for each in (*support, *queries))]]
            count = len(x) - 10
            groups = linked_copies(x, torch.cat([features.labels(old), y, y]), torch.arange(len(x)), count, near)
            same, other = (groups[count:] < count).view(2, 5).double().mean(1).tolist()
            rows.append({f"at {near}, same video": same, f"at {near}, another video": other})
        show(rows)


def growth(given: argparse.Namespace) -> None:
    """Tune on four fifths of Banking77's classes and add the rest, against tuning on all."""
    support, test = (read(given.folder, "banking77", part) for part in ("5shot", "test"))
    late = sorted(set(support.label))[::5]
    models = {
        "grown": fewstep.adapt(ENCODER, support[~support.label.isin(late)]).add(support[support.label.isin(late)]),
        "afresh": fewstep.adapt(ENCODER, support),
    }
    right = pd.DataFrame({name: each.predict_frame(test).prediction == test.label for name, each in models.items()})
    right = right.astype(float).assign(lost=lambda rows: rows.afresh - rows.grown)
    for name, rows in {"all": right, "old": right[~test.label.isin(late)], "new": right[test.label.isin(late)]}.items():
        show(rows.add_prefix(f"{name} classes, ").to_dict("records"))


def labels(given: argparse.Namespace) -> None:
    """Texts that join one to three queries of twelve CLINC150 intents: 60 to adapt to, and 600 to test."""
    random = np.random.default_rng(0)

    def joined(part: str, count: int) -> tuple[list[str], list[list[str]]]:
        by_intent = read(given.folder, "clinc150", part).groupby("label").text.agg(list)[::13]
        sets = [random.choice(by_intent.index, random.integers(1, 4), replace=False).tolist() for _ in range(count)]
        return [", and ".join(random.choice(by_intent[each]) for each in names) for names in sets], sets

    (texts, sets), (asked, truth), binarizer = joined("train", 60), joined("test", 600), MultiLabelBinarizer()
    for tune in (True, False):
        model = fewstep.adapt(ENCODER, texts, sets, tune=tune)
        print(f"tuned {tune}: F1 {model.evaluate(asked, truth).f1:.1%}, estimated {model.summary['f1']:.1%}")
    x, queries, y = embedded(model, texts), embedded(model, asked), binarizer.fit_transform(sets)
    peers = (
        OneVsRestClassifier(LogisticRegression(C=c, class_weight="balanced")).fit(x, y) for c in (0.01, 0.1, 1, 10)
    )
    best = max(f1_score(binarizer.transform(truth), each.predict(queries), average="micro") for each in peers)
    print(f"scikit-learn on the frozen features, with its best cost on the test: F1 {best:.1%}")


def embedded(model: fewstep.Model, texts: list[str]) -> np.ndarray:
    return model.extractor(torch.from_numpy(model.format.stack(list(map(model.format.token_ids, texts))))).numpy()


def embeddings(given: argparse.Namespace) -> None:
    """Save the features of class folders, or of 60 queries of every fourth class of Banking77."""
    if (given.folder / "banking77-train.csv").exists():
        rows = read(given.folder, "banking77", "train").groupby("label").head(60)
        rows = rows[rows.label.isin(sorted(set(rows.label))[::4])]
        x, y = embedded(fewstep.adapt(ENCODER, rows[::20], tune=False), list(rows.text)), pd.factorize(rows.label)[0]
    else:
        images = features.read(given)
        x, y = images.features, features.labels([np.concatenate(each) for each in images.classes])
    np.savez(given.out, x=x, y=y)


def scale() -> None:
    random, y = np.random.default_rng(0), np.arange(50_000) % 1000
    x = (random.normal(size=(1000, 384))[y] + 3 * random.normal(size=(50_000, 384))).astype(np.float32)
    started = time.perf_counter()
    model = fewstep.adapt("vectors", x, y)
    own, started = time.perf_counter() - started, time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    LogisticRegression(max_iter=20).fit(x, y)
    print(f"50,000 vectors of 384 numbers in 1,000 classes: {own:.1f} s, {peak:.0f} MB, by {model.summary['method']}")
    print(
        f"One fit of scikit-learn's logistic regression, with at most 20 steps: {time.perf_counter() - started:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    for part in (strangers, copies, embeddings):
        features.add_arguments(last := parts.add_parser(part.__name__), image_size=112)
    last.add_argument("out", type=Path)
    for part in (growth, labels):
        parts.add_parser(part.__name__).add_argument("folder", type=Path)
    parts.add_parser("scale")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe())
    scale() if given.part == "scale" else globals()[given.part](given)


if __name__ == "__main__":
    main()
