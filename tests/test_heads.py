import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn.svm import LinearSVC
from torch.testing import assert_close

import fewstep
from fewstep.heads import SVM, GradientSteps, Prototypes, Ridge
from fewstep.heads.svm_dual import solve_dual

pytestmark = pytest.mark.usefixtures("float64")

HEADS = {
    "prototypes": Prototypes,
    "ridge": Ridge,
    "svm": SVM,
    "textbook svm": lambda: SVM(delta=0.0),
    "hard-margin svm": lambda: SVM(c=1e4, delta=0.0),
    "normalised svm": lambda: SVM(normalize=True),
    "steps": GradientSteps,
}


def task(ways=4, shots=3, size=6):
    labels = torch.arange(ways).repeat(shots)
    return torch.randn(ways, size)[labels] + torch.randn(len(labels), size), labels, torch.randn(7, size)


def test_prototypes_give_the_probabilities_of_squared_distances():
    x, y, query = task()
    x, y = x[:-3], y[:-3]
    y[0] = 1  # classes of unequal size
    means = torch.stack([x[y == label].mean(0) for label in range(4)])
    expected = -0.5 * torch.cdist(query, means).square()
    assert_close(Prototypes(scale=0.5)(x, y, query).log_softmax(1), expected.log_softmax(1))


@pytest.mark.parametrize("size", [3, 40], ids=["fewer features than examples", "more"])
def test_ridge_is_scikit_learns(size):
    x, y, query = task(size=size)
    for targets, fitted_to, scale in (
        (y, F.one_hot(y), 2),
        (values := torch.randn(12, 2), values, 1),
        (values[:, 0], values[:, 0], 1),
    ):
        expected = linear_model.Ridge(alpha=0.7, fit_intercept=False).fit(x, fitted_to).predict(query)
        assert_close(Ridge(0.7, scale=2)(x, targets, query), scale * torch.from_numpy(expected))


@pytest.mark.parametrize("c", [0.01, 0.1, 10.0])
@pytest.mark.parametrize(("ways", "shots", "size"), [(5, 1, 64), (5, 5, 20), (3, 20, 4)])
def test_the_svm_is_scikit_learns(c, ways, shots, size):
    x, y, query = task(ways, shots, size)
    peer = LinearSVC(C=c, multi_class="crammer_singer", fit_intercept=False, tol=1e-11, max_iter=10**6, random_state=0)
    expected = torch.from_numpy(peer.fit(x, y).decision_function(query))
    assert_close(SVM(c, delta=0.0, scale=1.0)(x, y, query), expected, rtol=0, atol=1e-4)


def test_delta_is_a_private_feature_for_each_example():
    x, y, query = task()
    widened, padded = torch.cat([x, 2 * torch.eye(len(x))], 1), F.pad(query, (0, len(x)))
    assert_close(SVM(delta=4.0)(x, y, query), SVM(delta=0.0)(widened, y, padded))


@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(1, 4), st.integers(1, 30), st.integers(-3, 3))
def test_the_svms_duality_gap_closes(seed, ways, shots, size, exponent):
    torch.manual_seed(seed)
    x, y, _ = task(ways, shots, size)
    one_hot, c = F.one_hot(y).double(), 10.0**exponent
    a = solve_dual(x @ x.T, one_hot, c)
    assert (a <= c * one_hot + 1e-9 * c).all() and (a.sum(1).abs() <= 1e-7 * c).all()
    weight = x.T @ a
    margins = x @ weight - (x @ weight * one_hot).sum(1, keepdim=True) + 1 - one_hot
    primal = weight.square().sum() / 2 + c * margins.amax(1).sum()
    assert_close(primal, (one_hot * a).sum() - weight.square().sum() / 2, rtol=1e-3, atol=0)


