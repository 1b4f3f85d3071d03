"""The code for accelerators, on the CPU and the meta device, and on a GPU where there is one."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import regression
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import fewstep
from fewstep.data import ImageSet
from fewstep.data.images import device_pool
from fewstep.training.task_reader import drawn_on

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
ALL_CHANGES = {"rotations": True, "flips": True, "crop": 2, "jitter": 0.4}


def image_set(channels=3, invert=False):
    random = np.random.default_rng(0)
    classes = {str(name): random.integers(0, 256, (5 + name, 8, 8, 3), dtype=np.uint8) for name in range(9)}
    return ImageSet(classes, {"train": list("13468"), "val": list("02"), "test": list("57")}, 8, channels, invert)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("room", [0, 10**9])
@pytest.mark.parametrize("changes", [{}, {"rotations": True}, ALL_CHANGES])
@pytest.mark.parametrize(("kind", "channels", "invert"), [("tasks", 3, False), ("batches", 1, True)])
def test_a_device_draws_the_cpus_tasks(device, room, changes, kind, channels, invert, monkeypatch):
    monkeypatch.setattr(device_pool, "free_bytes", lambda _: room)
    tasks = getattr(image_set(channels, invert), kind)("train", ways=4, queries=2, **changes)
    placed = drawn_on(torch.device(device), tasks)
    for ours, theirs in itertools.islice(zip(placed, tasks, strict=True), 6):
        assert ours.query_x.device.type == device
        assert_close(ours.to("cpu"), theirs)
    resident = placed.pool._resident
    assert len(resident[0]) == 47 if room else resident is None  # the training split alone


@pytest.mark.parametrize("room", [0, 10**9])
def test_drawing_never_reads_from_the_device(room, monkeypatch):
    """The meta device holds no values, so any read fails."""
    monkeypatch.setattr(device_pool, "free_bytes", lambda _: room)
    episode = next(iter(drawn_on(torch.device("meta"), image_set().tasks("train", queries=2, **ALL_CHANGES))))
    assert episode.query_x.is_meta and episode.query_x.shape == (10, 3, 8, 8)


@needs_gpu
def test_drawing_does_not_wait_for_a_card():
    tasks = iter(drawn_on(torch.device("cuda"), image_set().tasks("train", queries=2, **ALL_CHANGES)))
    next(tasks)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert next(tasks).query_x.is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def trainers(device, tasks, **options):
    """One that checks before it updates, as on a CPU, and one that checks last, as on a card."""
    learner = fewstep.MAML(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), F.mse_loss, 1, preconditioner=fewstep.GAP())
    first = fewstep.Trainer(copy.deepcopy(learner), tasks, 2, engine="plain", **options)
    last = fewstep.Trainer(learner, tasks, 2, engine="plain", device=device, **options)
    last._optimizer._checks_last = True
    return first, last


OPTIMIZERS = [{}, {"clip": 0.05}, {"optimizer": "sgd"}, {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1}]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", OPTIMIZERS)
def test_checking_last_makes_the_same_updates_and_skips_a_bad_one(device, options, float64):
    bad = regression()._replace(query_y=torch.full((6, 1), torch.nan))
    both = trainers(device, [*(regression() for _ in range(5)), bad], lr=0.05, **options)
    for trainer in both:
        trainer.step(), trainer.step()
        with pytest.raises(fewstep.DivergenceError, match="iteration 3: the query loss is nan"):
            trainer.step()
    assert both[1].step() == pytest.approx(both[0].step())
    assert_close(*(trainer.learner.state_dict() for trainer in both), check_device=False)
    assert_close(*(trainer._optimizer.save()[0] for trainer in both), check_device=False)


@pytest.mark.parametrize("options", OPTIMIZERS)
def test_the_outer_step_reads_once_and_last(options):
    calls = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    trainer = trainers("cpu", [], **options)[1]
    results = [[torch.ones(()), *map(torch.ones_like, trainer.learner.parameters())]] * 2
    with Watching():
        trainer._optimizer.step(results, 2, 1.0)
    reads = ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy")
    assert [name for name in calls if name in reads] == ["tolist"]
    assert not any("fused" in name for name in calls[calls.index("tolist") :])


@needs_gpu
def test_a_card_trains_on_images_as_the_cpu_does():
    tasks = image_set().tasks("train", ways=3, queries=2, **ALL_CHANGES)
    learner = fewstep.MAML(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), steps=1)
    both = [fewstep.Trainer(copy.deepcopy(learner), tasks, engine="plain", device=device) for device in ("cpu", "cuda")]
    for _ in range(3):
        assert both[1].step() == pytest.approx(both[0].step(), rel=1e-3)
