"""Time prediction and tuning with pretrained backbones, beside the tools that users would otherwise take.

    python benchmarks/pretrained.py PHOTOS TEXTS.csv [--parts photos texts photo_tuning text_tuning]

PHOTOS holds class folders, and TEXTS.csv has the columns text and label. It needs sentence-transformers.
Prediction starts from files and from strings on every side. Tuning's peer is the same weights, batch and loss in plain
transformers, with peft for the adapters, both in float32 and under autocast.
"""

import argparse
import csv
import itertools
import logging
import random
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import timing
import torch
import torch.nn.functional as F
import transformers
from machine import describe
from torch.utils.flop_counter import FlopCounterMode

import fewstep
from fewstep.devices import mixed_precision
from fewstep.engine.allocator import keep_freed_memory
from fewstep.learners.tuning import TuningLearner, prototype_loss
from fewstep.training.support_tuning import Tuning

DINO, MINILM = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
PHOTO_STEPS, TEXT_STEPS = 3, 10

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("photos", type=Path)
parser.add_argument("texts", type=Path)
parser.add_argument("--parts", nargs="+", default=["photos", "texts", "photo_tuning", "text_tuning"])
options = parser.parse_args()


def photo_files() -> tuple[list[Path], list[int]]:
    folders = sorted(each for each in options.photos.iterdir() if each.is_dir())[:5]
    return [file for each in folders for file in sorted(each.iterdir())[:5]], [n // 5 for n in range(25)]


def labelled_texts(count: int) -> tuple[list[str], list[str]]:
    with options.texts.open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), count)
    return [row["text"] for row in rows], [row["label"] for row in rows]


def session_of(model: fewstep.Model) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        model.export(Path(folder, "model.onnx"))
        return onnxruntime.InferenceSession(Path(folder, "model.onnx"), settings)


def probabilities(model: fewstep.Model, inputs: list) -> np.ndarray:
    return np.array([each.probabilities for each in model.predict(inputs)])


def report(title: str, works: dict[str, timing.Work], counted: timing.Work, rounds: int = 11) -> None:
    with FlopCounterMode(display=False) as counter:
        counted()
    times = timing.take_turns(works, rounds, least=0)
    print(f"\n{title}")
    timing.show(times, timing.fastest(times, [name for name in works if name != "fewstep"]), counter.get_total_flops())


def photos() -> None:
    files, labels = photo_files()
    model = fewstep.adapt(DINO, files[::2], labels[::2], tune=False)
    session, inputs = session_of(model), model.format

    def pixels() -> torch.Tensor:
        return inputs.tensor(np.stack([inputs.pixels(file, file) for file in files]))

    def with_onnx() -> np.ndarray:
        return np.concatenate(
            [session.run(None, {session.get_inputs()[0].name: x.numpy()})[0] for x in pixels().split(5)]
        )

    np.testing.assert_allclose(with_onnx(), probabilities(model, files), atol=1e-3)
    works = {"ONNX Runtime": with_onnx, "fewstep": lambda: model.predict(files)}
    report("Predicting 25 photos", works, lambda: model(pixels()))


def texts() -> None:
    from sentence_transformers import SentenceTransformer

    queries, labels = labelled_texts(500)
    model = fewstep.adapt(MINILM, queries[:200], labels[:200], tune=False)
    session, encoder = session_of(model), SentenceTransformer(MINILM, device="cpu")

    def with_onnx() -> np.ndarray:
        """In batches of like length, which is its fastest way."""
        tokens = encoder.tokenizer(queries)["input_ids"]
        order, found = sorted(range(len(tokens)), key=lambda row: len(tokens[row])), np.zeros((500, len(model.classes)))
        for rows in np.array_split(order, 16):
            ids = np.full((len(rows), 1, len(tokens[rows[-1]])), fewstep.models.sentence_encoder.PADDING)
            for line, row in zip(ids, rows, strict=True):
                line[0, : len(tokens[row])] = tokens[row]
            found[rows] = session.run(None, {session.get_inputs()[0].name: ids})[0]
        return found

    np.testing.assert_allclose(with_onnx(), probabilities(model, queries), atol=1e-3)
    works = {"ONNX Runtime": with_onnx, "sentence-transformers": lambda: encoder.encode(queries)}
    report("Predicting 500 texts", works | {"fewstep": lambda: model.predict(queries)}, works["sentence-transformers"])


