import os
import tempfile

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

# Two workers share the machine. Commands started by the tests inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def private_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEWSTEP_CACHE"] = folder
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def fewstep_cli(capsys):
    """Run the command in this process: (exit status, stdout, stderr)."""
    from fewstep.cli.main import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run
