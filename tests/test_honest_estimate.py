"""What `adapt` counts as evidence, and what it refuses to make a model of."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import NAMES, TINY, machines, write_classes, write_table
from PIL import Image, ImageEnhance

import fewstep
from fewstep.cli.main import main
from fewstep.errors import DivergenceError, FewstepError
from fewstep.inputs.images.near_copies import group_near_copies


def scene(seed):
    """A smooth picture with colours of its own."""
    random = np.random.default_rng(seed)
    cells = random.uniform(0, 255, (3, 3))[random.integers(3, size=(6, 6))]
    return Image.fromarray(cells.astype(np.uint8)).resize((64, 64), Image.Resampling.BICUBIC)


def burst(image):
    """The image, a crop, a darker one and a poor JPEG."""
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return [image, image.crop((9, 3, 60, 54)), ImageEnhance.Brightness(image).enhance(0.8), Image.open(file)]


def thumbnails(images):
    return torch.tensor(np.stack([image.convert("RGB").resize((32, 32)) for image in images])).permute(0, 3, 1, 2)


def train(folder, *flags):
    assert main(list(map(str, ["train", "--out", folder, *TINY, *flags]))) == 0
    return folder


def changed(run, folder, **settings):
    record = json.loads((shutil.copytree(run, folder) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(record | {"config": record["config"] | settings}))
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), NAMES)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "shapes", "--data", data, "--method", "maml", "--image-size", 16)


@pytest.mark.parametrize(("mode", "fewest"), [("RGB", 12), ("L", 10)])  # in grey, some of the scenes look alike
def test_crops_exposures_and_resaved_photos_are_grouped_in_any_order(mode, fewest):
    images = [each.convert(mode) for seed in range(12) for each in burst(scene(seed))]
    order = torch.randperm(48)
    groups = group_near_copies(thumbnails(images)[order], order // 16)
    assert (groups[:, None] == groups)[order[:, None] // 4 == order // 4].all()
    assert len(groups.unique()) >= fewest


def test_a_slow_pan_is_one_group_though_its_ends_have_nothing_in_common():
    wide = Image.new("RGB", (192, 64))
    for place in range(3):
        wide.paste(scene(place), (64 * place, 0))
    frames = [wide.crop((left, 0, left + 64, 64)) for left in range(0, 129, 2)]
    y = torch.tensor([0] * 65 + [1] * 5)
    groups = group_near_copies(thumbnails(frames + [scene(seed) for seed in range(3, 8)]), y)
    assert groups.tolist() == [0] * 65 + [65, 66, 67, 68, 69]


def test_a_large_class_is_not_chained_together_and_a_copy_in_it_is_found():
    images = [scene(seed) for seed in range(310)]
    images[299] = burst(images[1])[3]
    groups = group_near_copies(thumbnails(images), (torch.arange(310) >= 300).long())
    assert (groups[299], len(groups.unique()) > 300) == (groups[1], True)


def test_photos_from_a_fixed_camera_are_not_copies_for_sharing_its_view():
    images = [scene(0) for _ in range(12)]
    for number, image in enumerate(images):
        image.paste(scene(1 + number).resize((20, 20)), (22, 22))
    assert group_near_copies(thumbnails(images), torch.arange(12) % 2).tolist() == list(range(12))


def test_bursts_with_arbitrary_labels_score_chance(run):
    images = [each for seed in range(40) for each in burst(scene(seed))]
    order = torch.randperm(160).tolist()
    summary = fewstep.adapt(run, [images[at] for at in order], [at // 4 % 4 for at in order], method="ridge").summary
    assert (summary["tested"], summary["groups"]) == (160, 40)
    assert summary["low"] < 0.25 < summary["high"] < 0.6
    assert "160 images look like near copies" in summary["notes"][0]


def test_one_burst_of_each_class_gives_a_model_and_no_estimate(run, fewstep_cli, tmp_path):
    for seed in range(4):
        (tmp_path / "support" / str(seed)).mkdir(parents=True)
        for number, image in enumerate(burst(scene(seed))):
            image.save(tmp_path / "support" / str(seed) / f"{number}.png")
    status, out, _ = fewstep_cli("adapt", run, tmp_path / "support", "--method", "auto", "--out", tmp_path / "model")
    model = fewstep.load(tmp_path / "model")
    assert (status, model.summary["mean"], model.summary["calibrated"]) == (0, None, False)
    assert "near copies count as one image, which leaves 4" in out
    assert [each.prediction for each in model.predict([scene(seed) for seed in range(4)])] == list("0123")


def test_images_that_the_run_was_trained_on_are_fitted_and_never_tested(run, data):
    names = list(json.loads((run / "split.json").read_text())["train"])[:5]
    known = [Image.open(data / name / "0.png").copy() for name in names]
    new = [scene(seed) for seed in range(15)]
    summary = fewstep.adapt(run, known + new, list(range(5)) * 4, method="ridge").summary
    assert (summary["examples"], summary["tested"]) == (20, 15)
    assert "leaves out 5 example(s), since the backbone was trained on them" in summary["notes"][-1]
    summary = fewstep.adapt(run, known + new[:5], list(range(5)) * 2, method="ridge").summary
    assert (summary["mean"], "trained on 5 of these examples" in summary["no_estimate"]) == (None, True)


def test_rows_that_the_run_was_trained_on_give_no_estimate(tmp_path):
    header, *rows = machines()
    table = write_table(tmp_path / "all.csv", [header, *rows])
    run = train(
        tmp_path / "run", "--data", table, "--task", "machine", "--target", "power", "--shots", 5, "--method", "ridge"
    )
    split = json.loads((run / "split.json").read_text())
    for part, estimated in (("train", False), ("test", True)):
        own = [dict(zip(header, row, strict=True)) for row in rows if row[0] == min(split[part])]
        assert (fewstep.adapt(run, own).summary["mean"] is not None) == estimated


def test_an_unfinished_run_is_announced(run, fewstep_cli, tmp_path):
    support = write_classes(tmp_path / "support", "ab", images=1)
    assert "unfinished" not in fewstep_cli("adapt", run, support, "--out", tmp_path / "a")[2]
    longer = changed(run, tmp_path / "longer", iterations=9)
    assert "4 of its 9 iterations" in fewstep_cli("adapt", longer, support, "--out", tmp_path / "b")[2]


@pytest.mark.parametrize("steps", [1, 30])
def test_steps_that_diverge_make_no_model_even_if_their_numbers_are_finite(steps, run, tmp_path):
    with pytest.raises(DivergenceError, match="diverged"):
        fewstep.adapt(changed(run, tmp_path / "a", inner_lr=1000.0), map(scene, range(4)), "aabb", steps=steps)
    waves = train(tmp_path / "waves", "--method", "maml")
    rows = [{"x": x, "y": np.sin(x)} for x in range(3)]
    assert np.isfinite(fewstep.adapt(waves, rows, steps=steps).predict(rows[0])[0].prediction)
    with pytest.raises(DivergenceError, match="diverged"):
        fewstep.adapt(changed(waves, tmp_path / "b", inner_lr=1000.0), rows, steps=steps)


def test_a_mistyped_run_is_not_sent_to_the_hub(run, tmp_path, monkeypatch):
    def asked(name, *arguments):
        raise LookupError(name)

    monkeypatch.setattr("fewstep.models.hub_files.find_file", asked)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "runs/omniglot")
    with pytest.raises(FewstepError, match=r"^The folder runs has no run 'omniglto'. Did you mean 'omniglot'\?$"):
        fewstep.adapt("runs/omniglto", "photos")
    (tmp_path / "maker" / "large").mkdir(parents=True)
    (tmp_path / "maker" / "large" / "config.json").write_text('{"model_type": "vit"}')
    for name in ("maker/small", "other/small", "runs/small@main"):
        with pytest.raises(FewstepError, match=f"LookupError: {name}"):
            fewstep.adapt(name, "photos")
