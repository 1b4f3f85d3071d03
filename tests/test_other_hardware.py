"""Code for CUDA, MPS and Windows, against imitations of their limits. None of them is run."""

import contextlib
import copy
import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches_plain, classification, spread_m
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fewstep
from fewstep import devices, heads
from fewstep.engine import backends
from fewstep.engine import program as compiling
from fewstep.engine.cuda_graphs import Captured
from fewstep.engine.engine import Engine
from fewstep.engine.native import convolution, library, spectral
from fewstep.errors import WriteError
from fewstep.learners.functional import tensors_of
from fewstep.rules import gap

aten, cudnn = torch.ops.aten, torch.backends.cudnn


class Card(TorchDispatchMode):
    """Stands for `torch.cuda.CUDAGraph`. A capture notes operators and spoils their results, and none may wait."""

    def __init__(self):
        super().__init__()
        self.noted, self.graphs = None, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.noted is None or func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func.__name__.startswith(("_linalg_eigh", "svm_dual", "_local_scalar_dense")):
            raise RuntimeError("operation not permitted when stream is capturing")
        results = func(*args, **kwargs)
        self.noted.append((func, args, kwargs, results))
        return tree_map_only(torch.Tensor, lambda result: result.zero_(), results)

    def graph(self):
        card, noted = self, []

        class Graph:
            def capture_begin(self, pool):
                card.noted, card.graphs = noted, card.graphs + 1

            def capture_end(self):
                card.noted = None

            def replay(self):
                for func, args, kwargs, results in noted:
                    for result, value in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=True):
                        result.copy_(value)

        return Graph()


