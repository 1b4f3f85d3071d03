import pytest
import torch
import torch.nn.functional as F
from helpers import classification, distance, finite_differences, m_for, meta_gradient, regression, spread_m, svd_step
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fewstep

SHAPES = [((4, 9), 1), ((9, 4), 1), ((5, 5), 1), ((5, 5), 2), ((32, 1, 3, 3), 1), ((6, 4, 5), 3)] + [
    ((8, 4, 3, 2), mode) for mode in (1, 2, 3, 4)
]


def random_m(preconditioner, gradient):
    return torch.randn_like(preconditioner.initial(gradient)["m"])


def test_worked_example():
    gradient = torch.tensor([[0.0, 1, 0], [3, 0, 0]])
    result = fewstep.GAP().precondition(gradient, {"m": m_for([2.0, 5.0])}, 0)
    assert_close(result, torch.tensor([[0.0, 5, 0], [6, 0, 0]]))


@pytest.mark.parametrize(("shape", "mode"), SHAPES)
@pytest.mark.parametrize("form", ["exact", "detached"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-6)])
def test_step_equals_svd_loop(shape, mode, form, dtype, tolerance):
    gap, gradient = fewstep.GAP(gradient=form, mode=mode), torch.randn(shape, dtype=dtype)
    m = random_m(gap, gradient)
    assert distance(gap.precondition(gradient, {"m": m}, 0), svd_step(gradient, m, mode)) < tolerance


@pytest.mark.parametrize(("shape", "mode"), SHAPES)
def test_approximate_gap_scales_rows(shape, mode, float64):
    approximate, gradient = fewstep.ApproximateGAP(mode=mode), torch.randn(shape)
    m = random_m(approximate, gradient)
    assert_close(approximate.precondition(gradient, {"m": m}, 0), svd_step(gradient, m, mode, approximate=True))


@pytest.mark.parametrize("preconditioner", [fewstep.GAP(), fewstep.ApproximateGAP()])
def test_starts_as_maml(preconditioner, float64):
    gradient = torch.randn(6, 3, 3, 3)
    start = preconditioner.initial(gradient)
    assert start["m"].tolist() == pytest.approx([0.92729] * 6, abs=1e-5)
    assert_close(preconditioner.precondition(gradient, start, 0), gradient)


def test_small_singular_values_survive_float32():
    left, right = torch.linalg.qr(torch.randn(4, 4)).Q, torch.linalg.qr(torch.randn(9, 4)).Q
    gradient = left * torch.tensor([1, 1e-2, 1e-4, 3e-5]) @ right.T
    with torch.autocast("cpu", torch.bfloat16):
        result = fewstep.GAP().precondition(gradient, {"m": m_for([1.0, 2, 3, 4])}, 0)
    assert_close(
        torch.linalg.svdvals(result.double()).float(), torch.tensor([1, 2e-2, 3e-4, 1.2e-4]), rtol=0.01, atol=0
    )


@given(rows=st.integers(2, 7), columns=st.integers(2, 7), rank=st.integers(1, 7), seed=st.integers(0, 99))
def test_step_is_a_descent_direction(rows, columns, rank, seed):
    torch.manual_seed(seed)
    gap, gradient = fewstep.GAP(), torch.randn(rows, rank) @ torch.randn(rank, columns)
    assert (gap.precondition(gradient, {"m": random_m(gap, gradient)}, 0) * gradient).sum() > 0


DEGENERATE = {
    "zero": torch.zeros(4, 6),
    "rank one": torch.outer(torch.arange(1.0, 5), torch.arange(1.0, 7)),
    "repeated": torch.eye(4, 6),
    "repeated and zero": torch.diag(torch.tensor([2.0, 2, 0, 0])),
}


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("scale", [1e-42, 1e-25, 1, 1e25])
@pytest.mark.parametrize("gap", [fewstep.GAP(), fewstep.GAP(tau=0), fewstep.GAP(gradient="detached")], ids=str)
def test_degenerate_gradients_stay_finite(case, scale, gap):
    gradient, m = (scale * DEGENERATE[case]).requires_grad_(), torch.randn(4, requires_grad=True)
    result = gap.precondition(gradient, {"m": m}, 0)
    result.backward(torch.randn_like(result))
    assert all(tensor.isfinite().all() for tensor in (result, gradient.grad, m.grad))


