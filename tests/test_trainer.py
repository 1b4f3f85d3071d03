import copy
import errno
import json
import math
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import classification, regression
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.files import sole_writer
from fewstep.training import checkpoints, loop


def make_learner(inputs=3, dropout=0.0, lr=0.05):
    model = nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 4), nn.Linear(4, 1))
    return fewstep.MAML(model, F.mse_loss, 2, lr, preconditioner=fewstep.GAP())


def plain(learner, tasks, **options):
    return fewstep.Trainer(learner, tasks, engine="plain", **options)


def saved(folder, name="latest"):
    return checkpoints.load(folder / f"{name}.safetensors")


@pytest.mark.parametrize("clip", [None, 0.05])
def test_equals_a_loop_with_pytorchs_adam(clip, float64):
    learner, episodes = make_learner(), [regression(support=n) for n in (2, 3, 4, 5, 6, 7)]
    twin = copy.deepcopy(learner)
    groups = [{"params": twin.model.parameters(), "lr": 0.01}, {"params": twin.preconditioner.parameters(), "lr": 0.2}]
    optimizer = torch.optim.Adam(groups)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    trainer = plain(
        learner, episodes, batch_size=3, lr=0.01, preconditioner_lr=0.2, clip=clip, schedule=fewstep.cosine_decay(6)
    )
    for start in (0, 3) * 3:
        optimizer.zero_grad()
        loss = sum(twin.meta_loss(episode) for episode in episodes[start : start + 3]) / 3
        loss.backward()
        nn.utils.clip_grad_norm_(twin.parameters(), clip or math.inf)
        optimizer.step()
        scheduler.step()
        assert trainer.step() == pytest.approx(loss.item())
    assert_close(learner.state_dict(), twin.state_dict(), rtol=1e-5, atol=1e-6)


def test_schedules():
    stepped = fewstep.cosine_decay(2000, every=500)
    assert [stepped(done) for done in (0, 499, 1000, 1499, 9999)] == pytest.approx([1, 1, 0.5, 0.5, 0])
    assert [fewstep.step_decay(0.8, every=10)(done) for done in (9, 10, 25)] == pytest.approx([1, 0.8, 0.64])


def test_score_is_the_mean_over_tasks_with_its_interval():
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    x = torch.eye(2)
    tasks = [fewstep.Episode(x, torch.tensor([0, 1]), x, torch.tensor(y)) for y in ([0, 1], [0, 0], [1, 0], [0, 1])]
    score = fewstep.evaluate(fewstep.MAML(model), tasks, steps=0)
    assert (score.metric, score.mean, score.episodes, score.normalization) == ("accuracy", 0.625, 4, "support")
    assert score.ci95 == pytest.approx(3.182446 * np.std([1, 0.5, 0, 1], ddof=1) / 2)


def test_padding_labels_are_not_counted():
    x, model = torch.eye(2), nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    episode = fewstep.Episode(x, torch.tensor([0, 1]), x, torch.tensor([0, -100]))
    assert fewstep.evaluate(fewstep.MAML(model), [episode], steps=0).mean == 1


def test_predictions_that_are_not_finite_are_wrong():
    model = nn.Linear(2, 3)
    nn.init.constant_(model.weight, torch.nan)
    assert fewstep.evaluate(fewstep.MAML(model), [classification((2,))]).mean == 0


def from_global_generators():
    while True:
        x = torch.randn(6, 1) + random.random() + np.random.rand()
        yield x[:3], x[:3].sin(), x[3:], x[3:].sin()


def shuffled_loader():
    return torch.utils.data.DataLoader([regression(1) for _ in range(11)], batch_size=None, shuffle=True)


