"""adapt, predict and export on images."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import NAMES, ROOT, TINY, read_csv, write_classes, write_table
from PIL import Image
from torch.testing import assert_close

import fewstep
from fewstep.cli.main import main
from fewstep.data import ImageSet

ODD = ["01", "NA", "a, b", "=SUM(A1)", "<b>", "猫", "-1"]


def write_shapes(folder):
    """Three classes of 16 images, which are no near copies: each has a patch of its class's colour."""
    random = np.random.default_rng(0)
    for place, name in enumerate("abc"):
        (folder / name).mkdir(parents=True)
        for index in range(16):
            cells = random.integers(0, 256, (4, 4, 3), np.uint8)
            cells[:3, 1:3] = 255 * np.eye(3)[place]
            Image.fromarray(cells.repeat(4, 0).repeat(4, 1)).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), NAMES)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def run(method):
        flags = ["--image-size", 16, "--width", 16, "--invert", "--test-steps", 10, *TINY]
        flags += ["--normalization", "transductive", "--inner-lr", 0.1] if method == "gap" else []
        if not (folder / method).exists():
            assert (
                main(list(map(str, ["train", "--data", data, "--method", method, "--out", folder / method, *flags])))
                == 0
            )
        return folder / method

    return run


@pytest.fixture
def support(tmp_path):
    """Seven classes of 1 to 7 images. The eighth of each is in `queries`."""
    folder = write_classes(tmp_path / "support", ODD, size=24)
    for count, name in enumerate(ODD, 1):
        (tmp_path / "queries" / name).mkdir(parents=True)
        (folder / name / "7.png").rename(tmp_path / "queries" / name / "7.png")
        for index in range(count, 7):
            (folder / name / f"{index}.png").unlink()
    return folder


@pytest.fixture
def model(trained, support, tmp_path):
    fewstep.adapt(trained("protonet"), support).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("method", ["gap", "protonet", "svm", "classical", "reptile"])
def test_any_run_adapts_to_any_number_of_classes(method, trained, support, as_json, fewstep_cli, tmp_path):
    summary = as_json("adapt", trained(method), support, "--out", tmp_path / "model")
    assert summary.items() >= {"classes": 7, "examples": 28}.items()
    status, out, _ = fewstep_cli("predict", tmp_path / "model", tmp_path / "queries", "--verbatim")
    assert (status, out.splitlines()[0]) == (0, "input,prediction,probability")
    # These runs have had four iterations, and chance would get one.
    assert sum(row["prediction"] == name for row, name in zip(read_csv(out), sorted(ODD), strict=True)) >= 4


@pytest.mark.parametrize("method", ["gap", "protonet", "reptile"])
def test_the_model_is_the_learners_own_predictor_on_images_as_in_training(method, trained, data):
    plain, seen = (
        next(iter(ImageSet.read(data, size=16, invert=invert).tasks("test", queries=2))) for invert in (False, True)
    )
    model, learner = (
        fewstep.adapt(trained(method), plain.support_x, plain.support_y),
        fewstep.load_learner(trained(method)),
    )
    learner.normalization = learner.normalization.replace("transductive", "support")
    expected = learner.adapt(*seen[:2], steps=10)(seen.query_x).softmax(1)
    assert (model.classes, model.summary["mean"], model.summary["calibrated"]) == ([0, 1, 2, 3, 4], None, False)
    assert_close(
        torch.tensor([each.probabilities for each in model.predict(plain.query_x)]), expected, atol=1e-4, rtol=0
    )
    assert_close(model(plain.query_x[:1]), expected[:1], atol=1e-4, rtol=0)