def test_a_diverged_gradient_passes_through():
    result = fewstep.GAP().precondition(torch.full((3, 4), torch.nan), {"m": torch.ones(3)}, 0)
    assert result.isnan().all()


def test_detached_form_holds_u_constant(float64):
    gradient, m, upstream = torch.randn(3, 5, requires_grad=True), m_for([0.5, 1.0, 2.0]), torch.randn(3, 5)
    fewstep.GAP(gradient="detached").precondition(gradient, {"m": m}, 0).backward(upstream)
    u = torch.linalg.svd(gradient.detach()).U
    assert_close(gradient.grad, u @ torch.diag(torch.tensor([0.5, 1.0, 2.0])) @ u.T @ upstream)


def small_mlp(first_order=False, **gap):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))
    learner = fewstep.MAML(model, F.mse_loss, 3, 0.2, preconditioner=fewstep.GAP(**gap), first_order=first_order)
    return spread_m(learner)


@pytest.mark.parametrize("shots", [1, 2, 10])  # one and two examples give gradients of that rank
def test_exact_meta_gradient_on_an_mlp(shots, float64):
    learner, episode = small_mlp(), regression(support=shots)
    measured = finite_differences(learner, episode)
    assert distance(meta_gradient(learner, episode), measured) < 0.01
    assert distance(meta_gradient(small_mlp(tau=1e-8), episode), measured) < 1e-5
    assert distance(meta_gradient(small_mlp(gradient="detached"), episode), measured) > 0.02
    assert distance(meta_gradient(small_mlp(first_order=True), episode), measured) > 0.1


@pytest.mark.parametrize("shots", [1, 2, 10])
def test_float32_meta_gradient_is_not_swamped_by_null_directions(shots):
    learner, episode = small_mlp(), regression(support=shots)
    single = meta_gradient(learner, episode)
    assert distance(single, meta_gradient(learner.double(), fewstep.Episode(*(t.double() for t in episode)))) < 1e-4


@pytest.mark.parametrize("normalization", ["support", "transductive", "running"])
def test_exact_meta_gradient_on_a_conv_net(normalization, float64):
    model, episode = fewstep.models.Conv4(1, 3, image_size=16, width=4), classification((1, 16, 16))

    def learner(**options):
        gap = fewstep.GAP(tau=1e-8)
        return spread_m(
            fewstep.MAML(model, steps=2, lr=0.1, preconditioner=gap, normalization=normalization, **options)
        )

    exact = meta_gradient(learner(), episode)
    directions = torch.randn(25, len(exact))
    measured = finite_differences(learner(), episode, directions, step=1e-8)
    assert distance(directions @ exact, measured) < 0.001
    assert distance(directions @ meta_gradient(learner(first_order=True), episode), measured) > 0.01


def test_first_order_still_trains_m(float64):
    learner, episode = small_mlp(first_order=True), regression()
    learner.steps = 1  # the inner gradient then does not depend on M, so M's first-order gradient is its true one
    count = sum(m.numel() for m in learner.preconditioner.parameters())
    assert distance(meta_gradient(learner, episode)[-count:], finite_differences(learner, episode)[-count:]) < 1e-5


@pytest.mark.parametrize("options", [{"gradient": "exakt"}, {"tau": -1}, {"tau": float("nan")}, {"mode": 0}])
def test_bad_arguments(options):
    with pytest.raises(fewstep.FewstepError, match=next(iter(options))):
        fewstep.GAP(**options)


def test_a_mode_that_a_weight_lacks_is_named():
    with pytest.raises(fewstep.FewstepError, match=r"body\.2\.weight.*no mode 3"):
        fewstep.MAML(fewstep.models.MLP(1, 1), preconditioner=fewstep.GAP(mode=3))
