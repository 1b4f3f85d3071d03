"""Both tutorials as written, with a tiny backbone in the place of the hub's, and less training."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, TINY


def make_data(page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    script, *arguments = re.search(r"^python (.*)", text, re.MULTILINE)[1].split()
    return subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True, check=False)


def test_one_tutorial_follows_the_other_and_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [make_data(page).returncode for page in ("tables", "photos")] == [0, 0]
    (tmp_path / "machines.csv").write_text("mine")
    assert "already here: machines.csv" in make_data("tables").stderr
    assert (tmp_path / "machines.csv").read_text() == "mine"


@pytest.mark.parametrize("page", ["photos", "tables"])
def test_the_tutorial_runs(page, published, fewstep_cli, tmp_path, monkeypatch):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    if page == "photos":
        folder = published("basic")[0]
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: str(folder / file))
    assert make_data(page).returncode == 0
    for command in re.findall(r"^fewstep (.*)", text, re.MULTILINE):
        assert fewstep_cli(*shlex.split(command), *TINY * command.startswith("train"))[0] == 0
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    if page == "photos":
        (own,) = names["fewstep"].load("shapes.fewstep").predict("unsorted/some-square.jpg")
        assert names["probabilities"][0] == pytest.approx(own.probabilities, abs=1e-4)
    else:
        assert names["answer"] == pytest.approx(names["expected"].prediction)
