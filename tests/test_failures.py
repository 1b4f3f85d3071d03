"""Interrupts, broken streams, a lack of memory, and the wording of remedies."""

import base64
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from helpers import ROOT

import fewstep
from fewstep.cli import commands
from fewstep.cli.main import main
from fewstep.cli.tables import aligned
from fewstep.data import ExampleSet
from fewstep.experiments import memory
from fewstep.experiments.resolve import resolve
from fewstep.report.page import Section
from fewstep.report.style import literal, panels

FIXTURES = ROOT / "tests" / "fixtures"
needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")


def test_ctrl_c_while_torch_is_imported(tmp_path):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    done = subprocess.run([sys.executable, "-m", "fewstep", "recipes"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_ctrl_c_that_a_library_turns_into_another_error(monkeypatch):
    def importing(parsed, console):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setitem(commands._COMMANDS, "recipes", importing)
    assert main(["recipes"]) == 130
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@needs_dev_full
@pytest.mark.parametrize("command", ["recipes", "--help"])
def test_a_full_disk_under_stdout(command, fewstep_cli, monkeypatch):
    with Path("/dev/full").open("w") as full:  # closing it flushes, as Python does at exit
        monkeypatch.setattr(sys, "stdout", full)
        status, _, err = fewstep_cli(command)
    assert (status, "to stdout: No space left" in err) == (1, True)


def test_a_pipe_that_nobody_reads_and_a_closed_stdout(fewstep_cli, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert fewstep_cli("recipes") == (141, "", "")
    monkeypatch.setattr(sys, "stdout", None)
    status, _, err = fewstep_cli("predict", "model", "input")
    assert (status, "stdout, which is closed" in err) == (1, True)


@needs_dev_full
def test_a_command_goes_on_without_its_stderr(fewstep_cli, monkeypatch):
    monkeypatch.setitem(commands._COMMANDS, "recipes", lambda _, console: (console.print("working"), print("result")))
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stderr", full)
        assert fewstep_cli("recipes")[:2] == (0, "result\n")


@pytest.mark.parametrize("command", ["train", "train navigation", "compare --methods maml"])
def test_a_network_too_large_for_memory_is_refused_unbuilt(command, fewstep_cli, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "memory_limit", lambda: 16 * 10**9)
    status, _, err = fewstep_cli(*command.split(), "--width", 8192, "--depth", 100, "--out", tmp_path / "run")
    assert (status, "there is 16.0 GB. Lower --width or --depth" in err, list(tmp_path.iterdir())) == (1, True, [])


def test_the_bound_on_memory_counts_weights_and_outputs():
    config = resolve("omniglot", {"width": 8, "queries": 3})
    weights = 1 * 8 * 9 + 3 * 8 * 8 * 9 + 4 * 2 * 8
    outputs = 8 * (28**2 + 14**2 + 7**2 + 3**2)
    assert memory.least_bytes(config) == (4 * weights * 12, 4 * outputs * 5 * (1 + 3))
    assert sum(memory.least_bytes(resolve("cifar-fs-paper-resnet12", {}))) < 2 * 10**9


def test_a_failed_allocation_is_explained(fewstep_cli, monkeypatch):
    monkeypatch.setitem(commands._COMMANDS, "evaluate", lambda *_: torch.empty(2**58))
    status, _, err = fewstep_cli("evaluate", "run")
    assert (status, "not enough memory" in err, "--shots" in err, "--width" in err) == (1, True, True, False)


def test_any_name_stays_text_in_a_figure():
    names = ["猫", "मछली", "$x^$", "5$", r"\$", "a<b&c--", "bell\a"]
    figure, (axes,) = panels(1)
    axes.set_xticks(range(len(names)), map(literal, names))
    with warnings.catch_warnings(action="error"):
        picture = base64.b64decode(Section("", "", figure).source.partition(",")[2])
    texts = [element.text for element in ElementTree.fromstring(picture).findall(".//{*}text")]
    assert texts[: len(names)] == [*names[:-1], "bell?"]
    assert aligned([["猫", "1"], ["cat", "2"]]) == "猫    1\ncat   2"


@pytest.mark.parametrize("flag", ["--episodes", "--test-episodes"])
@pytest.mark.parametrize("command", [["evaluate"], ["diagnose"], ["compare", "--methods", "maml", "--out"]])
def test_a_message_names_the_flag_as_it_was_typed(command, flag, fewstep_cli, tmp_path):
    folder = tmp_path if "compare" in command else FIXTURES / "run-v1"
    assert fewstep_cli(*command, folder, flag, 1)[2].startswith(f"Error: {flag} must be")


WAVES = [{"x": x, "y": x} for x in range(6)]
PYTHON_MISTAKES = {
    "no model": lambda: fewstep.load("absent"),
    "no run": lambda: fewstep.load_learner("absent"),
    "a method": lambda: fewstep.adapt(FIXTURES / "run-v1", WAVES, method="rigde"),
    "an environment": lambda: fewstep.adapt(FIXTURES / "run-v1", WAVES, env="a:b"),
    "no target": lambda: fewstep.adapt(FIXTURES / "run-v1", [{"x": 1}]),
    "a size": lambda: fewstep.adapt(FIXTURES / "pretrained-run-v1", [], image_size=999),
    "a policy": lambda: fewstep.adapt(FIXTURES / "policy-run-v1", [0, 0], target="y"),
    "a folder": lambda: fewstep.load(FIXTURES / "models-v1" / "table.fewstep").save("."),
    "a format": lambda: fewstep.load(FIXTURES / "models-v1" / "table.fewstep").export("model.h5"),
    "ways": lambda: ExampleSet(torch.randn(60, 2), list(range(15)) * 4).tasks("train", ways=50),
    "shots": lambda: ExampleSet(torch.randn(60, 2), list(range(15)) * 4).tasks("test", shots=50),
}


@pytest.mark.parametrize("mistake", PYTHON_MISTAKES)
def test_a_python_caller_is_not_told_of_flags(mistake, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fewstep.FewstepError) as raised:
        PYTHON_MISTAKES[mistake]()
    assert " --" not in str(raised.value)


def test_a_users_own_dashes_are_left_alone(tmp_path):
    model, path = fewstep.load(FIXTURES / "models-v1" / "table.fewstep"), tmp_path / "my --out"
    model.save(path)
    with pytest.raises(fewstep.FewstepError) as raised:
        model.save(path)
    assert str(raised.value) == f"{path} exists. Choose another `path`, or replace it with `overwrite=True`."