def test_a_folder_its_zip_its_manifest_and_a_dataset_give_one_model(trained, support, tmp_path):
    files = sorted(support.rglob("*.png"))
    rows = [[file.parent.name, str(file.relative_to(tmp_path)).replace("/", "\\")] for file in files[::-1]]
    forms = [
        support,
        shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "support"),
        write_table(
            tmp_path / "a.csv", [["Mine", "spring"], ["Label", "file"], *rows], delimiter=";", encoding="utf-8-sig"
        ),
        write_table(tmp_path / "b.csv", rows),
        [(Image.open(file).copy(), file.parent.name) for file in files],
    ]
    first, *others = (fewstep.adapt(trained("protonet"), form, method="auto") for form in forms)
    assert first.classes == sorted(ODD)
    for other in others:
        assert other.classes == first.classes
        assert_close(other.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert [each.prediction for each in first.predict(forms[3])] == [label for label, _ in rows]


def test_training_takes_a_manifest_and_classes_of_uneven_size(fewstep_cli, tmp_path):
    folder = write_classes(tmp_path / "data", [*NAMES[:14], "small"])
    for file in sorted((folder / "small").iterdir())[2:]:
        file.unlink()
    table = write_table(
        folder / "list.csv",
        [["image", "label"], *([f.relative_to(folder), f.parent.name] for f in folder.rglob("*.png"))],
    )
    command = ["train", "--data", table, "--image-size", 16, "--width", 4, *TINY, "--out"]
    status, _, err = fewstep_cli(*command, tmp_path / "a")
    assert (status, "recipe images, which suits this data: ridge on the backbone conv4" in err) == (0, True)
    assert ImageSet.read(table).fingerprints() == ImageSet.read(folder).fingerprints()
    assert "'small' has 2 image" in fewstep_cli(*command, tmp_path / "b", "--queries", 5)[2]


def test_images_stream_from_the_cache_or_do_without_it(data, tmp_path, monkeypatch):
    cached = ImageSet.read(data, size=5).values
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEWSTEP_CACHE", str(tmp_path / "file"))
    assert isinstance(cached, np.memmap)
    assert np.array_equal(ImageSet.read(data, size=5).values, cached)


def test_what_adapt_says(trained, fewstep_cli, tmp_path):
    def said(folder):
        return fewstep_cli(
            "adapt", trained("protonet"), folder, "--method", "discriminant", "--out", tmp_path / "m", "--overwrite"
        )

    assert "too few examples" in said(write_classes(tmp_path / "one", "abc", images=1))[1]
    assert "not calibrated" in fewstep_cli("predict", tmp_path / "m", tmp_path / "one")[2]
    folder = write_shapes(tmp_path / "many")
    (folder / "a" / "0.png").rename(folder / "b" / "stray.png")
    shutil.copy(folder / "c" / "0.png", folder / "c" / "copy.png")
    _, out, err = said(folder)
    summary = fewstep.load(tmp_path / "m").summary
    assert (summary["groups"], 0.8 < summary["mean"] < 1) == (48, True)
    assert "Estimated accuracy: {mean:.0%} (95% interval {low:.0%} to {high:.0%})".format(**summary) in out
    assert "stray.png has 'b', but the others suggest 'a'" in out
    assert "repeat another, such as" in err
    assert str(tmp_path.parent).encode() not in (tmp_path / "m").read_bytes()


def test_predict_goes_on_past_what_it_cannot_read_and_writes_no_formula(model, fewstep_cli, tmp_path):
    queries = tmp_path / "queries"
    (queries / "cut.png").write_bytes((queries / "01" / "7.png").read_bytes()[:99])
    (queries / "phone.HEIC").write_bytes(b"ftypheic")
    (queries / "gone.png").symlink_to("nowhere")
    status, out, err = fewstep_cli("predict", model, tmp_path / "absent.jpg", queries, "--probabilities")
    assert (status, [name in err for name in ("cut.png", "gone.png", "absent.jpg", "4 input(s)")]) == (1, [True] * 4)
    rows = read_csv(out)
    assert [row["prediction"] for row in rows] == [f"'{name}" if name[0] == "=" else name for name in sorted(ODD)]
    assert rows[1]["p(01)"] == rows[1]["probability"]
    from_python = fewstep.load(model).predict(queries)
    assert [f"{each.probability:.4f}" for each in from_python if not each.error] == [row["probability"] for row in rows]


def test_bad_input_loses_nothing(model, trained, support, fewstep_cli, tmp_path):
    def refusal(*arguments):
        status, _, err = fewstep_cli(*arguments)
        assert (status, model.read_bytes()) == (1, before)
        return err

    before, adapt = model.read_bytes(), ["adapt", trained("protonet"), support, "--out", model]
    assert "--overwrite" in refusal(*adapt)
    assert "--overwrite" in refusal("export", model, "--out", model)
    assert ".onnx, or in .pt2" in refusal("export", model, "--out", tmp_path / "model.h5")
    assert "not an adapted model" in refusal("predict", trained("protonet"), support)
    assert "not an adapted model" in refusal("predict", trained("protonet") / "best.safetensors", support)
    (tmp_path / "cut").write_bytes(before[:-9])
    assert "damaged" in refusal("predict", tmp_path / "cut", support)
    (support / "empty").mkdir()
    assert "empty holds no images" in refusal(*adapt, "--overwrite")
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", support)
    assert "empty in" in refusal("adapt", trained("protonet"), zipped, "--out", tmp_path / "new")
    (support / "empty" / "cut.png").write_bytes((support / "01" / "0.png").read_bytes()[:99])
    assert "cut.png" in refusal(*adapt, "--overwrite")


@pytest.mark.parametrize("source", ["gap", "dinov2"])
def test_exports_agree_with_predict(source, trained, published, support, tmp_path):
    given = (published(source)[0], 32) if source == "dinov2" else (trained(source), 16)
    model, queries = (
        fewstep.adapt(given[0], support, image_size=given[1]),
        sorted((tmp_path / "queries").rglob("*.png")),
    )
    images = [np.asarray(Image.open(file).resize((given[1],) * 2, Image.Resampling.LANCZOS)) for file in queries]
    x, expected = (
        np.stack(images).transpose(0, 3, 1, 2) / np.float32(255),
        [p.probabilities for p in model.predict(queries)],
    )
    for name in ("m.onnx", "m.pt2"):
        model.export(tmp_path / name)
        assert str(ROOT).encode() not in (tmp_path / name).read_bytes()
    session, about = onnxruntime.InferenceSession(tmp_path / "m.onnx"), {"classes": ""}
    program = torch.export.load(tmp_path / "m.pt2", extra_files=about).module()
    assert (
        json.loads(about["classes"])
        == json.loads(session.get_modelmeta().custom_metadata_map["classes"])
        == sorted(ODD)
    )
    for count in (1, 7):
        assert np.allclose(session.run(None, {"input": x[:count]})[0], expected[:count], atol=1e-4)
        assert np.allclose(program(torch.tensor(x[:count])), expected[:count], atol=1e-4)


def test_an_export_needs_no_fewstep_and_onnx_needs_its_extra(model, fewstep_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'fewstep[export]'" in fewstep_cli("export", model, "--out", tmp_path / "m.onnx")[2]
    assert fewstep_cli("export", model, "--out", tmp_path / "m.pt2")[0] == 0
    code = "import sys, torch; sys.modules['fewstep'] = None\n"
    code += "print(torch.export.load('m.pt2').module()(torch.ones(1, 3, 16, 16)).max().item())"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(fewstep.load(model).predict(Image.new("L", (9, 9), 255))[0].probability)
