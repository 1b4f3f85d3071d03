import contextlib
import functools
import http.server
import json
import os
import signal
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

# Two workers share the machine. Commands started by the tests inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["HF_HUB_OFFLINE"] = "1"  # no test may download a model
os.environ["HF_HUB_CACHE"] = os.devnull
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore Ctrl-C


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Each worker has its own, except for the kernels, which take seconds to build and which CI has built before."""
    kernels = Path(os.environ.get("FEWSTEP_TEST_KERNELS") or tmp_path_factory.getbasetemp().parent / "kernels")
    kernels.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEWSTEP_CACHE"] = folder
        Path(folder, "kernels").symlink_to(kernels)
        yield


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def graphs(monkeypatch):
    """Run traced graphs as they are, without the time that compiling each would take, and list them."""
    import torch._inductor

    from fewstep.engine import backends

    seen = []
    monkeypatch.setattr(backends, "require_compiler", lambda: None)
    monkeypatch.setattr(backends, "generated", lambda *_, **__: None)
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, options: seen.append(graph) or graph)
    return seen


@pytest.fixture
def serve(monkeypatch):
    """Serve a folder from this machine, and give its address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as servers:

        def start(folder):
            handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
            server = servers.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            servers.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}/"

        yield start


@pytest.fixture
def fewstep_cli(capsys):
    """Run the command in this process: (exit status, stdout, stderr)."""
    from fewstep.cli.main import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def as_json(fewstep_cli, capsys):
    def run(*arguments):
        capsys.readouterr()
        status, out, err = fewstep_cli(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny model of each kind with random weights, as transformers builds and saves it: (its folder, itself)."""
    import transformers

    @functools.cache
    def make(kind):
        vit = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 48}
        resnet = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]}
        name, sizes = {
            "dinov2": ("Dinov2Model", vit),
            "vit": ("ViTForImageClassification", vit | {"intermediate_size": 20}),
            "resnet": ("ResNetForImageClassification", resnet),
            "basic": ("ResNetModel", resnet | {"layer_type": "basic"}),
        }[kind]
        torch.manual_seed(0)
        model = getattr(transformers, name)(getattr(transformers, name).config_class(**sizes)).eval()
        for tensor in model.state_dict().values():  # off the ones and zeros, which would hide a swap
            tensor += 0.1 * torch.randn_like(tensor) if tensor.is_floating_point() else 0
        folder = tmp_path_factory.mktemp(kind)
        transformers.logging.disable_progress_bar()
        model.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(
            '{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}'
        )
        return folder, model.base_model

    return make


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from tiny_encoder import save_encoder

    return save_encoder(tmp_path_factory.mktemp("encoder"))
