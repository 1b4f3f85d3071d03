import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import (
    assert_matches_plain,
    batch_of,
    classification,
    meta_gradient,
    needs_compiler,
    regression,
    spread_m,
)
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.engine import backends, batching
from fewstep.engine import program as compiling
from fewstep.engine.batching import Plan
from fewstep.engine.engine import MAX_SHAPES, Engine
from fewstep.engine.errors import CannotCompileError
from fewstep.engine.graphs import size_of
from fewstep.models.blueprint import Blueprint


def gap_learner(model, steps=2, **options):
    return spread_m(fewstep.MAML(model, steps=steps, lr=0.1, preconditioner=fewstep.GAP(), **options))


def conv_learner(normalization="support"):
    block = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*block, nn.Conv2d(4, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
    return gap_learner(model, 1, normalization=normalization)


@pytest.mark.parametrize("name", zoo.TRACEABLE)
def test_any_model_is_traced_and_batched(name, graphs, float64):
    learner = gap_learner(zoo.TRACEABLE[name](), steps=1)
    engine = Engine(learner, "compiled")
    for _ in range(2):  # the second batch is not the one that was traced
        calls = assert_matches_plain(engine, learner, [classification((4, 6)) for _ in range(2)])
    assert (len(graphs), calls) == ((0, 2) if name == "grouped convolution" else (1, 1))


FIRST_ORDER = {
    "svm": lambda model: fewstep.HeadLearner(model, fewstep.heads.SVM()),
    "ridge, support": lambda model: fewstep.HeadLearner(model, fewstep.heads.Ridge(), normalization="support"),
    "classical-hv": lambda model: fewstep.Classical(model, regularizer=fewstep.measures.quadruple_hv),
    "reptile-wc": lambda model: fewstep.Reptile(model, steps=2, inner_batch=4, clustering=1.0),
}


@needs_compiler
@pytest.mark.parametrize("backbone", ["conv4", "r2d2", "mlp"])
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order_learners_compile_conv_nets_and_others_when_asked(name, backbone, graphs, two_threads, float64):
    plain = FIRST_ORDER[name](Blueprint(backbone, 8, 1, 17).build(3))
    traced, episodes = copy.deepcopy(plain), [classification((1, 17, 17)) for _ in range(4)]
    when_asked = backbone == "mlp" and name in ("svm", "classical-hv")
    paths, engines = [], ("auto", "compiled") if when_asked else ("plain", "auto")
    for learner, engine in zip((plain, traced), engines, strict=True):
        trainer = fewstep.Trainer(learner, episodes, 2, optimizer="sgd", lr=0.1, engine=engine)
        trainer.fit(2)
        paths.append(trainer.engine)
    assert paths == ["plain", "compiled"]
    assert_close(traced.state_dict(), plain.state_dict())


def test_plans(two_threads):
    def chosen(learner, direct=False, limit=None):
        graph = compiling.unrolled(learner, classification((4, 6)))
        return batching.plan([graph], 6, torch.device("cpu"), direct, limit)

    dense, dropping = fewstep.MAML(zoo.dense(), steps=1), fewstep.MAML(zoo.dense(nn.Dropout()), steps=1)
    assert [chosen(dense), chosen(dense, limit=5), chosen(dropping)] == [Plan(width=6), Plan(width=3), Plan()]
    assert chosen(dense, direct=True) == chosen(dropping, direct=True) == Plan(workers=2)
    writing = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
    assert chosen(fewstep.MAML(zoo.dense(writing), steps=1), direct=True) == Plan()


@needs_compiler
def test_compiled_conv_net_on_two_threads_equals_plain_and_repeats(two_threads):
    learner, episodes = conv_learner(), [classification((1, 7, 7)) for _ in range(5)]
    engine = Engine(learner, "compiled")
    assert_matches_plain(engine, learner, episodes, tolerance=1e-4)
    first = list(engine.results(episodes, batch_of(5)))
    for _ in range(50):
        assert_close(list(engine.results(episodes, batch_of(5))), first, rtol=0, atol=0)
    assert torch.get_num_threads() == 2


@needs_compiler
@pytest.mark.skipif(not os.environ.get("FEWSTEP_TEST_COMPILE_ALL"), reason="compiles for minutes")
def test_a_batched_conv_net_through_inductor_as_on_a_gpu(monkeypatch, caplog, float64):
    monkeypatch.setattr(compiling, "runs_directly", lambda _: False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    learner = gap_learner(fewstep.models.Conv4(1, 3, image_size=17, width=8))
    episodes = [classification((1, 17, 17)) for _ in range(2)]
    assert assert_matches_plain(Engine(learner, "compiled"), learner, episodes, 1e-6) == 1
    assert "one by one" not in caplog.text


def test_a_model_may_view_what_a_rewritten_layer_returns(graphs, float64):
    def features(m, x):
        return F.max_pool2d(m.conv(x).tanh(), 2).view(len(x), -1)

    learner = gap_learner(zoo.Wrapped(features, 16, conv=nn.Conv2d(1, 4, 3)), steps=1)
    assert_matches_plain(Engine(learner, "compiled"), learner, [classification((1, 7, 7))])


@needs_compiler
def test_compiled_dropout_ties_and_buffers_equal_plain():
    norm = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
    learner = fewstep.MAML(zoo.dense(norm, nn.Dropout(0.3), norm, nn.ReLU(inplace=True)), steps=1, lr=0.1)
    episodes = [classification((4, 6)) for _ in range(2)]
    assert_matches_plain(Engine(learner, "compiled"), learner, episodes, tolerance=1e-5)


@needs_compiler
def test_compiled_code_is_cached_between_processes(tmp_path):
    program = (
        "import fewstep, sys, torch; sys.addaudithook(lambda e, a: e == 'subprocess.Popen' and print(*a[1]));"
        "learner = fewstep.MAML(torch.nn.Linear(1, 1), torch.nn.functional.mse_loss, steps=1, lr=0.0123);"
        "fewstep.Trainer(learner, fewstep.data.SinusoidTasks(), engine='compiled').step()"
    )
    environment = os.environ | {"FEWSTEP_CACHE": str(tmp_path)}
    runs = [
        subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
        for _ in "12"
    ]
    assert [("generated.cpp" in run.stdout, run.stderr) for run in runs] == [(True, ""), (False, "")]


def test_no_compiler_takes_the_plain_path_and_says_so_once(tmp_path):
    command = [sys.executable, "-m", "fewstep", "train", "--iterations", "3", "--out", tmp_path]
    command += ["--validation-episodes", "2", "--test-episodes", "2"]
    done = subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stderr.count("no C++ compiler") == 1
    assert '"engine": "plain"' in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("name", [*zoo.DATA_DEPENDENT, *zoo.STATEFUL])
def test_an_untraceable_model_takes_the_plain_path_and_says_so_once(name, graphs, caplog):
    learner = fewstep.MAML((zoo.DATA_DEPENDENT | zoo.STATEFUL)[name](), steps=1)
    trainer = fewstep.Trainer(learner, [classification((4, 6)), classification((4, 6), support=3)], batch_size=1)
    trainer.fit(4)
    assert (trainer.engine, graphs) == ("plain", [])
    assert [record.message.count("Taking the plain path") for record in caplog.records if record.name == "fewstep"] == [
        1
    ]


def test_closures_over_the_model_are_traced(graphs, float64):
    model = zoo.Closing()

    def loss(guess, y):
        return F.cross_entropy(guess, y) + sum(weight.square().sum() for weight in model.parameters())

    learner, episode = fewstep.MAML(model, loss, steps=1), classification((4, 6))
    ((_, *gradients),) = Engine(learner, "compiled").results([episode], batch_of(1))
    assert_close(torch.cat([gradient.flatten() for gradient in gradients]), meta_gradient(learner, episode))


def test_a_changed_tensor_attribute_is_noticed(graphs, float64):
    model = zoo.Wrapped(lambda m, x: x.mean(1) / m.temperature, 6, temperature=torch.tensor(2.0))
    learner, episodes = fewstep.MAML(model, steps=1), [classification((4, 6))]
    engine = Engine(learner, "compiled")
    for _ in range(2):
        assert_matches_plain(engine, learner, episodes)
        model.temperature.mul_(3)


def test_insisting_on_the_compiled_path(graphs):
    learner = fewstep.MAML(zoo.DATA_DEPENDENT["control flow"]())
    with pytest.raises(fewstep.FewstepError, match="depend on the data"):
        fewstep.Trainer(learner, [classification((4, 6))], engine="compiled").step()


def test_a_mistake_in_the_model_raises_as_itself(graphs, caplog):
    trainer = fewstep.Trainer(fewstep.MAML(zoo.dense()), [classification((7,))])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer.step()
    assert trainer.engine is None
    assert "plain path" not in caplog.text


def test_episodes_of_different_sizes_in_one_batch(graphs, caplog, float64):
    learner = gap_learner(zoo.dense(), steps=1)
    engine = Engine(learner, "compiled")
    for _ in range(2):
        assert_matches_plain(engine, learner, [classification((4, 6), support=n) for n in (4, 5, 4, 6, 7, 8)])
    assert len(graphs) == MAX_SHAPES
    assert caplog.text.count("many sizes") == 1


def test_tasks_are_chunked_to_fit_memory(graphs, monkeypatch, float64):
    learner, episodes = gap_learner(zoo.dense(), steps=1), [classification((4, 6)) for _ in range(6)]
    assert assert_matches_plain(Engine(learner), learner, episodes) == 1
    per_task = size_of(list(compiling.unrolled(learner, episodes[0]).graph.nodes))
    monkeypatch.setattr(batching, "CPU_BUDGET_BYTES", 4 * per_task)
    assert assert_matches_plain(Engine(learner), learner, episodes) == 2


def test_changing_the_learner_is_noticed(graphs, float64):
    learner, episodes = gap_learner(zoo.dense(nn.Dropout(0.5)), steps=1), [classification((4, 6))]
    engine = Engine(learner, "compiled")
    changes = [
        lambda: None,
        lambda: setattr(learner, "lr", 0.3),
        lambda: setattr(learner.model[3], "p", 0.1),
        lambda: setattr(learner, "loss", lambda guess, y: 2 * F.cross_entropy(guess, y)),
        learner.eval,
    ]
    for change in changes:
        change()
        assert_matches_plain(engine, learner, episodes)


def test_one_tensor_as_support_and_query_is_two_inputs(graphs, float64):
    learner, (x, y, *_) = fewstep.MAML(nn.Linear(3, 1), F.mse_loss, 1), regression()
    engine = Engine(learner, "compiled")
    assert_matches_plain(engine, learner, [fewstep.Episode(x, y, x, y)])
    assert_matches_plain(engine, learner, [regression()])


def test_a_resumed_run_keeps_to_its_path(graphs, tmp_path, monkeypatch):
    tasks = [regression()]

    def resume(folder, iterations, **options):
        trainer = fewstep.Trainer(fewstep.MAML(nn.Linear(3, 1), F.mse_loss, 1), tasks, **options)
        trainer.fit(iterations, out=tmp_path / folder)
        return trainer.engine

    def no_compiler():
        raise CannotCompileError("no C++ compiler was found")

    assert [resume("a", 1, engine="plain"), resume("a", 2)] == ["plain", "plain"]
    assert [resume("b", 1), resume("b", 2)] == ["compiled", "compiled"]
    monkeypatch.setattr(backends, "require_compiler", no_compiler)
    with pytest.raises(fewstep.FewstepError, match="took the compiled path and keeps to it"):
        resume("b", 3)
