"""The step-wise meta-gradient, the conv block, bf16 and fast evaluation, each against the plain path."""

import copy

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import assert_matches_plain, batch_of, classification, distance, needs_compiler, spread_m
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.engine import mapper as mapping
from fewstep.engine import precision, stepwise
from fewstep.engine import predictions as predicting
from fewstep.engine import program as compiling
from fewstep.engine.engine import MAX_SHAPES, Engine
from fewstep.engine.native import spectral
from fewstep.engine.program import Program
from fewstep.training.evaluation import score_heads, score_steps

pytestmark = needs_compiler
MODES = ["support", "transductive", "running"]


def conv_net(*last):
    """As people write it: biases, ReLU before the pool, PyTorch's default layout. It takes 11 × 13 pixels."""
    model = nn.Sequential()
    for inputs in (2, 9):
        model.extend([nn.Conv2d(inputs, 9, 3, padding=1), nn.BatchNorm2d(9), nn.ReLU(inplace=True), nn.MaxPool2d(2)])
        for tensor in (model[-3].weight, model[-3].bias, model[-3].running_mean):
            nn.init.normal_(tensor)
    return model.extend([*last, nn.Flatten(), nn.Linear(54, 3)])


def images(count=2, **sizes):
    return [classification((2, 11, 13), **sizes) for _ in range(count)]


def gap(model, steps=2, **options):
    return spread_m(fewstep.MAML(model, steps=steps, lr=0.05, preconditioner=fewstep.GAP(), **options))


def operators(graph):
    return [node.target.__name__.partition(".")[0] for node in graph.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("normalization", MODES)
def test_a_conv_net_with_dropout_on_two_threads(normalization, two_threads, float64):
    learner = gap(conv_net(nn.Dropout(0.3)), steps=stepwise.KEPT_STEPS + 2, normalization=normalization)
    engine = Engine(learner, "compiled")
    assert_matches_plain(engine, learner, images(3))


@pytest.mark.parametrize("options", [{"first_order": True}, {"adapted": "9"}, {"adapted": "!9"}, {"steps": 0}])
def test_other_inner_loops(options, float64):
    learner = fewstep.MAML(conv_net(), **{"steps": 2, "lr": 0.1} | options)
    learner.model[1].requires_grad_(False)
    assert_matches_plain(Engine(learner, "compiled"), learner, images())


def test_a_residual_net_with_drop_block(float64):
    learner = fewstep.MAML(fewstep.models.ResNet12(1, 3, image_size=17, width=4), steps=1)
    assert_matches_plain(Engine(learner, "compiled"), learner, [classification((1, 17, 17))])


def test_a_step_is_a_few_kernels_and_is_traced_once():
    traced = stepwise.Stepwise(gap(conv_net(), steps=50), images()[0], half=False)
    assert len(traced.graphs()) == 6
    forward, replay, backward = (operators(getattr(traced._stages[1], n)) for n in ("forward", "replay", "backward"))
    assert not {"relu", "relu_", "max_pool2d_with_indices", "convolution", "rsqrt"} & {*forward, *backward}
    assert (forward.count("spectrum"), replay.count("spectrum"), backward.count("spectrum")) == (2, 0, 0)


def test_activations_do_not_pile_up():
    def peak(steps):
        learner, episodes = fewstep.MAML(conv_net(), steps=steps), images(1, support=60)
        engine = Engine(learner, "compiled")
        list(engine.results(episodes, batch_of(1)))
        with torch.profiler.profile(profile_memory=True) as profile:
            list(engine.results(episodes, batch_of(1)))
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()

    assert peak(50) < 1.3 * peak(5)


class PerStep(fewstep.Preconditioner):
    def initial(self, weight):
        return {"rates": torch.rand(2)}

    def precondition(self, gradient, learned, step):
        return gradient * learned["rates"][min(step, 1)] * (2 if step == 2 else 1)


def test_a_preconditioner_that_reads_the_step(float64):
    learner = fewstep.MAML(conv_net(), steps=3, lr=0.1, preconditioner=PerStep())
    assert_matches_plain(Engine(learner, "compiled"), learner, images())
    assert_same_scores(score_steps, learner, images(predicting.CHUNK_TASKS), [3])


def test_a_step_that_writes_a_buffer_is_not_replayed(float64):
    learner = fewstep.MAML(conv_net(nn.utils.parametrizations.spectral_norm(nn.Conv2d(9, 9, 1))), steps=2)
    assert_matches_plain(Engine(learner, "compiled"), learner, images())


@pytest.mark.parametrize("name", ["tied", "unused", "frozen"])
def test_many_steps_of_other_models_are_batched(name, graphs, float64):
    learner = gap(zoo.TRACEABLE[name](), steps=compiling.UNROLLED_STEPS + 1)
    episodes = [classification((4, 6), support=12) for _ in range(2)]
    assert assert_matches_plain(Engine(learner, "compiled"), learner, episodes, tolerance=1e-5) == 1


def test_many_steps_through_inductor_replay_their_dropout(monkeypatch):
    monkeypatch.setattr("fewstep.engine.backends.generated", lambda *_, **__: None)
    learner = fewstep.MAML(nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.5)), steps=stepwise.KEPT_STEPS + 2, lr=0.1)
    assert_matches_plain(Engine(learner, "compiled"), learner, [classification((6,)) for _ in range(2)], 1e-5)


