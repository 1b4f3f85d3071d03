"""A head that is not linear, and that gives a variance and a novelty score, from training to export."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch import nn

import fewstep
from fewstep.heads import FittedHead, Head, Output
from fewstep.heads.choices import FITTED_HEADS
from fewstep.inputs.vectors import VectorFormat

NOISE = 0.1
X, QUERIES = torch.randn(2, 8, 2, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True).sin()


def kernel(a, b):
    return (-(a[:, None] - b).square().sum(2) / 2).exp()


class Posterior(FittedHead):
    name = "test posterior"

    def __init__(self, support, inverse, y):
        super().__init__()
        for name, tensor in {"support": support, "inverse": inverse, "y": y}.items():
            self.register_buffer(name, tensor)

    def forward(self, features):
        similarity = kernel(features, self.support)
        weights = similarity @ self.inverse
        return Output(weights @ self.y, 1 - (weights * similarity).sum(1, keepdim=True), 1 - similarity.amax(1))


class GaussianProcess(Head):
    regresses = True

    def fit(self, features, y):
        return Posterior(features, torch.linalg.inv(kernel(features, features) + NOISE * torch.eye(len(y))), y)


@pytest.fixture
def model():
    heads = [GaussianProcess().fit(X, Y)]
    return fewstep.Model(VectorFormat(width=2), nn.Identity(), heads, summary={}, scale=3.0, offset=10.0)


def test_a_learner_trains_through_it_and_adapts_with_it():
    learner = fewstep.HeadLearner(fewstep.models.MLP(1, None), GaussianProcess(), F.mse_loss)
    tasks = fewstep.data.SinusoidTasks("test")
    before = fewstep.evaluate(learner, tasks, episodes=30).mean
    fewstep.Trainer(learner, fewstep.data.SinusoidTasks(), engine="plain", lr=0.01).fit(30)
    assert fewstep.evaluate(learner, tasks, episodes=30).mean < before
    task = tasks.task_at(0)
    predictions = learner.adapt(task.support_x, task.support_y)(task.query_x)
    assert F.mse_loss(predictions, task.query_y).item() == pytest.approx(learner.meta_loss(task).item(), rel=1e-3)


def test_predictions_have_its_variance_in_the_targets_units(model):
    oracle = GaussianProcessRegressor(RBF(), alpha=NOISE, optimizer=None).fit(X.double(), Y.double())
    mean, deviation = oracle.predict(QUERIES.double().numpy(), return_std=True)
    found = model.predict(QUERIES)
    assert [each.prediction for each in found] == pytest.approx(10 + 3 * mean, abs=1e-4)
    assert [each.variance for each in found] == pytest.approx((3 * deviation) ** 2, abs=1e-4)
    assert [each.novelty for each in model.predict([X[0], [50.0, 50.0]])] == [0, 1]


def test_it_is_saved_only_where_it_can_be_rebuilt(model, tmp_path, monkeypatch):
    with pytest.raises(fewstep.FewstepError, match="could not rebuild a Posterior"):
        model.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setitem(FITTED_HEADS, Posterior.name, Posterior)
        model.save(tmp_path / "model")
        torch.testing.assert_close(fewstep.load(tmp_path / "model")(QUERIES), model(QUERIES))
    with pytest.raises(fewstep.FewstepError, match=r"has the head 'test posterior'.* Upgrade"):
        fewstep.load(tmp_path / "model")


def test_an_export_has_all_three_outputs(model, tmp_path):
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(["prediction", "variance", "novelty"], {"input": QUERIES.numpy()})
    assert np.stack(found) == pytest.approx(torch.stack(model(QUERIES)).numpy(), abs=1e-5)
