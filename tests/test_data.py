import hashlib
import io
import itertools
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_classes
from PIL import Image
from torch.testing import assert_close

import fewstep
from fewstep.data import ImageSet, SinusoidTasks
from fewstep.data.images import decoding, sources

NAMES = [f"class{number:02}" for number in range(15)]


def first(tasks, count=1):
    return list(itertools.islice(tasks, count))


def test_sinusoids_are_waves_in_the_published_ranges():
    frequencies, fits = np.linspace(0.7, 1.3, 601), []
    for episode in first(SinusoidTasks(shots=7, queries=13), 300):
        assert [tuple(tensor.shape) for tensor in episode] == [(7, 1), (7, 1), (13, 1), (13, 1)]
        x, y = (torch.cat(episode[start::2]).double().numpy() for start in (0, 1))
        basis = np.concatenate([wave(frequencies[:, None, None] * x) for wave in (np.sin, np.cos)], axis=2)
        weights = np.linalg.solve(basis.transpose(0, 2, 1) @ basis, basis.transpose(0, 2, 1) @ y)
        errors = np.abs(basis @ weights - y).max((1, 2))
        sine, cosine = weights[errors.argmin(), :, 0]
        assert errors.min() < 0.03
        fits.append([np.hypot(sine, cosine), frequencies[errors.argmin()], abs(np.arctan2(cosine, sine)), x[0, 0]])
    assert np.min(fits, 0) == pytest.approx([0.1, 0.8, 0, -5], rel=0.03, abs=0.06)
    assert np.max(fits, 0) == pytest.approx([5, 1.2, np.pi, 5], rel=0.03)


def test_streams_repeat_can_be_entered_anywhere_and_differ_by_seed_and_split():
    tasks = SinusoidTasks(seed=1)
    assert_close(first(tasks, 300)[255:], first(tasks.starting_at(255), 45))
    streams = [SinusoidTasks(split, seed=seed) for split in ("train", "val", "test") for seed in range(3)]
    assert len({first(stream)[0].query_y[0].item() for stream in streams}) == 9


@pytest.fixture
def folder(tmp_path):
    return write_classes(tmp_path / "data", NAMES)


def test_episodes_hold_distinct_images_under_the_right_labels(folder):
    images = ImageSet.read(folder, size=16)
    origin = {np.asarray(Image.open(file)).tobytes(): file for file in folder.glob("*/*.png")}
    for split in ("train", "val", "test"):
        for episode in first(images.tasks(split, ways=4, shots=2, queries=3), 5):
            assert episode.support_y.bincount().tolist() == [2] * 4
            assert episode.query_y.bincount().tolist() == [3] * 4
            pixels = torch.cat(episode[::2]).mul(255).round().byte().permute(0, 2, 3, 1)
            files = [origin[image.numpy().tobytes()] for image in pixels]
            pairs = set(zip(torch.cat(episode[1::2]).tolist(), (file.parent.name for file in files), strict=True))
            assert len(set(files)) == 20
            assert len(pairs) == len({name for _, name in pairs}) == 4
            assert {name for _, name in pairs} <= set(images.split[split])


def test_flips_mirror_some_images(folder):
    images = ImageSet.read(folder, size=16)
    plain, flipped = (first(images.tasks("train", queries=7, flips=flips))[0].query_x for flips in (False, True))
    same = (plain == flipped).flatten(1).all(1)
    assert 5 < same.sum() < 30
    assert_close(flipped[~same], plain[~same].flip(3))


def test_the_split_is_a_partition_that_follows_its_own_seed(folder):
    split = ImageSet.read(folder).split
    assert sorted(itertools.chain(*split.values())) == NAMES
    assert split["test"] == sorted(sorted(NAMES, key=lambda n: hashlib.sha256(f"0/{n}".encode()).digest())[:5])
    assert split != ImageSet.read(folder, split_seed=1).split


def test_a_zip_and_a_messy_folder_equal_the_clean_folder(folder, tmp_path):
    clean = ImageSet.read(folder)
    for junk in (".DS_Store", "class00/Thumbs.db", "class01/._0.png", "__MACOSX/c/0.png", ".ipynb_checkpoints/0.png"):
        (folder / junk).parent.mkdir(parents=True, exist_ok=True)
        (folder / junk).write_bytes(b"junk")
    (folder / "class02/0.png").rename(folder / "class02/0.PNG")
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path, "data")
    (folder / "class03/loop").symlink_to(folder)
    for path in (folder, archive):
        images = ImageSet.read(path)
        assert (images.split, images.fingerprints()) == (clean.split, clean.fingerprints())


def test_split_folders_in_any_case_give_the_split(tmp_path):
    for top, names in {"Train": ["a", "birds/b"], "VALID": ["c"], "test": ["01"]}.items():
        write_classes(tmp_path / top, names, images=1)
    assert ImageSet.read(tmp_path).split == {"train": ["a", "birds/b"], "val": ["c"], "test": ["01"]}


