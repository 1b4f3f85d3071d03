"""A published model's files, against transformers' own image processors."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import TINY, write_classes
from PIL import Image
from torch.testing import assert_close

import fewstep
from fewstep.experiments.data import load_data
from fewstep.experiments.run import open_run
from fewstep.models.hub import read_backbone
from fewstep.resizing import Resize

PROCESSOR = "preprocessor_config.json"
STATED = {
    "crop": ("Bit", {"size": {"shortest_edge": 45}, "crop_size": {"height": 32, "width": 32}}),
    "padded": ("CLIP", {"size": 35, "crop_size": 40, "resample": 1}),
    "only cropped": ("Bit", {"do_resize": False, "crop_size": 40}),
    "crop_pct": ("ConvNext", {"size": 40, "crop_pct": 0.9, "image_mean": [0.4, 0.5, 0.6]}),
    "warped": ("ConvNext", {}),
    "square": ("ViT", {"size": 48, "image_mean": 0.3, "image_std": 0.2}),
    "square and crop": ("DeiT", {"size": {"height": 50, "width": 41}, "crop_size": 32}),
    "not rescaled": ("ViT", {"size": 32, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60}),
    "factor": ("ViT", {"size": 32, "rescale_factor": 1 / 127.5, "do_normalize": False, "resample": 0}),
}


def photo(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.fixture
def backbone(published, tmp_path):
    def make(stated, kind="resnet"):
        folder = shutil.copytree(published(kind)[0], tmp_path / "backbone", dirs_exist_ok=True)
        (folder / PROCESSOR).write_text(json.dumps(stated))
        return str(folder)

    return make


def their_pixels(processor, folder, image):
    import transformers

    name = f"{processor}ImageProcessor"
    theirs = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    return theirs.from_pretrained(folder)(image, return_tensors="pt").pixel_values[0]


@pytest.mark.parametrize("case", STATED)
def test_the_pixels_are_those_of_transformers(case, backbone):
    processor, stated = STATED[case]
    folder = backbone(stated | {"image_processor_type": f"{processor}ImageProcessor"})
    read = read_backbone(folder)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (read.architecture.mean, read.architecture.std))
    for image in (photo(101, 67), photo(30, 77)):
        ours = torch.tensor(read.resize(image, read.architecture.image_size, 3)) / 255
        assert_close((ours - mean) / std, their_pixels(processor, folder, image), atol=1e-5, rtol=1e-5)


def test_another_size_shows_the_same_part_of_the_image(backbone):
    folder = backbone({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224})
    assert read_backbone(folder, 112).resize == Resize("bicubic", shortest_edge=128)


def test_a_saved_model_and_its_export_keep_the_crop(backbone, tmp_path):
    folder = backbone(STATED["crop"][1] | {"image_processor_type": "BitImageProcessor"})
    fewstep.adapt(folder, write_classes(tmp_path / "data", "ab", 2), image_size=32).save(tmp_path / "model")
    model, image = fewstep.load(tmp_path / "model"), photo(90, 45)
    image.save(tmp_path / "wide.png")
    middle = torch.tensor(np.array(image)[6:38, 29:61]).permute(2, 0, 1) / 255
    for each in model.predict([image, tmp_path / "wide.png"]):
        assert list(each.probabilities) == pytest.approx(model(middle[None])[0].tolist(), abs=1e-6)
    assert model.describe()["resize"] == {"filter": "bicubic", "shortest_edge": 45, "center_crop": 32}


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"size": 32}, "states no image_mean"),
        ({"image_mean": 0.5}, "states no image_std"),
        ({"image_mean": 0.5, "image_std": 0}, "above 0"),
        ({"image_processor_type": "OwnImageProcessor"}, "OwnImageProcessor, which is not supported"),
        ({"do_normalize": False, "size": {"height": 64, "width": 32}}, "64 × 32"),
        ({"do_normalize": False, "size": {"shortest_edge": 64, "longest_edge": 70}}, "longest_edge"),
    ],
)
def test_what_is_not_stated_or_not_supported_is_not_guessed(stated, words, backbone):
    with pytest.raises(fewstep.FewstepError, match=words):
        read_backbone(backbone(stated))


def test_a_folder_needs_its_preprocessing(backbone, tmp_path):
    folder = backbone({})
    (tmp_path / "backbone" / PROCESSOR).unlink()
    with pytest.raises(fewstep.FewstepError, match="normalisation is not known"):
        read_backbone(folder)


def test_shards_and_a_configuration_without_its_defaults(published, tmp_path):
    folder, theirs = published("dinov2")
    theirs.save_pretrained(tmp_path, max_shard_size="10KB")
    shutil.copy(folder / PROCESSOR, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["mlp_ratio"], config["layer_norm_eps"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    x = torch.rand(1, 3, 224, 224)
    assert fewstep.models.pretrained(tmp_path)(x).equal(fewstep.models.pretrained(folder)(x))


@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet"])
def test_the_defaults_of_a_configuration_are_those_of_transformers(kind):
    import transformers

    from fewstep.models.hub import _DEFAULTS

    theirs = json.loads(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    assert _DEFAULTS[kind] == {key: theirs[key] for key in _DEFAULTS[kind]}


def test_every_file_comes_from_a_pinned_revision(published, monkeypatch):
    folder, asked = published("vit")[0], set()

    def download(name, file, revision):
        asked.add((name, revision))
        return folder / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    read_backbone("some/model@refs/pr/3")
    assert asked == {("some/model", "refs/pr/3")}


def test_a_gated_model_keeps_its_message(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    class Gated(GatedRepoError):
        def __init__(self):
            Exception.__init__(self, "Your request is\nawaiting review.")

    def download(name, file):
        raise Gated

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(fewstep.FewstepError, match=r"gated.*Your request is awaiting review"):
        read_backbone("some/model")


@pytest.mark.parametrize("kind", ["pretrained", "meta-dataset"])
def test_a_run_predicts_on_the_pixels_that_it_trained_on(kind, backbone, fewstep_cli, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    for number in range(24):
        (data / f"class{number // 4}").mkdir(parents=True, exist_ok=True)
        photo(60 + number, 45).save(data / f"class{number // 4}" / f"{number}.png")
    image = photo(60, 45)
    if kind == "pretrained":
        flags = [
            "--backbone",
            backbone(STATED["crop"][1] | {"image_processor_type": "BitImageProcessor"}),
            "--blocks",
            0,
        ]
        expected = np.array(image)[6:38, 14:46].transpose(2, 0, 1)
    else:
        flags = ["meta-dataset", "--method", "protonet", "--backbone", "conv4", "--width", 4, "--image-size", 32]
        x = torch.tensor(np.array(image)).permute(2, 0, 1)[None].float()
        expected = torch.nn.functional.interpolate(x, 32, mode="bilinear", align_corners=True)[0].round().numpy()
    status, _, err = fewstep_cli("train", *flags, "--data", data, "--ways", 2, *TINY, "--iterations", 1, "--out", run)
    assert status == 0, err
    opened = open_run(run)
    groups = load_data(opened.config, opened.layout()).groups
    trained = groups.values[0] if kind == "pretrained" else groups._pixels("data/class0", 0)
    fewstep.adapt(run, data).save(tmp_path / "model")
    assert np.array_equal(trained, expected)
    assert np.array_equal(fewstep.load(tmp_path / "model").format.pixels(image, ""), expected)
