"""Each native kernel against PyTorch's own operations, to the second derivative."""

import pytest
import torch
import torch.nn.functional as F
from helpers import distance, needs_compiler
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fewstep.engine import inference
from fewstep.engine.fast_layers import FastLayers
from fewstep.engine.native import convolution, library, memory, spectral, stem
from fewstep.learners import normalization
from fewstep.rules import gap

pytestmark = needs_compiler


def derivatives(function, leaves):
    """The value, the gradients of a function of it, and those of a function of the gradients."""
    generator = torch.Generator().manual_seed(0)

    def scrambled(tensor):
        return (tensor * torch.randn(tensor.shape, generator=generator, dtype=torch.float64)).sin().sum()

    value = function()
    first = torch.autograd.grad(scrambled(value), leaves, create_graph=True, materialize_grads=True)
    return value, first, torch.autograd.grad(sum(map(scrambled, first)), leaves, materialize_grads=True)


def assert_same(function, leaves, **options):
    def faster():
        with FastLayers(**options):
            return function()

    ours, theirs = derivatives(faster, leaves), derivatives(function, leaves)
    assert_close(ours, theirs, rtol=1e-7, atol=1e-7)
    assert ours[0].is_contiguous() == theirs[0].is_contiguous()


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@given(*[st.integers(1, 9)] * 3, st.integers(8, 45), st.integers(8, 45), st.integers(0, 2), st.integers(1, 2))
def test_winograd(images, height, width, inputs, outputs, padding, threads):
    x, weight = random(images, inputs, height + 2, width + 2), random(outputs, inputs, 3, 3)
    torch.set_num_threads(threads)
    try:
        assert_same(lambda: F.conv2d(x, weight, padding=padding) / 200, [x, weight])
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("images", "size", "padding"), [(5, (4, 3), 1), (23, (13, 10), 1), (3, (9, 6), 0), (2, (5, 7), 2)]
)
def test_winograd_with_many_channels(images, size, padding, two_threads):
    x, weight = random(images, 260, *size), random(277, 260, 3, 3)
    y = F.conv2d(x, weight, padding=padding)
    upstream, x, weight, gradients = y.detach(), x.detach(), weight.detach(), torch.autograd.grad(y, (x, weight), y)
    assert distance(convolution.convolve(x, weight, padding, False), upstream) < 1e-13
    assert distance(convolution.convolve(upstream, weight, 2 - padding, True), gradients[0]) < 1e-13
    assert distance(convolution.convolve_to_weight(x, upstream, padding), gradients[1]) < 1e-13


def test_winograd_rounds_little_in_float32():
    x, weight = torch.randn(9, 70, 13, 14), torch.randn(50, 70, 3, 3)
    y = F.conv2d(x.double(), weight.double(), padding=1)
    assert distance(convolution.convolve(x, weight, 1, False), y) < 2e-6
    expected = nn.grad.conv2d_weight(x.double(), weight.shape, y, padding=1)
    assert distance(convolution.convolve_to_weight(x, y.float(), 1), expected) < 2e-6


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(0, 2), bias=False),
        lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect", groups=2),
        lambda: nn.Conv2d(4, 6, 2, dilation=2, padding="same"),
        lambda: nn.Conv2d(4, 6, 3, stride=2, padding="valid").to(memory_format=torch.channels_last),
        lambda: nn.Conv2d(4, 6, 1),
    ],
)
def test_other_convolutions(layer, float64):
    layer, x = layer(), random(2, 4, 7, 6)
    assert_same(lambda: layer(x) / 9, [x, *layer.parameters()])


ENDINGS = {
    "nothing": lambda y: y,
    "relu": torch.relu,
    "pool": lambda y: F.max_pool2d(y, 2),
    "relu, pool": lambda y: F.max_pool2d(F.relu(y, inplace=True), 2, 2),
    "pool, leaky": lambda y: F.leaky_relu(F.max_pool2d(y, (2, 2)), 0.1),
    "falling activation": lambda y: F.max_pool2d(F.leaky_relu(y, -0.5), 2),
    "two pools": lambda y: F.max_pool2d(F.max_pool2d(y.relu(), 2), 2),
    "another pool": lambda y: F.max_pool2d(y, 2, ceil_mode=True),
    "changed between": lambda y: F.max_pool2d(y.neg_(), 2),
    "used twice": lambda y: F.max_pool2d(y.relu_(), 2) + y.mean(),
    "a hook": lambda y: y.register_hook(lambda g: 2 * g) and F.max_pool2d(y, 2),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("statistics", ["own", "given"])
@pytest.mark.parametrize(("inputs", "size", "padding"), [(1, (8, 8), 1), (3, (9, 11), 0), (9, (7, 6), 1)])
def test_blocks(inputs, size, padding, statistics, ending):
    x = random(3, inputs, *size).requires_grad_(inputs > 4)  # the others are first layers
    weight, bias, gamma, beta = leaves = random(19, inputs, 3, 3), random(19), random(19), random(19)
    given = None if statistics == "own" else (random(19).detach(), random(19).detach().exp())

    def block():
        return ENDINGS[ending](
            normalization.normalize(F.conv2d(x, weight, bias, 1, padding), given, gamma, beta, 0.1)[0]
        )

    assert_same(block, [*leaves, x] if x.requires_grad else leaves)


def test_equal_values_in_a_window_and_nan():
    x = torch.randint(-1, 2, (2, 3, 6, 6)).double().requires_grad_()
    assert_same(lambda: F.max_pool2d(F.batch_norm(x, None, None, training=True), 2), [x])
    x = torch.tensor([[-torch.inf, 1, torch.nan, 2, 0, 0], [0, -torch.inf, 3, 4, torch.inf, 0]])[None, None]
    with FastLayers():
        pooled = F.max_pool2d(F.batch_norm(x, torch.zeros(1), torch.ones(1), eps=0).relu(), 2)
    assert_close(pooled.flatten(), torch.tensor([1, torch.nan, torch.inf]), equal_nan=True)


@pytest.mark.parametrize("inputs", [1, 9])
def test_stored_statistics_are_updated_and_survive_a_large_mean(inputs):
    x = torch.randn(5, inputs, 21, 20) + 100
    ours, theirs = (nn.Sequential(nn.Conv2d(inputs, 10, 3), nn.BatchNorm2d(10), nn.MaxPool2d(2)) for _ in "12")
    theirs.double().load_state_dict(ours.state_dict())
    with FastLayers():
        y = ours(x)
    assert distance(y, theirs(x.double())) < 2e-4
    assert_close(ours.state_dict(), theirs.float().state_dict(), rtol=1e-4, atol=1e-5)


@given(st.integers(1, 70), st.integers(0, 50), st.sampled_from([None, 0.0, 0.01]), st.sampled_from([1e-30, 1.0, 1e30]))
def test_gap_kernels(rows, more, tau, size):
    matrix, diagonal, upstream = random(rows, rows + more), random(rows), random(rows, rows + more)
    ours, theirs = (scale(matrix * size, diagonal, tau) / size for scale in (spectral.scale, gap.scale))
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y, (matrix, diagonal), upstream) for y in (ours, theirs)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "matrix", [torch.zeros(9, 12), torch.ones(9, 12), torch.eye(9, 12), torch.eye(9, 12).flip(0) ** 2]
)
def test_degenerate_spectra(matrix):
    eigenvalues, basis = spectral.spectrum(matrix.double())
    assert_close(basis @ basis.T, torch.eye(9).double())
    assert_close(basis.T * eigenvalues @ basis, (matrix @ matrix.T).double())