def test_a_missing_validation_folder_is_filled_from_training_classes(tmp_path):
    write_classes(tmp_path / "train", NAMES[:10], images=1), write_classes(tmp_path / "test", NAMES[10:], images=1)
    split = ImageSet.read(tmp_path, held_out=3).split
    assert (len(split["val"]), sorted(split["train"] + split["val"]), split["test"]) == (3, NAMES[:10], NAMES[10:])


def test_split_folders_that_share_classes_are_split_afresh(tmp_path, caplog):
    write_classes(tmp_path / "train", NAMES, images=2), write_classes(tmp_path / "test", NAMES, images=1)
    images = ImageSet.read(tmp_path)
    assert "split anew" in caplog.text
    assert sorted(itertools.chain(*images.split.values())) == NAMES
    assert first(images.tasks("test", queries=2))[0].query_x.shape == (10, 3, 32, 32)


def test_an_empty_class_folder_is_mentioned(folder, caplog):
    (folder / "iphone").mkdir()
    (folder / "iphone/0.heic").write_bytes(b"")
    ImageSet.read(folder)
    assert "iphone" in caplog.text


def encoded(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def test_every_kind_of_image_decodes_to_the_same_pixels():
    grey = np.kron([[255, 0], [100, 200]], np.ones((8, 8))).astype(np.uint8)
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    clear = np.dstack([np.where(grey == 255, 0, grey)] * 3 + [np.where(grey == 255, 0, 255)]).astype(np.uint8)
    files = [
        encoded(image.convert("P"), "PNG"),
        encoded(image.convert("RGB"), "BMP"),
        encoded(image.convert("RGB"), "WEBP", lossless=True),
        encoded(image.convert("CMYK"), "TIFF"),
        encoded(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"),
        encoded(Image.fromarray(clear), "PNG"),
        encoded(image.rotate(90), "JPEG", exif=exif, quality=100),
    ]
    for contents in files:
        assert np.abs(decoding._decode(contents, 16, 3).astype(int) - grey).max() <= 1


def test_images_are_decoded_once_and_again_when_they_change(folder, monkeypatch):
    before, decoded, decode = ImageSet.read(folder).fingerprints(), [], decoding._decode
    monkeypatch.setattr(decoding, "_decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    assert (ImageSet.read(folder).fingerprints(), decoded) == (before, [])
    Image.new("L", (9, 9)).save(folder / "class00/0.png")
    assert ImageSet.read(folder).fingerprints() != before


def test_too_few_images_or_classes(folder):
    images = ImageSet.read(folder)
    with pytest.raises(fewstep.FewstepError, match=r"6-way tasks need 6 .* validation split has 5 .*Lower `ways`"):
        images.tasks("val", ways=6)
    name = images.split["train"][2]
    (folder / name / "0.png").unlink()
    with pytest.raises(fewstep.FewstepError, match=rf"'{name}' has 7 image.*needs 8 \(3 shots \+ 5 queries\). Lower"):
        ImageSet.read(folder).tasks("train", shots=3, queries=5)


@pytest.mark.parametrize("keep", [0, 60])
def test_an_unreadable_image_is_named(folder, keep):
    (folder / "class04/3.png").write_bytes((folder / "class04/3.png").read_bytes()[:keep])
    with pytest.raises(fewstep.FewstepError, match=r"class04.3\.png.*remove it"):
        ImageSet.read(folder)


def test_limits(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 255)
    with pytest.raises(fewstep.FewstepError, match="16 × 16 pixels"):
        ImageSet.read(folder)
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/0.png", bytes(10_000))
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 9_999)
    with pytest.raises(fewstep.FewstepError, match="unpacks to more than"):
        ImageSet.read(tmp_path / "big.zip")


def test_what_is_not_a_data_set(folder, tmp_path):
    (tmp_path / "page.zip").write_text("<html>Not found</html>")
    (tmp_path / "empty").mkdir()
    cases = {"absent": "does not exist", "page.zip": "error page", "empty": "no images", "data/class00": "no class"}
    for name, message in cases.items():
        with pytest.raises(fewstep.FewstepError, match=message):
            ImageSet.read(tmp_path / name)


def test_a_zip_that_does_not_say_its_names_are_utf8(tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "a", "zip", write_classes(tmp_path / "a", ["@@@", "b"], images=1)))
    archive.write_bytes(archive.read_bytes().replace(b"@@@/", "猫/".encode()))
    assert [file.parts[0] for file in sources.list_images(archive)] == ["b", "猫"]


def test_floats_from_0_to_1_are_not_black():
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert np.array_equal(decoding.prepare(Image.fromarray(levels / np.float32(255)), 16, 1)[0], levels)