@pytest.mark.parametrize(
    "tasks",
    [fewstep.data.SinusoidTasks, from_global_generators, lambda: [regression(1) for _ in range(5)], shuffled_loader],
    ids=["stream", "generator", "list", "loader"],
)
@pytest.mark.parametrize("stop", ["Ctrl-C", "crash"])
def test_resuming_gives_the_undisturbed_result(tasks, stop, tmp_path):
    def run(folder, callback=None):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        trainer = plain(make_learner(1, dropout=0.3), tasks(), schedule=fewstep.cosine_decay(12))
        rows = trainer.fit(
            12, validation=tasks(), validation_episodes=3, validate_every=5, out=folder, callback=callback
        )
        return [{key: value for key, value in row.items() if not key.endswith("seconds")} for row in rows]

    def disturb(iteration, loss, score):
        if iteration == 7 and stop == "crash":
            raise KeyboardInterrupt
        if iteration == 7:
            signal.raise_signal(signal.SIGINT)

    whole = run(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "parts", disturb)
    assert saved(tmp_path / "parts").state["iteration"] == (7 if stop == "Ctrl-C" else 5)
    assert run(tmp_path / "parts") == whole
    for name in ("latest", "best"):
        assert_close(saved(tmp_path / "parts", name).tensors, saved(tmp_path / "whole", name).tensors, rtol=0, atol=0)


def test_validating_does_not_change_training():
    def weights(**options):
        torch.manual_seed(0)
        trainer = plain(make_learner(1, dropout=0.3), from_global_generators())
        random.seed(0), np.random.seed(0)
        trainer.fit(4, **options)
        return trainer.learner.state_dict()

    validated = weights(validation=from_global_generators(), validation_episodes=2, validate_every=1)
    assert_close(validated, weights(), rtol=0, atol=0)


def test_validation_tasks_from_the_global_generators_are_not_the_training_tasks():
    def noting(drawn):
        for episode in from_global_generators():
            drawn.add(episode[0].std().round(decimals=4).item())
            yield episode

    trained, validated = set(), set()
    plain(make_learner(1), noting(trained)).fit(2, validation=noting(validated), validation_episodes=8)
    assert len(trained | validated) == 16


def test_freezing_after_the_trainer_is_made_is_refused():
    trainer = plain(make_learner(), [regression()])
    trainer.learner.model[0].requires_grad_(False)
    with pytest.raises(fewstep.FewstepError, match="Make a new Trainer"):
        trainer.step()


def test_numpy_numbers_are_saved(tmp_path):
    plain(make_learner(), [regression()], batch_size=np.int64(2), lr=np.float32(0.5)).fit(np.int64(1), out=tmp_path)
    assert saved(tmp_path).state["settings"].items() >= {"batch_size": 2, "lr": 0.5}.items()