def with_transformers(weights: list[torch.Tensor], losses: object, steps: int) -> dict[str, timing.Work]:
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    def work(half: bool) -> None:
        for step in range(steps):
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                loss = losses(step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    halves = [False, True] if isinstance(mixed_precision(torch.device("cpu")), torch.autocast) else [False]
    return {f"transformers, {'autocast' if half else 'float32'}": lambda half=half: work(half) for half in halves}


def photo_tuning() -> None:
    import peft

    learner = TuningLearner(fewstep.models.pretrained(DINO), steps=PHOTO_STEPS)
    x, members = torch.rand(25, 3, 224, 224), F.one_hot(torch.arange(25) // 5).bool()
    small, theirs = F.interpolate(x, 112), transformers.AutoModel.from_pretrained(DINO)
    later = [
        (name, layer)
        for name, layer in theirs.named_modules()
        if not name.startswith(("encoder.layer.0.", "encoder.layer.1.", "encoder.layer.2."))
    ]
    dense = [name for name, layer in later if isinstance(layer, torch.nn.Linear)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=dense), theirs)
    for _, layer in later:
        if isinstance(layer, torch.nn.LayerNorm):
            layer.requires_grad_(True)

    def loss(step: int) -> torch.Tensor:
        return prototype_loss(F.normalize(theirs(small).pooler_output.float(), dim=1), members)

    works = with_transformers([each for each in theirs.parameters() if each.requires_grad], loss, PHOTO_STEPS)
    works["fewstep"] = lambda: learner.tuned(lambda rows: x[list(rows)], members)
    report(f"{PHOTO_STEPS} tuning steps on 25 photos at 112 px", works, works["transformers, float32"], rounds=3)


def text_tuning() -> None:
    strings, labels = labelled_texts(32 * TEXT_STEPS)
    y = torch.tensor(np.unique(labels, return_inverse=True)[1])
    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(MINILM),
        transformers.AutoModel.from_pretrained(MINILM),
    )
    encoder = fewstep.adapt(MINILM, strings[:60], labels[:60], tune=False).extractor
    encoder = next(
        each for each in encoder.modules() if isinstance(each, fewstep.models.sentence_encoder.SentenceEncoder)
    )
    ids = [torch.tensor([each]) for each in tokenizer(strings)["input_ids"]]
    batches = [tokenizer(strings[at : at + 32], padding=True, return_tensors="pt") for at in range(0, len(strings), 32)]
    features, vectors = torch.randn(len(y), 384), torch.randn(int(y.max()) + 1, 384, requires_grad=True)
    theirs.train().embeddings.requires_grad_(False)

    def loss(step: int) -> torch.Tensor:
        pooled = (theirs(**batches[step])[0].float() * batches[step]["attention_mask"][..., None]).sum(1)
        return F.cross_entropy(10 * F.normalize(pooled, dim=1) @ F.normalize(vectors, dim=1).T, y.split(32)[step])

    weights = [each for each in itertools.chain(theirs.parameters(), [vectors]) if each.requires_grad]
    works, tuning = with_transformers(weights, loss, TEXT_STEPS), Tuning(epochs=1, fewest_steps=1)
    works["fewstep"] = lambda: tuning.tuned(encoder, ids, features, F.one_hot(y).bool(), lambda _: None)
    report(f"{TEXT_STEPS} tuning steps on 32 texts", works, works["transformers, float32"], rounds=3)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    keep_freed_memory()  # for the peers too
    print(f"{describe()}, {torch.get_num_threads()} threads")
    for part in (photos, texts, photo_tuning, text_tuning):
        if part.__name__ in options.parts:
            part()
