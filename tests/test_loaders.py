"""Task streams in a DataLoader."""

import itertools
import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fewstep
from fewstep.data import ExampleSet, SinusoidTasks
from fewstep.data.loaders import unstacked

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
FORK = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"


def make_learner():
    torch.manual_seed(0)
    return fewstep.MAML(nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.3), nn.Linear(4, 1)), F.mse_loss, steps=1)


def forked(tasks, batch_size, workers=2):
    return DataLoader(tasks, batch_size, num_workers=workers, multiprocessing_context=FORK)


@pytest.mark.parametrize(("start", "batch_size"), [(FORK, None), (FORK, 3), ("spawn", 3)])
def test_workers_give_the_streams_tasks_in_its_order(start, batch_size):
    stream = ExampleSet(torch.randn(60, 2), torch.arange(60) % 15).tasks("train", queries=2)
    loader = DataLoader(stream, batch_size, num_workers=2, multiprocessing_context=start)
    drawn = list(itertools.islice(unstacked(iter(loader)), 14))
    assert_close(drawn, list(itertools.islice(stream, 14)), rtol=0, atol=0)


def test_training_does_not_depend_on_the_workers_and_resumes_without_replaying(tmp_path, monkeypatch):
    def train(tasks, iterations, out=None):
        trainer = fewstep.Trainer(make_learner(), tasks, 2, engine="plain")
        trainer.fit(iterations, out=out)
        return trainer.learner.state_dict(), torch.get_rng_state()

    expected = train(SinusoidTasks(), 6)
    train(forked(SinusoidTasks(), 3), 4, tmp_path)
    task_at = SinusoidTasks.task_at
    monkeypatch.setattr(SinusoidTasks, "task_at", lambda self, index: 1 / 0 if index == 6 else task_at(self, index))
    assert_close(train(forked(SinusoidTasks(), None, workers=1), 6, tmp_path), expected, rtol=0, atol=0)


def reflected(episode):
    return fewstep.Episode(*(-part for part in episode))


def test_a_loader_with_its_own_collate_fn_is_used_as_it_is(tmp_path):
    def train(tasks, iterations, out=None):
        trainer = fewstep.Trainer(make_learner(), tasks, 2, engine="plain")
        return trainer.fit(iterations, out=out)[-1]["loss"]

    loader = DataLoader(SinusoidTasks(), None, collate_fn=reflected)
    train(loader, 2, tmp_path)
    assert train(loader, 4, tmp_path) == train(map(reflected, SinusoidTasks()), 4)


def test_evaluating_takes_a_limited_number_from_an_endless_loader(monkeypatch):
    monkeypatch.setattr("fewstep.training.evaluation.DEFAULT_EPISODES", 5)
    learner, stream = make_learner(), SinusoidTasks("test")
    assert fewstep.evaluate(learner, forked(stream, 2)) == fewstep.evaluate(learner, stream)
    assert fewstep.evaluate(learner, DataLoader(stream, None, collate_fn=reflected)).episodes == 5
    assert fewstep.evaluate(learner, DataLoader(stream, 2, sampler=range(7))).episodes == 7
    with pytest.raises(fewstep.FewstepError, match="shuffle=False"):
        fewstep.evaluate(learner, DataLoader(stream, shuffle=True))


@pytest.mark.parametrize("kind", [tuple, fewstep.Episode._make])
def test_stacks_of_dict_inputs_are_taken_apart(kind):
    tasks = [kind(({"a": x, "b": -x}, y, {"a": y, "b": -y}, x)) for x, y in torch.randn(3, 2, 4, 1)]
    assert_close(list(unstacked(DataLoader(tasks, 2))), tasks)
