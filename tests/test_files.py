"""What is written, replaced and deleted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, contents

import fewstep
from fewstep import files
from fewstep.deploy.overwriting import check_export_path, check_model_path
from fewstep.errors import WriteError
from fewstep.experiments.run import open_run

FIXTURES = ROOT / "tests" / "fixtures"
REPORT = "<!doctype html>\n<title>fewstep: GAP on sinusoids</title>"


@pytest.mark.parametrize(
    ("mine", "command"),
    [
        ({"page.html": "mine"}, "diagnose run --out page.html"),
        ({"run/report.html": "mine"}, "diagnose run"),
        ({"run/report.html": "mine"}, "train --out run"),
        ({"out/report.html": REPORT, "out/config.json": "{}"}, "diagnose run --out out/report.html"),
        ({"out/report.html": REPORT}, "diagnose run --out out/report.html"),
        ({"out/comparison.json": "{}", "out/notes.txt": "mine"}, "compare --methods maml --out out"),
        ({"out/comparison.json": '{"counts_seeds": true}', "out/report.html": "a"}, "compare --methods maml --out out"),
        ({"out/.thesis.partial": "mine"}, "compare --methods maml --out out"),
        ({"out/.thesis.partial": "mine"}, "train --out out"),
        ({"notes": "mine"}, "adapt run rows.csv --out notes --overwrite"),
        ({}, "adapt run rows.csv --out run/best.safetensors --overwrite"),
        ({"mine.onnx": "mine"}, "export table.fewstep --out mine.onnx"),
    ],
)
def test_no_command_replaces_a_file_that_it_did_not_write(mine, command, tmp_path, monkeypatch, fewstep_cli):
    def everything():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "run-v1", "run")
    shutil.copy(FIXTURES / "models-v1" / "table.fewstep", tmp_path)
    Path("out").mkdir()
    for name, text in mine.items():
        Path(name).write_text(text)
    before = everything()
    status, _, err = fewstep_cli(*command.split())
    assert (status, "--out" in err, everything()) == (1, True, before)


def test_overwrite_replaces_a_model_even_a_damaged_one_and_nothing_else(tmp_path):
    whole, path = (FIXTURES / "models-v1" / "table.fewstep").read_bytes(), tmp_path / "model"
    model = fewstep.load(FIXTURES / "models-v1" / "table.fewstep")
    for old in (whole, whole[:-50], b""):
        path.write_bytes(old)
        model.save(path, overwrite=True)
        assert fewstep.load(path).summary == model.summary
    model.save(path, overwrite=True)
    (tmp_path / "named.fewstep").write_text("unreadable")
    model.save(tmp_path / "named.fewstep", overwrite=True)
    assert fewstep.load(tmp_path / "named.fewstep").summary == model.summary
    path.write_text("mine")
    (tmp_path / "link").symlink_to("absent")
    for taken in (path, tmp_path / "link"):
        with pytest.raises(fewstep.FewstepError, match="is not an adapted model"):
            model.save(taken, overwrite=True)
    assert (path.read_text(), (tmp_path / "link").is_symlink()) == ("mine", True)


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_overwrite_knows_an_export(name, tmp_path):
    fewstep.load(FIXTURES / "models-v1" / "table.fewstep").export(tmp_path / name)
    check_export_path(tmp_path / name, overwrite=True)
    with pytest.raises(fewstep.FewstepError, match="is not an adapted model"):
        check_model_path(tmp_path / name, overwrite=True)


def test_scores_do_not_replace_a_users_file(tmp_path):
    run = open_run(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))
    for key in "ab":
        run.save_scores({"key": key})
    assert contents(run.folder)["scores.json"] == b'{"key": "b"}'
    (run.folder / "scores.json").write_text('{"metric": "mse"}')
    run.save_scores({"key": "c"})
    assert contents(run.folder)["scores.json"] == b'{"metric": "mse"}'


@pytest.mark.skipif(sys.platform == "win32", reason="it waits a minute there")
def test_a_killed_writers_partial_file_is_removed_and_a_live_ones_is_not(tmp_path):
    script = (
        "import pathlib, sys; from fewstep.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as file: file.write(b'x'); file.flush(); print(flush=True); input()"
    )
    (tmp_path / ".mine.partial").write_text("mine")
    command = [sys.executable, "-c", script, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        files.write_whole(tmp_path / "ours", b"1")
        assert len(list(tmp_path.glob(".theirs.*"))) == 1
        writer.kill()
    files.write_whole(tmp_path / "ours", b"2")
    assert contents(tmp_path) == {".mine.partial": b"mine", "ours": b"2"}


@pytest.mark.parametrize("refusals", [3, 1000])
def test_replacing_waits_for_a_reader_as_on_windows(refusals, tmp_path, monkeypatch):
    path, replace, waited = tmp_path / "file", Path.replace, []

    def while_open(self, target):
        if len(waited) < refusals:
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    path.write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", while_open)
    monkeypatch.setattr(files.time, "sleep", lambda seconds: waited.append(files.remove_abandoned(tmp_path)))
    if refusals == 3:
        files.write_whole(path, b"new")
    else:
        with pytest.raises(WriteError, match="Close any program that has it open"):
            files.write_whole(path, b"new")
    assert contents(tmp_path) == {"file": b"new" if refusals == 3 else b"old"}


def test_a_name_as_long_as_the_system_allows_can_be_written(tmp_path):
    files.write_whole(tmp_path / ("猫" * 85), b"1")
    assert contents(tmp_path) == {"猫" * 85: b"1"}