def test_a_diverged_gradient_passes_through():
    assert spectral.scale(torch.full((3, 4), torch.nan), torch.ones(3), 0.01).isnan().all()


def test_large_activations_reuse_memory_only_once_it_is_free():
    first = memory.new_images(torch.zeros(1), 4, 64, 64, 64)
    address, view = first.data_ptr(), first[1]
    del first
    assert memory.new_images(view, 4, 64, 64, 64).data_ptr() != address
    del view
    assert memory.new_images(torch.zeros(1), 4, 64, 64, 63).data_ptr() == address


def test_a_damaged_or_unwritable_cache_costs_only_a_build(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSTEP_CACHE", str(tmp_path))
    library.load.__wrapped__("fold", torch.float32)
    (kept,) = (tmp_path / "kernels").iterdir()
    start = kept.read_bytes()[:5000]
    kept.unlink()  # this process has it loaded, so it must not be cut in place
    kept.write_bytes(start)
    assert library.load.__wrapped__("fold", torch.float32).fold_forward
    assert kept.stat().st_size > 5000
    monkeypatch.setenv("FEWSTEP_CACHE", str(kept))
    assert library.load.__wrapped__("fold", torch.float32).fold_forward


@given(st.integers(2, 70), st.floats(0, 1), st.sampled_from([torch.float32, torch.float64]))
def test_a_gradient_of_low_rank(rows, share, dtype):
    rank = 1 + int(share * (rows - 1))
    left, right = (torch.linalg.qr(random(size, rank).detach())[0] for size in (rows, rows + 3))
    matrix, diagonal = (left * torch.logspace(0, -2, rank) @ right.T).to(dtype), torch.rand(rows, dtype=dtype)
    eigenvalues, basis = spectral.spectrum(matrix)
    assert_close(basis @ basis.T, torch.eye(rows, dtype=dtype))
    assert_close(eigenvalues[:rank].float(), torch.logspace(0, -4, rank), rtol=1e-4, atol=0)
    assert distance(spectral.scale(matrix, diagonal, 0.01), gap.scale(matrix, diagonal, 0.01)) < 1e-4


@given(*[st.integers(1, 3)] * 2, *[st.integers(1, 20)] * 2, st.integers(0, 2))
def test_the_moments_of_patches(images, inputs, height, width, padding):
    x = random(images, inputs, height + 2 - min(padding, 1) * 2, width + 2 - min(padding, 1) * 2).detach() + 3
    patches = F.unfold(x, 3, padding=padding).transpose(0, 1).flatten(1)
    assert_close(stem.patch_moments(x, padding), (patches.mean(1), patches.cov(correction=0)))


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 40), st.booleans(), st.sampled_from([None, 9.0]))
def test_attention(queries, keys, width, masked, scale):
    query, key, value = (torch.randn(2, count, 3, width).transpose(1, 2) for count in (queries, keys, keys))
    mask = torch.rand(2, 1, 1, keys) < 0.5 if masked else None
    expected = F.scaled_dot_product_attention(query.double(), key.double(), value.double(), mask, scale=scale)
    assert_close(inference.attention(query, key, value, mask, scale), expected.float(), rtol=1e-4, atol=1e-4)


def test_attention_is_native_only_without_gradients_and_passes_nan_on(monkeypatch):
    calls, x, attention = [], torch.randn(4, 4, 64, 64), inference.attention
    monkeypatch.setattr(inference, "attention", lambda *given: calls.append(1) or attention(*given))
    x[0, 0, 0, 0] = torch.nan
    with inference.fast_inference():
        expected = F.scaled_dot_product_attention(x, x, x)
        with torch.no_grad():
            F.scaled_dot_product_attention(x, x, x, is_causal=True)
            assert_close(F.scaled_dot_product_attention(x, x, x), expected, equal_nan=True)
    assert len(calls) == 1
