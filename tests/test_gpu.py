"""These need a CUDA card, and skip without one."""

import copy

import pytest
import torch
import zoo
from helpers import batch_of, classification, spread_m

import fewstep
from fewstep.engine.engine import Engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def conv_learner(preconditioner=None, **options):
    model = fewstep.models.Conv4(1, 3, image_size=17, width=8)
    return fewstep.MAML(model, steps=2, lr=0.1, preconditioner=preconditioner, **options)


def assert_trains_as_on_the_cpu(learner, shape, caplog, rel=1e-6, steps=3, **options):
    episodes = [classification(shape) for _ in range(8)]
    on_gpu = fewstep.Trainer(copy.deepcopy(learner), episodes, device="cuda", **options)
    on_cpu = fewstep.Trainer(learner, episodes, engine="plain")
    assert [on_gpu.step() for _ in range(steps)] == pytest.approx([on_cpu.step() for _ in range(steps)], rel=rel)
    assert "without CUDA graphs" not in caplog.text and "one by one" not in caplog.text


@pytest.mark.parametrize("engine", ["plain", "compiled"])
@pytest.mark.parametrize("normalization", ["support", "transductive", "running"])
def test_gap_on_a_conv_net(normalization, engine, caplog, float64):
    learner = spread_m(conv_learner(fewstep.GAP(), normalization=normalization))
    assert_trains_as_on_the_cpu(learner, (1, 17, 17), caplog, engine=engine)


@pytest.mark.parametrize("engine", ["plain", "compiled"])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "attention"])
def test_recurrent_layers_and_attention_at_second_order(name, engine, caplog, float64):
    assert_trains_as_on_the_cpu(fewstep.MAML(zoo.TRACEABLE[name](), steps=2, lr=0.1), (4, 6), caplog, engine=engine)


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_gap_in_float32(chunk_size, caplog):
    """TF32 rounds to about 1e-3. With one task a call, the decompositions are not joined."""
    learner = spread_m(conv_learner(fewstep.GAP()))
    options = {"engine": "compiled", "chunk_size": chunk_size}
    assert_trains_as_on_the_cpu(learner, (1, 17, 17), caplog, rel=2e-4, steps=1, **options)


def test_the_svm_head_is_captured(caplog, float64):
    learner = fewstep.HeadLearner(fewstep.models.MLP(6, None), fewstep.heads.SVM())
    assert_trains_as_on_the_cpu(learner, (6,), caplog, engine="compiled")


def test_a_resumed_run_equals_an_undisturbed_one(tmp_path):
    start, episodes = conv_learner(fewstep.GAP()), [classification((1, 17, 17)) for _ in range(8)]

    def fit(iterations, folder):
        trainer = fewstep.Trainer(copy.deepcopy(start), episodes, device="cuda", engine="plain")
        trainer.fit(iterations, out=tmp_path / folder)
        return trainer.learner.state_dict()

    fit(2, "resumed")
    torch.testing.assert_close(fit(4, "resumed"), fit(4, "whole"), rtol=0, atol=0)


def test_bf16(caplog):
    assert_trains_as_on_the_cpu(conv_learner(), (1, 17, 17), caplog, rel=0.1, precision="bf16")


def test_a_meta_gradient_does_not_wait_for_the_card():
    engine, episodes = Engine(conv_learner().cuda(), "compiled"), [classification((1, 17, 17)).to("cuda")] * 4
    list(engine.results(episodes, batch_of(4)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(engine.results(episodes, batch_of(4)))) == 1
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_evaluation(float64):
    learner, episodes = spread_m(conv_learner(fewstep.GAP())), [classification((1, 17, 17)) for _ in range(30)]
    expected = fewstep.evaluate(learner, episodes, engine="plain").mean
    assert fewstep.evaluate(learner.cuda(), episodes).mean == pytest.approx(expected)