def test_svm_problems_are_solved_in_a_batch_as_they_are_alone():
    x = torch.stack([task()[0] * size for size in (0.1, 1, 30)]).requires_grad_()
    one_hot = F.one_hot(task()[1]).double().expand(3, -1, -1)
    grams, direction = x @ x.mT + torch.eye(12), torch.randn(3, 12, 4)
    alone = torch.stack([solve_dual(gram, one_hot[0], 0.1) for gram in grams])
    for together in (solve_dual(grams, one_hot, 0.1), torch.vmap(solve_dual, (0, None, None))(grams, one_hot[0], 0.1)):
        assert_close(together, alone)
        assert_close(*(torch.autograd.grad(a, x, direction, retain_graph=True) for a in (together, alone)))


@pytest.mark.parametrize(("name", "size"), [*((name, 10) for name in HEADS), ("textbook svm", 3), ("ridge", 3)])
def test_gradients_match_finite_differences(name, size):
    x, y, query = task(3, 3, size)
    head = HEADS[name]()
    assert torch.autograd.gradcheck(
        lambda x, query: head(x, y, query), (x.requires_grad_(), query[:2].requires_grad_()), atol=1e-4, eps=1e-5
    )


def test_gradient_steps_are_a_plain_loop():
    x, y, query = task()
    layer = torch.nn.Linear(6, 4, bias=False)
    torch.nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.2)
    for _ in range(9):
        optimizer.zero_grad()
        F.cross_entropy(layer(x), y).backward()
        optimizer.step()
    assert_close(GradientSteps(9, 0.2, normalize=False)(x, y, query), layer(query))


DEGENERATE = {
    "duplicates": lambda x: x[:4].repeat(3, 1),
    "duplicates across classes": lambda x: x[:1].repeat(12, 1),
    "zero": torch.zeros_like,
    "one zero row": lambda x: x * (torch.arange(12) > 0)[:, None],
    "large": lambda x: 1e4 * x,
    "large duplicates": lambda x: 1e4 * x[:3].repeat(4, 1),
    "tiny": lambda x: 1e-12 * x,
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_features_give_finite_logits_and_gradients(name, kind):
    x, y, _ = task(size=20)
    x, head = DEGENERATE[kind](x).float().requires_grad_(), HEADS[name]().float()
    logits = head(x, y, x)
    gradients = torch.autograd.grad(F.cross_entropy(logits, y), [x, *head.parameters()])
    assert all(tensor.isfinite().all() for tensor in (logits, *gradients))
    if kind in ("large", "duplicates"):
        assert logits.argmax(1).equal(y)


@pytest.mark.parametrize("build", [Prototypes, Ridge, SVM, GradientSteps])
def test_normalised_heads_ignore_the_size_of_the_features(build):
    x, y, query = task()
    head = build(normalize=True)
    assert_close(head(300 * x, y, 300 * query), head(x, y, query))


@pytest.mark.parametrize("name", HEADS)
def test_a_label_that_the_support_set_skips_is_never_predicted(name):
    x, y, query = task()
    assert set(HEADS[name]()(x, 2 * y, 10 * query).argmax(1).tolist()) <= {0, 2, 4, 6}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, y: SVM()(x, y.double(), x), "cannot do regression"),
        (lambda x, y: fewstep.HeadLearner(torch.nn.Flatten(), Prototypes(), F.mse_loss), "cannot do regression"),
        (lambda x, y: fewstep.HeadLearner(torch.nn.Flatten(), Ridge), "must be an instance"),
        (lambda x, y: Ridge()(x, y, x[:, :2]), "fitted to 6 features"),
        (lambda x, y: Ridge()(x, y[:2], x), "12"),
        (lambda x, y: Ridge()(x, y - 1, x), "label"),
        (lambda x, y: Ridge(penalty=0), "penalty"),
        (lambda x, y: SVM(c=np.nan), "c must"),
        (lambda x, y: SVM()(x.repeat(900, 1), y.repeat(900), x), "too many for the SVM"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        mistake(*task()[:2])
