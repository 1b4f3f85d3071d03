import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.testing import assert_close

import fewstep
from fewstep import measures
from fewstep.analysis import geometry

pytestmark = pytest.mark.usefixtures("float64")

PAIRS = torch.tensor([0, 0, 1, 1])


def clusters(classes=4, each=6, size=5, spread=1.0):
    labels = torch.arange(classes).repeat(each)
    return torch.randn(classes, size)[labels] + spread * torch.randn(len(labels), size), labels


def test_the_worked_example():
    points = torch.tensor([[0.0, 0.0], [0.0, 2.0], [4.0, 0.0], [4.0, 2.0]])
    assert measures.r_fc(points, PAIRS) == measures.quadruple_fc(points, PAIRS) == 0.5
    assert measures.r_hv(*points) == 0
    assert measures.r_hv(*points[[0, 1, 3, 2]]) == pytest.approx(4 / (2 * 20**0.5))  # d = (−4, −2), d′ = (−4, 2)
    assert measures.epsilon(points[:2], points[2:]) == pytest.approx(2 / 5)


def test_r_fc_and_epsilon_are_their_formulas():
    x, y = clusters()
    groups = [x[y == label].numpy() for label in range(4)]
    within = sum(((row - group.mean(0)) ** 2).sum() for group in groups for row in group)
    between = sum(((group.mean(0) - x.numpy().mean(0)) ** 2).sum() for group in groups)
    assert measures.r_fc(x, 10 * y + 3) == pytest.approx(4 / 6 * within / between)
    variance = [group.var(0).sum() for group in (*groups[:2], np.concatenate(groups[:2]))]
    assert measures.epsilon(x[y == 0], x[y == 1]) == pytest.approx((variance[0] + variance[1]) / variance[2])


def test_the_tables_scale_estimates_the_mean_over_all_quadruples():
    x, y = clusters(3, 4, 30)
    fours = [
        x[[a, a2, b, b2]]
        for a, a2, b, b2 in itertools.permutations(range(12), 4)
        if y[a] == y[a2] and y[b] == y[b2] and y[a] != y[b]
    ]
    fc = np.mean([measures.r_fc(four, PAIRS) for four in fours])
    hv = np.mean([(2 * measures.r_hv(*four)) ** 2 for four in fours])
    assert measures.quadruple_fc(x, y, rounds=300) == pytest.approx(fc, rel=0.02)
    assert measures.quadruple_hv(x, y, rounds=300) == pytest.approx(hv, rel=0.02)


def test_noise_scores_4_and_2_on_the_tables_scale():
    x, y = torch.randn(100, 3000), torch.arange(10).repeat(10)
    assert measures.quadruple_fc(x, y) == pytest.approx(4, rel=0.02)
    assert measures.quadruple_hv(x, y) == pytest.approx(2, rel=0.02)


MEASURES = [measures.r_fc, measures.quadruple_fc, measures.quadruple_hv]


@pytest.mark.parametrize("measure", MEASURES)
@given(seed=st.integers(0, 10**6), exponent=st.integers(-6, 6))
def test_shifts_turns_and_scales_change_nothing(measure, seed, exponent):
    torch.manual_seed(seed)
    x, y = clusters()
    moved = (x @ torch.linalg.qr(torch.randn(5, 5)).Q + torch.randn(5)) * 10.0**exponent
    assert_close(measure(moved, y), measure(x, y))
    assert_close(measures.cka(moved, x), torch.tensor(1.0))


@pytest.mark.parametrize("measure", MEASURES)
def test_gradients(measure):
    x, y = clusters(each=3)
    assert torch.autograd.gradcheck(lambda x: measure(x, y), x.requires_grad_())
    for degenerate in (torch.zeros(12, 5), x[:4].repeat(3, 1), x[:3].repeat(4, 1), 1e4 * x):
        features = degenerate.detach().float().requires_grad_()
        value = measure(features, y)
        assert value.isfinite() and torch.autograd.grad(value, features)[0].isfinite().all()


def test_classes_with_one_example_are_left_out_of_quadruples():
    x = torch.randn(7, 3)
    assert_close(measures.quadruple_fc(x, torch.tensor([0, 0, 1, 1, 2, 3, 4]), rounds=9), measures.r_fc(x[:4], PAIRS))
    for labels in (torch.arange(7), torch.zeros(7, dtype=torch.long)):
        with pytest.raises(fewstep.FewstepError, match="two classes with at least two"):
            measures.quadruple_hv(x, labels)


@pytest.mark.parametrize("sizes", [(3, 4), (3, 50)])
def test_cka_is_normalised_hsic(sizes):
    x, y = (torch.randn(20, size) + 1 for size in sizes)
    centre = torch.eye(20) - 1 / 20

    def hsic(x, y):
        return (x @ x.T @ centre @ y @ y.T @ centre).trace()

    assert_close(measures.cka(x, y), hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt())


def with_outliers(count, size):
    """Nearly all of the variance is in a few far points: the hard case for the theorem."""
    return torch.randn(count, size) * torch.where(torch.rand(count, 1) < 0.003, 18.0, 0.1)


@pytest.mark.parametrize("noise", [torch.randn, with_outliers])
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("separation", [20, 30, 100])
def test_the_theorems_bound_holds_on_simulated_clusters(noise, size, separation):
    x, y = (noise(200_000, size) / size**0.5 for _ in range(2))
    y[:, 0] += separation
    bound = measures.one_shot_bound(measures.epsilon(x, y))
    query = x.roll(1, 0)
    accuracy = ((query - x).norm(dim=1) < (query - y).norm(dim=1)).double().mean()
    assert 0.2 < bound <= accuracy


def test_the_bounds_values():
    assert_close(measures.one_shot_bound(torch.tensor([0, 1 / 65, 1 / 33, 1, 2])), torch.tensor([1, 0.5, 0, 0, 0]))


def test_the_measured_one_shot_accuracy_counts_every_triple():
    own, other = torch.randn(6, 3), torch.randn(5, 3) + 1
    right = [(q - a).norm() < (q - b).norm() for q, a in itertools.permutations(own, 2) for b in other]
    assert geometry.nearest_neighbour_accuracy(own, other) == pytest.approx(np.mean(right))
    assert geometry.nearest_neighbour_accuracy(torch.zeros(3, 2), torch.zeros(3, 2)) == 0.5


def test_the_plane_is_close_to_scikit_learns_and_finds_nothing_in_noise():
    x, y = clusters(3, 400, 6)
    x, y = (x * torch.linspace(1, 1.5, 6))[y.argsort()], y.sort().values
    expected = LinearDiscriminantAnalysis().fit(x[::2], y[::2]).transform(x[1::2])
    points = geometry.discriminant_plane(x, y).points
    assert all(abs(np.corrcoef(points[:, axis], expected[:, axis])[0, 1]) > 0.98 for axis in (0, 1))
    noise = geometry.discriminant_plane(torch.randn(120, 500), torch.arange(3).repeat(40))
    assert measures.quadruple_hv(noise.points, noise.labels, rounds=20) > 1.8
