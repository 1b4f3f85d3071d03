"""Oracles that share no code with the package, and small data."""

import base64
import copy
import csv
import io
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fewstep
from fewstep.learners.batch import Batch
from fewstep.randomness import Stream

ROOT = Path(__file__).parent.parent
OMNIGLOT = Path(os.environ.get("FEWSTEP_TEST_OMNIGLOT", ROOT.parent / "shared" / "data" / "omniglot"))
TINY = ["--engine", "plain", "--iterations", 4, "--validate-every", 2, "--validation-episodes", 2, "--test-episodes", 3]
NAMES = [f"class{number:02}" for number in range(15)]

needs_compiler = pytest.mark.skipif(not any(map(shutil.which, ("g++", "clang++"))), reason="no C++ compiler")


def m_for(diagonal):
    """The inverse of Sp(x) = ½·log(1 + e²ˣ)."""
    return 0.5 * torch.log(torch.exp(2 * torch.as_tensor(diagonal)) - 1)


def svd_step(gradient, m, mode=1, approximate=False):
    """GAP as the paper writes it, in NumPy's float64."""
    moved = np.moveaxis(gradient.detach().double().numpy(), mode - 1, 0)
    matrix = moved.reshape(moved.shape[0], -1)
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix.T if tall else matrix
    diagonal = 0.5 * np.log(1 + np.exp(2 * m.detach().double().numpy()))
    if approximate:
        result = np.diag(diagonal) @ matrix
    else:
        u, sigma, vt = np.linalg.svd(matrix, full_matrices=False)
        result = sum(diagonal[i] * sigma[i] * np.outer(u[:, i], vt[i]) for i in range(len(sigma)))
    return torch.from_numpy(np.moveaxis((result.T if tall else result).reshape(moved.shape), 0, mode - 1).copy())


def fine_tuned(learner, episode, steps=None):
    """A copy of the model after ordinary backward passes and in-place updates."""
    model = copy.deepcopy(learner.model)
    learned = learner.preconditioner.learned() if learner.preconditioner else {}
    for _ in range(learner.steps if steps is None else steps):
        model.zero_grad()
        learner.loss(model(episode.support_x.clone()), episode.support_y).backward()
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                gradient = weight.grad.to_dense()
                weight.data -= learner.lr * (svd_step(gradient, learned[name]["m"]) if name in learned else gradient)
    return model


def spread_m(learner):
    """Take M off the identity, where GAP is MAML."""
    for learned in learner.preconditioner.learned().values():
        learned["m"].data = m_for(torch.linspace(0.5, 2, len(learned["m"]), dtype=learned["m"].dtype))
    return learner


def meta_gradient(learner, episode):
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(learner.meta_loss(episode), weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def batch_of(tasks):
    return Batch(tasks, [Stream(torch.device("cpu"), task) for task in range(tasks)])


def assert_matches_plain(engine, learner, episodes, tolerance=1e-7):
    """Returns the number of calls that the engine made."""
    twin, expected = copy.deepcopy(learner), 0
    for episode, stream in zip(episodes, batch_of(len(episodes)).streams, strict=True):
        with stream.active():
            expected += meta_gradient(twin, episode)
    parts = list(engine.results(episodes, batch_of(len(episodes))))
    assert distance(sum(torch.cat([g.flatten() for g in part[1:]]) for part in parts), expected) < tolerance
    torch.testing.assert_close(learner.state_dict(), twin.state_dict())
    return len(parts)


def finite_differences(learner, episode, directions=None, step=1e-6):
    """Central differences of the meta-loss along each direction: by default along every coordinate."""
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    start = torch.nn.utils.parameters_to_vector(weights).detach()

    def loss_at(vector):
        for weight, values in zip(weights, vector.split([w.numel() for w in weights]), strict=True):
            weight.data.copy_(values.view_as(weight))
        return learner.meta_loss(episode).item()

    directions = torch.eye(len(start)) if directions is None else directions
    slopes = [(loss_at(start + step * d) - loss_at(start - step * d)) / (2 * step) for d in directions]
    loss_at(start)
    return torch.tensor(slopes)


def distance(value, reference):
    return ((value - reference).norm() / reference.norm()).item()


def classification(shape, support=6, query=9, ways=3):
    return fewstep.Episode(
        torch.randn(support, *shape),
        torch.arange(support) % ways,
        torch.randn(query, *shape),
        torch.arange(query) % ways,
    )


def regression(inputs=3, support=6, query=6):
    return fewstep.Episode(
        torch.randn(support, inputs), torch.randn(support, 1), torch.randn(query, inputs), torch.randn(query, 1)
    )


def write_classes(folder, names, images=8, size=16):
    """Each class is a pattern of its own plus noise."""
    random = np.random.default_rng(0)
    for name in names:
        pattern = np.kron(random.integers(0, 200, (4, 4, 3)), np.ones((size // 4, size // 4, 1)))
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(images):
            pixels = pattern + random.integers(0, 50, pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


def pictures(run):
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "http" not in page
    found = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {heading: base64.b64decode(source).decode() for heading, source in found}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def write_table(path, rows, **dialect):
    with path.open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def machines(count=10, first=0, sizes=(14, 30)):
    """A header, and rows in which each machine's power is its own line through the load, plus 5 at night."""
    rows = [["machine", "load", "shift", "day", "noise", "power"]]
    for machine in range(first, first + count):
        random = np.random.default_rng(machine)
        idle, slope = random.uniform(500, 600), random.uniform(20, 60)
        for index in range(random.integers(*sizes)):
            load, night, day = round(random.uniform(), 3), index % 2, f"2024-03-{1 + index % 28:02}"
            noise = "" if index == 3 else round(random.normal(1000, 300), 2)
            rows.append(
                [f"{machine:02}", load, ["day", "night"][night], day, noise, round(idle + slope * load + 5 * night, 2)]
            )
    return rows


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))
