import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import classification, fine_tuned
from torch import nn
from torch.testing import assert_close

import fewstep

pytestmark = pytest.mark.usefixtures("float64")


def net(**options):
    norm = nn.BatchNorm2d(4, **options)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), norm, nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(36), nn.Linear(36, 3))
    model(3 * torch.randn(8, 1, 5, 5) + 1)  # stored statistics that differ from any episode's
    return model


def with_support_statistics(model, support_x):
    """Freeze each layer at the mean and biased variance of what it sees of the support set."""

    def keep(layer, inputs):
        others = [0, *range(2, inputs[0].ndim)]
        kept[layer] = inputs[0].mean(others), inputs[0].var(others, unbiased=False)

    kept = {}
    hooks = [m.register_forward_pre_hook(keep) for m in model if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    with torch.no_grad():
        model(support_x)
    for hook in hooks:
        hook.remove()
    for layer, (mean, variance) in kept.items():
        layer.running_mean, layer.running_var = mean, variance
    return model.eval()


def check(learner, episode, expected):
    before = copy.deepcopy(learner.state_dict())
    assert_close(learner.adapt(*episode[:2])(episode.query_x), expected.detach())
    assert_close(learner.meta_loss(episode), F.cross_entropy(expected, episode.query_y))
    assert_close(learner.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}, {"eps": 0.1}], ids=str
)
def test_support(options):
    learner, episode = fewstep.MAML(net(**options), steps=2, lr=0.1), classification((1, 5, 5))
    check(learner, episode, with_support_statistics(fine_tuned(learner, episode), episode.support_x)(episode.query_x))


def test_transductive():
    learner, episode = fewstep.MAML(net(), steps=2, lr=0.1, normalization="transductive"), classification((1, 5, 5))
    check(learner, episode, fine_tuned(learner, episode)(episode.query_x))
    predictor = learner.adapt(*episode[:2])
    assert not torch.allclose(predictor(episode.query_x[:4]), predictor(episode.query_x)[:4])


def test_a_lone_transductive_query_uses_the_support_set():
    learner = fewstep.MAML(net(), steps=2, lr=0.1, normalization="transductive")
    episode = classification((1, 5, 5), query=1)
    check(learner, episode, with_support_statistics(fine_tuned(learner, episode), episode.support_x)(episode.query_x))


def test_running():
    learner, episode = fewstep.MAML(net(), steps=2, lr=0.1, normalization="running"), classification((1, 5, 5))
    expected = fine_tuned(copy.deepcopy(learner).eval(), episode)(episode.query_x)
    check(learner, episode, expected)


def test_running_with_fresh_statistics_says_so(caplog):
    fewstep.MAML(net(), normalization="running")
    assert not caplog.text
    fewstep.MAML(fewstep.models.Conv4(1, 5), normalization="running")
    assert "normalise nothing" in caplog.text


def test_running_needs_stored_statistics():
    with pytest.raises(fewstep.FewstepError, match="track_running_stats"):
        fewstep.MAML(net(track_running_stats=False), normalization="running")


def test_a_layer_called_twice_keeps_each_calls_statistics():
    norm = nn.BatchNorm1d(4)
    model = nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 4), nn.ReLU(), norm, nn.Linear(4, 3))
    learner, (x, y, *_) = fewstep.MAML(model, steps=0), classification((4,))
    assert_close(learner.adapt(x, y)(x[:2]), copy.deepcopy(model)(x)[:2].detach())


def test_a_subclass_keeps_its_own_forward():
    class Squashed(nn.BatchNorm1d):
        def forward(self, x):
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).tanh()

    model, (x, y, *_) = nn.Sequential(Squashed(4), nn.Linear(4, 3)), classification((4,))
    assert_close(fewstep.MAML(model, steps=0).adapt(x, y)(x[:2]), copy.deepcopy(model)(x)[:2].detach())


def test_a_layer_that_only_queries_reach_uses_what_it_stores():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.norm(x) if x.mean() > 5 else x)

    model, (x, y, *_) = Branching(), classification((4,))
    assert_close(fewstep.MAML(model, steps=0).adapt(x, y)(x + 10), model.eval()(x + 10).detach())


def test_one_support_example_stays_finite():
    learner, episode = fewstep.MAML(net(), steps=1), classification((1, 5, 5), support=1)
    assert learner.meta_loss(episode).isfinite()
