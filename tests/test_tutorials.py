"""The tutorials as written, with a tiny backbone in the place of the hub's, and less training."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY
from PIL import Image

import fewstep


def read(page):
    return (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")


def blocks(language, page):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL))


def make_data(page):
    script, *arguments = re.search(r"^python (.*)", read(page), re.MULTILINE)[1].split()
    return subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def follow(fewstep_cli, tmp_path, monkeypatch):
    """Run a page's commands and then its Python, and give the names that it defined."""
    monkeypatch.chdir(tmp_path)

    def run(page):
        for command in re.findall(r"^fewstep (.*)", blocks("sh", page), re.MULTILINE):
            less = TINY if command.startswith(("train", "compare")) else []
            status, _, err = fewstep_cli(*shlex.split(command.partition(" > ")[0]), *less)
            assert status == 0, err
        names = {}
        exec(blocks("python", page), names)
        return names

    return run


def test_one_tutorial_follows_the_other_and_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [make_data(page).returncode for page in ("tables", "photos")] == [0, 0]
    (tmp_path / "machines.csv").write_text("mine")
    assert "already here: machines.csv" in make_data("tables").stderr
    assert (tmp_path / "machines.csv").read_text() == "mine"


def test_the_photos_tutorial(follow, published, monkeypatch):
    folder = published("basic")[0]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: str(folder / file))
    assert make_data("photos").returncode == 0
    names = follow("photos")
    (own,) = names["fewstep"].load("shapes.fewstep").predict("unsorted/some-square.jpg")
    assert names["probabilities"][0] == pytest.approx(own.probabilities, abs=1e-4)

    model, random = fewstep.load("shapes.fewstep"), np.random.default_rng(0)
    colour, grey = Image.fromarray(random.integers(0, 256, (50, 70, 4), np.uint8)), random.random((60, 45))
    turned = Image.Exif()
    turned[0x0112] = 6
    colour.save("transparent.png")
    colour.convert("LA").save("grey-transparent.png")
    colour.convert("RGB").quantize(8).save("palette.gif", transparency=2)
    colour.convert("RGB").save("turned.jpg", exif=turned)
    colour.convert("RGB").save("turned.tiff", exif=turned)
    colour.convert("CMYK").save("cmyk.jpg")
    colour.convert("1").save("one-bit.png")
    Image.fromarray((65535 * grey).astype(np.uint16)).save("16-bit.png")
    Image.fromarray((65535 * grey).astype(">u2")).save("16-bit.tiff")
    Image.fromarray(grey.astype(np.float32)).save("float.tiff")
    Image.fromarray((255 * grey).astype(np.float32)).save("float-255.tiff")
    files = [path for suffix in ("png", "gif", "jpg", "tiff") for path in Path().glob(f"*.{suffix}")]
    assert len(files) == 11
    for path in files:
        assert np.abs(255 * names["prepare"](path) - model.format.pixels(path, "")).max() < 1.5, path


def test_the_text_tutorial(follow, encoder, tmp_path):
    shutil.copytree(encoder, tmp_path / "sentence-transformers" / "all-MiniLM-L6-v2")
    assert make_data("text").returncode == 0
    names = follow("text")
    assert names["probabilities"][0] == pytest.approx(names["result"].probabilities, abs=1e-3)


def test_the_page_on_classifiers():
    exec(blocks("python", "classifiers"), names := {})
    assert names["scores"].mean() > 0.9


def test_the_tables_tutorial(follow):
    assert make_data("tables").returncode == 0
    names = follow("tables")
    assert names["answer"] == pytest.approx(names["result"].prediction)


def test_the_research_tutorial(follow, monkeypatch):
    example = (ROOT / "examples" / "momentum.py").read_text(encoding="utf-8")
    assert example[example.index("class ") :] in read("research")
    shutil.copytree(ROOT / "examples", "examples")
    fit, evaluate = fewstep.Trainer.fit, fewstep.evaluate
    monkeypatch.setattr(fewstep.Trainer, "fit", lambda self, count, **options: fit(self, min(count, 4), **options))
    monkeypatch.setattr(fewstep, "evaluate", lambda *given: evaluate(*given, episodes=3))
    monkeypatch.setitem(fewstep.Trainer.__init__.__kwdefaults__, "engine", "plain")
    follow("research")
    methods = json.loads(Path("comparison", "comparison.json").read_text())["methods"]
    assert len(methods) == 3