@pytest.mark.parametrize("normalization", MODES)
def test_the_path_of_a_gpu_on_a_cpu(normalization, graphs, monkeypatch, float64):
    """Without the native kernels: tasks batched, equal decompositions joined, and no value read back by the host."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    learner = gap(conv_net(nn.Conv2d(9, 9, 3, padding=1)), normalization=normalization)
    assert assert_matches_plain(Engine(learner, "compiled"), learner, images()) == 1
    used = [name for graph in graphs for name in operators(graph)]
    assert used.count("_linalg_eigh") == 1
    assert not {"_local_scalar_dense", "nonzero", "normalize", "convolve", "spectrum"} & set(used)


def test_running_out_of_memory_halves_the_chunk(graphs, monkeypatch, caplog, float64):
    results, most = Program.results, 2

    def limited(program, *arguments):
        if program.plan.width > most:
            raise torch.OutOfMemoryError
        return results(program, *arguments)

    monkeypatch.setattr(Program, "results", limited)
    learner, episodes = fewstep.MAML(zoo.dense(), steps=1), [classification((4, 6)) for _ in range(4)]
    assert assert_matches_plain(Engine(learner), learner, episodes) == 2
    assert "2 task(s) at once" in caplog.text
    most = 0
    with pytest.raises(fewstep.FewstepError, match="One task does not fit"):
        fewstep.Trainer(learner, episodes).step()


@pytest.mark.parametrize("normalization", MODES)
def test_shapes_that_are_not_traced_still_match(normalization, monkeypatch, float64):
    monkeypatch.setattr("fewstep.engine.engine.MAX_SHAPES", 0)
    learner = gap(conv_net(nn.Dropout(0.2)), normalization=normalization)
    episodes = [episode for count in range(3, 3 + MAX_SHAPES) for episode in images(1, support=count)]
    assert_matches_plain(Engine(learner, "compiled"), learner, episodes)


def flat_gradient(learner, episodes, *options):
    parts = Engine(copy.deepcopy(learner), *options).results(episodes, batch_of(len(episodes)))
    return sum(torch.cat([gradient.flatten() for gradient in part[1:]]) for part in parts)


@pytest.mark.parametrize("engine", ["plain", "compiled"])
@pytest.mark.parametrize("name", [*MODES, "svm", "reptile"])
def test_bf16_is_near_fp32(name, engine):
    if name in MODES:
        learner = fewstep.MAML(conv_net(), steps=1, preconditioner=fewstep.GAP(), normalization=name)
    else:
        learner = (
            fewstep.Reptile(conv_net()) if name == "reptile" else fewstep.HeadLearner(conv_net(), fewstep.heads.SVM())
        )
    episodes = images(2, support=12, query=60)
    half, full = flat_gradient(learner, episodes, engine, None, "bf16"), flat_gradient(learner, episodes, "plain")
    assert half.dtype == torch.float32
    assert 1e-4 < distance(half, full) < 0.3


def test_bf16_keeps_decompositions_and_weights_in_full():
    traced = stepwise.Stepwise(gap(conv_net()), images()[0], half=True)
    nodes = list(traced._stages[1].forward.graph.nodes)
    assert {node.args[0].meta["val"].dtype for node in nodes if node.target is spectral.spectrum} == {torch.float32}
    assert {node.meta["val"].dtype for node in nodes if "convolution.d" in str(node.target)} == {torch.bfloat16}
    with pytest.raises(fewstep.FewstepError, match="float32 model"):
        fewstep.Trainer(fewstep.MAML(conv_net().double()), images(), precision="bf16")


@pytest.mark.parametrize("seconds", [0.5, 2.0])
def test_bf16_warns_where_it_is_slower(seconds, monkeypatch, caplog):
    monkeypatch.setattr(precision, "_seconds", lambda dtype, *_: seconds if dtype == torch.bfloat16 else 1.0)
    fewstep.Trainer(fewstep.MAML(conv_net()), images(), precision="bf16")
    assert ("2.0 times as long in bf16" in caplog.text) == (seconds > 1)


def assert_same_scores(score, learner, episodes, how):
    learner.loss, before = lambda guess, y: F.cross_entropy(guess, y), copy.deepcopy(learner.state_dict())
    # With probabilities for labels the score is the loss, which shows any difference.
    if score is score_steps and not isinstance(learner, fewstep.HeadLearner):
        episodes = [episode._replace(query_y=F.one_hot(episode.query_y).double()) for episode in episodes]
    fast, plain = ([each.values for each in score(learner, episodes, how, fast=fast)] for fast in (True, False))
    assert_close(fast, plain)
    assert_close(learner.state_dict(), before, rtol=0, atol=0)


@pytest.fixture
def mapped(monkeypatch):
    """Whether each call of the mapper was served by a trace."""
    served, call = [], mapping.Mapper.__call__
    monkeypatch.setattr(mapping.Mapper, "__call__", lambda *given: served.append(r := call(*given)) or r)
    return served


@pytest.mark.parametrize("normalization", MODES)
@pytest.mark.parametrize("kind", ["gap", "reptile", "heads"])
def test_fast_evaluation_of_a_conv_net(kind, normalization, mapped, two_threads, float64):
    build = gap if kind == "gap" else lambda model, **options: fewstep.Reptile(model, inner_batch=4, **options)
    learner, episodes = build(conv_net(nn.Dropout()), normalization=normalization), images(predicting.CHUNK_TASKS + 2)
    if kind == "heads":
        assert_same_scores(score_heads, learner, episodes, [fewstep.heads.Ridge(), fewstep.heads.Prototypes()])
    else:
        assert_same_scores(score_steps, learner, episodes, [2, 0])
    assert mapped and None not in mapped


@pytest.mark.parametrize("name", ["frozen", "in-place", "GRU", "control flow", "a hook"])
def test_fast_evaluation_of_other_models(name, mapped, float64):
    learner = gap((zoo.TRACEABLE | zoo.DATA_DEPENDENT | zoo.STATEFUL)[name]())
    assert_same_scores(score_steps, learner, [classification((4, 6)) for _ in range(predicting.CHUNK_TASKS)], [2])
    assert any(mapped) == (name in zoo.TRACEABLE)


def test_evaluation_takes_tasks_of_many_sizes_a_chunk_at_a_time(monkeypatch, float64):
    monkeypatch.setattr(predicting, "CHUNK_TASKS", 3)
    learner, episodes = gap(conv_net()), [episode for count in range(3, 10) for episode in images(1, support=count)]
    assert_same_scores(score_steps, learner, episodes, [1])
    source = iter(episodes)
    next(predicting.predictions(learner, source, lambda chunk, _: chunk, fast=True))
    assert len(list(source)) == 4