@pytest.mark.parametrize("method", ["gap", "svm"])
def test_a_capture_of_one_task_pauses_for_what_waits(method, monkeypatch, caplog, float64):
    card = Card()
    monkeypatch.setattr(spectral, "MAX_ROWS", 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", card.graph)
    for name in ("device", "stream", "Stream", "synchronize", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    model = fewstep.models.MLP(6, 3, hidden=[4])
    learner = (
        spread_m(fewstep.MAML(model, steps=1, preconditioner=fewstep.GAP()))
        if method == "gap"
        else fewstep.HeadLearner(model, heads.SVM())
    )
    first, second = classification((6,)), classification((6,))
    with fewstep.data.labels.assuming(3):
        graph = backends.direct(compiling.unrolled(learner, first))
    tensors = [tensor.detach() for tensor in tensors_of(learner).values()]
    captured = Captured(lambda tensors, task: graph(None, *tensors, *task))
    with card:
        captured(tensors, first)
        replayed = captured(tensors, second)
    assert card.graphs == 2 and "without CUDA graphs" not in caplog.text
    assert_close(replayed[0], learner.meta_loss(second))
    assert_close(replayed, graph(None, *tensors, *second))


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.contiguous(memory_format=torch.channels_last)


def test_tasks_are_batched_whatever_layout_a_convolution_returns(graphs, monkeypatch, caplog, float64):
    """As under cuDNN in float64 and under MIOpen, which return no channels-last."""
    pytorch = convolution._pytorch
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(convolution, "_pytorch", lambda *given: pytorch(*given).contiguous())
    model = nn.Sequential(ChannelsLast(), nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))
    learner, episodes = fewstep.MAML(model, steps=1), [classification((2, 4, 4)) for _ in range(2)]
    assert assert_matches_plain(Engine(learner, "compiled"), learner, episodes) == 1
    assert "one by one" not in caplog.text


def test_a_failure_to_batch_is_named(graphs, monkeypatch, caplog, float64):
    def fail(*_, **__):
        raise RuntimeError("no batching rule")

    monkeypatch.setattr(compiling, "batched", fail)
    learner, episodes = fewstep.MAML(nn.Linear(6, 3), steps=1), [classification((6,)) for _ in range(2)]
    assert assert_matches_plain(Engine(learner, "compiled"), learner, episodes) == 2
    assert "batching failed: RuntimeError: no batching rule" in caplog.text


def cudnn_settings():
    return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.deterministic, cudnn.benchmark


@pytest.mark.parametrize("conv", ["tf32", "ieee"])
def test_cudnn_is_exact_in_training_and_testing_and_the_users_settings_return(conv, monkeypatch, request):
    monkeypatch.setattr(cudnn, "benchmark", True)
    request.addfinalizer(lambda: setattr(cudnn, "allow_tf32", True))
    cudnn.conv.fp32_precision = conv
    before, seen = cudnn_settings(), set()

    def loss(outputs, y):
        seen.add((*cudnn_settings(), cudnn.allow_tf32))
        return F.cross_entropy(outputs, y)

    learner, episode = fewstep.MAML(nn.Linear(6, 3), loss, steps=1), classification((6,))
    fewstep.Trainer(learner, [episode], engine="plain").step()
    fewstep.evaluate(learner, [episode])
    learner.adapt(*episode[:2])
    with pytest.raises(ZeroDivisionError), devices.exact_cudnn():
        seen.add(1 / 0)
    assert (seen, cudnn_settings()) == ({("ieee", "ieee", True, False, False)}, before)


class Elsewhere(torch.Tensor):
    """A tensor on the meta device that does hold values."""

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device="meta", **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("use it under WithoutFloat64")


class WithoutFloat64(TorchDispatchMode):
    """Makes the meta device compute as MPS does: with no float64 on it, or in a copy to or from it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        given = any(isinstance(tensor, Elsewhere) for tensor in tensors)
        assert not given or all(isinstance(t, Elsewhere) or t.ndim == 0 for t in tensors), f"two devices in {func}"
        stays = torch.device(kwargs["device"]).type == "meta" if kwargs.get("device") else given
        kwargs |= {"device": "cpu"} if kwargs.get("device") else {}
        args, kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.held, (args, kwargs))
        results = func(*args, **kwargs)
        dtypes = {leaf.dtype for leaf in (*tensors, *tree_leaves(results)) if isinstance(leaf, torch.Tensor)}
        if (given or stays) and torch.float64 in dtypes:
            raise TypeError(f"the device has no float64, in {func}")
        return tree_map_only(torch.Tensor, Elsewhere, results) if stays else results


def with_gradients(function, tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*tensors)
    return [each.cpu() for each in (result, *torch.autograd.grad(result.sin().sum(), tensors))]


HEADS = [heads.Prototypes(), heads.Ridge(), heads.SVM(), heads.RidgeMixture(4, 2), heads.GradientSteps(2)]


@pytest.mark.parametrize("head", [*HEADS, None], ids=lambda head: type(head).__name__ if head else "GAP")
def test_a_device_without_float64_gives_the_cpus_values_and_gradients(head, monkeypatch):
    monkeypatch.setattr(devices, "WITHOUT_FLOAT64", ("meta",))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # the meta device has none
    names = [name for name, _ in head.named_parameters()] if head else []
    tensors = [torch.randn(6, 4), torch.randn(3, 4), *head.parameters()] if head else [torch.randn(3, 5), torch.rand(3)]

    def function(first, second, *weights):
        if head is None:
            return gap.scale(first, second, 0.01)
        labels = torch.arange(6, device=first.device) % 3
        with fewstep.data.labels.assuming(3):
            return torch.func.functional_call(head, dict(zip(names, weights, strict=True)), (first, labels, second))

    with WithoutFloat64():
        found = with_gradients(function, [tensor.to("meta") for tensor in tensors])
        with pytest.raises(TypeError, match="no float64"):
            tensors[0].to("meta").double()
    assert_close(found, with_gradients(function, tensors))


def test_reptile_adapts_on_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(devices, "WITHOUT_FLOAT64", ("meta",))
    learner, x, y = fewstep.Reptile(nn.Linear(3, 1), F.mse_loss, steps=2), torch.randn(4, 3), torch.randn(4, 1)
    moved, expected = copy.deepcopy(learner), learner.adapt(x, y)(x)
    with WithoutFloat64():
        ((found,),) = moved.to("meta").predict_each(
            [fewstep.Episode(x, y, x, y).to("meta")], [2], fewstep.learners.batch.Batch(1)
        )
        assert_close(found.cpu(), expected)


@pytest.mark.parametrize(
    ("platform", "command", "words"),
    [
        ("win32", r"C:\mingw64\bin\g++.exe -m64", [r"C:\mingw64\bin\g++.exe", "-m64"]),
        ("win32", r'"C:\Program Files\LLVM\clang++.exe" -m64', [r"C:\Program Files\LLVM\clang++.exe", "-m64"]),
        ("win32", r"C:\Program Files\g++.exe", [r"C:\Program Files\g++.exe"]),
        ("linux", r"ccache /my\ tools/g++", ["ccache", "/my tools/g++"]),
    ],
)
def test_cxx_keeps_the_backslashes_of_windows(platform, command, words, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name.endswith(".exe"))
    monkeypatch.setattr(sys, "platform", platform)
    assert library._words(command) == words


@pytest.mark.parametrize("cached", [True, False])
def test_a_loaded_library_need_not_be_deleted(cached, monkeypatch, tmp_path):
    loaded, unlink = [], os.unlink

    def as_on_windows(name, **options):
        if any(path.name == Path(name).name and "kernels" not in path.parts for path in loaded):
            raise OSError(13, "the file is in use")
        unlink(name, **options)

    def full(*_):
        raise WriteError("the disk is full")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(library, "_compiler", lambda: (["c++"], ""))
    monkeypatch.setattr(library, "_run", lambda command: Path(command[-1]).write_bytes(b"code"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: loaded.append(Path(name)) or "the library")
    monkeypatch.setattr(os, "unlink", as_on_windows)
    if not cached:
        monkeypatch.setattr(library, "write_whole", full)
    assert library.load.__wrapped__("mlp", torch.float32) == "the library"
    assert ([path.name for path in tmp_path.iterdir()] == ["cache"]) == cached