def test_best_checkpoint_has_the_best_validation_score(tmp_path):
    trainer, held_out = plain(make_learner(), [regression()], lr=0.1), [regression() for _ in range(3)]
    rows = trainer.fit(12, validation=held_out, validate_every=2, out=tmp_path)
    assert rows == [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    scores = [row["validation"]["mean"] for row in rows if "validation" in row]
    assert len(scores) == 6
    assert min(scores) < scores[-1]
    fewstep.load_weights(trainer.learner, tmp_path / "best.safetensors")
    assert fewstep.evaluate(trainer.learner, held_out).mean == min(scores)


def test_checkpoints_are_also_saved_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    on_disk = []
    plain(make_learner(), [regression()]).fit(
        4, out=tmp_path, callback=lambda *_: on_disk.append(saved(tmp_path).state["iteration"])
    )
    assert on_disk == [0, 1, 2, 3]


def test_divergence_names_its_cause_and_keeps_the_last_good_state(tmp_path):
    bad = regression()._replace(query_y=torch.full((6, 1), torch.nan))
    trainer = plain(make_learner(), [regression()] * 5 + [bad], batch_size=1)
    with pytest.raises(fewstep.DivergenceError, match=r"iteration 6: the query loss is nan.*holds NaN"):
        trainer.fit(9, validate_every=2, out=tmp_path)
    assert saved(tmp_path).state["iteration"] == 4
    assert all(weight.isfinite().all() for weight in trainer.learner.parameters())


def test_a_gradient_that_is_not_finite_is_named():
    learner = fewstep.MAML(nn.Linear(3, 1), lambda guess, y: (0 * guess).sum().sqrt(), steps=0)
    with pytest.raises(fewstep.DivergenceError, match=r"meta-gradient of model\.weight"):
        plain(learner, [regression()]).step()


@pytest.mark.parametrize("room", range(2, 8))
def test_a_full_disk_corrupts_nothing(room, tmp_path, monkeypatch):
    def run(folder):
        torch.manual_seed(0)
        plain(make_learner(), [regression()]).fit(4, validation=[regression()], validate_every=2, out=folder)

    writes = iter(range(room))

    def fsync(descriptor):
        if next(writes, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(fewstep.FewstepError, match="No space left"):
            run(tmp_path / "full")
    assert not list((tmp_path / "full").glob("*.partial"))
    run(tmp_path / "full"), run(tmp_path / "roomy")
    for name in ("latest", "best"):
        assert_close(saved(tmp_path / "full", name).tensors, saved(tmp_path / "roomy", name).tensors, rtol=0, atol=0)


def test_a_second_writer_is_refused(tmp_path):
    errors = []

    def second():
        try:
            plain(make_learner(), [regression()]).fit(1, out=tmp_path)
        except fewstep.FewstepError as error:
            errors.append(str(error))

    with sole_writer(tmp_path):
        thread = threading.Thread(target=second)
        thread.start(), thread.join()
    assert "Another process is writing" in errors[0]
    second()
    assert len(errors) == 1
    assert saved(tmp_path).state["iteration"] == 1


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (lambda tasks: plain(make_learner(), tasks, batch_size=2), "batch_size = 4, not 2"),
        (lambda tasks: plain(make_learner(lr=0.5), tasks), "inner_lr = 0.05, not 0.5"),
        (lambda tasks: plain(make_learner(inputs=2), tasks), r"model.0.weight is \(5, 3\) there"),
    ],
)
def test_another_setup_cannot_resume(trainer, message, tmp_path):
    tasks = [regression()]
    plain(make_learner(), tasks).fit(2, out=tmp_path)
    before = (tmp_path / "latest.safetensors").read_bytes()
    with pytest.raises(fewstep.FewstepError, match=message):
        trainer(tasks).fit(4, out=tmp_path)
    assert (tmp_path / "latest.safetensors").read_bytes() == before


def test_a_trainer_with_progress_of_its_own_does_not_take_over_a_folder(tmp_path):
    first, second = plain(make_learner(), [regression()]), plain(make_learner(), [regression()])
    first.fit(2, out=tmp_path)
    second.fit(3)
    with pytest.raises(fewstep.FewstepError, match="another trainer"):
        second.fit(5, out=tmp_path)
    first.step()
    first.fit(5, out=tmp_path)
    assert_close(saved(tmp_path).tensors["learner"], first.learner.state_dict())


def test_tied_weights_are_checkpointed(tmp_path):
    tasks = [classification((3,))]

    def trainer():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return plain(fewstep.MAML(model), tasks)

    first, second = trainer(), trainer()
    first.fit(2, out=tmp_path), second.fit(2, out=tmp_path)
    assert_close(second.learner.state_dict(), first.learner.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: fewstep.Trainer(nn.Linear(1, 1), []), "fewstep.MAML"),
        (lambda: plain(make_learner(), regression()), "iterable of episodes"),
        (lambda: plain(make_learner(), []).step(), "ran out after 0"),
        (lambda: plain(make_learner(), iter([regression()] * 6)).fit(2), "ran out after 6"),
        (lambda: plain(make_learner(), [], precision="fp8"), "precision"),
        (lambda: plain(make_learner(), [], batch_size=0), "batch_size"),
        (lambda: plain(make_learner(), [], clip=0), "clip"),
        (lambda: plain(make_learner(), [], device="cuda:99"), "cannot be used"),
        (lambda: plain(make_learner().requires_grad_(False), []), "nothing to train"),
        (lambda: plain(make_learner(), [regression()]).fit(1, validation=[]), "no validation tasks"),
        (lambda: fewstep.evaluate(make_learner(), []), "no tasks"),
    ],
)
def test_mistakes_are_explained(act, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        act()
