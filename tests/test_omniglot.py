import hashlib
import io
import itertools
import shutil
import zipfile

import numpy as np
import pytest
import torch
from helpers import OMNIGLOT
from PIL import Image

import fewstep
from fewstep.data import ImageSet
from fewstep.data.benchmarks import omniglot
from fewstep.experiments.data import load_data
from fewstep.experiments.resolve import resolve

NAMES = list(itertools.chain(*omniglot.vinyals_split().values()))


@pytest.fixture(scope="module")
def zips(tmp_path_factory):
    """Omniglot's layout and names. A character is white with three darker pixels: two spell its number."""
    folder = tmp_path_factory.mktemp("omniglot")
    for parity, half in enumerate(omniglot.CHECKSUMS):
        with zipfile.ZipFile(folder / f"{half}.zip", "w") as archive:
            for number in range(parity, len(NAMES), 2):
                pixels, stream = np.full((28, 28), 255, np.uint8), io.BytesIO()
                pixels[0, 0], pixels[0, 1], pixels[0, 2] = 0, 255 - number // 100, 255 - number % 100
                Image.fromarray(pixels).save(stream, "PNG")
                for drawer in range(2):
                    archive.writestr(f"{half}/{NAMES[number]}/{drawer}.png", stream.getvalue())
    return folder


def identify(image):
    """(name, quarter turns) of an inverted image."""
    for turns in range(4):
        upright = (torch.rot90(image[0], -turns) * 255).round().int()
        if upright[0, 0] == 255:
            return NAMES[100 * upright[0, 1] + upright[0, 2]], turns
    raise AssertionError("not an inverted character")


def test_the_split_has_the_published_sizes():
    assert [len(names) for names in omniglot.vinyals_split().values()] == [1028, 172, 423]
    assert len(set(NAMES)) == 1623


@pytest.mark.parametrize("ways", [5, 20, 60])
def test_splits_share_no_class_and_only_training_turns(ways, zips):
    data = load_data(resolve("omniglot", {"data": str(zips), "ways": ways, "queries": 1, "test_queries": 1}))
    for split, names in omniglot.vinyals_split().items():
        seen = set()
        for episode in itertools.islice(data.tasks(split), 8):
            classes = list(map(identify, episode.support_x))
            assert classes == list(map(identify, episode.query_x))
            assert len(set(classes)) == ways
            seen.update(classes)
        assert {name for name, _ in seen} <= set(names)
        assert {turns for _, turns in seen} == ({0, 1, 2, 3} if split == "train" else {0})


def test_folders_equal_zips(zips, tmp_path):
    for archive in zips.glob("*.zip"):
        shutil.unpack_archive(archive, tmp_path / "python")
    paths = zips, zips / "images_background.zip", tmp_path, tmp_path / "python" / "images_evaluation"
    assert len({str(ImageSet.omniglot(path).fingerprints()) for path in paths}) == 1


def test_an_incomplete_copy_says_what_to_put_where(zips, tmp_path):
    shutil.copy(zips / "images_background.zip", tmp_path)
    with pytest.raises(fewstep.FewstepError, match=r"Put .*images_evaluation\.zip there"):
        ImageSet.omniglot(tmp_path)
    shutil.copy(zips / "images_background.zip", tmp_path / "images_evaluation.zip")
    with pytest.raises(fewstep.FewstepError, match="lacks 811 of its 1,623"):
        ImageSet.omniglot(tmp_path)


@pytest.fixture
def mirror(zips, tmp_path, monkeypatch, serve):
    served = shutil.copytree(zips, tmp_path / "served")
    monkeypatch.setenv("FEWSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(omniglot, "ADDRESS", serve(served))
    sums = {file.stem: hashlib.md5(file.read_bytes()).hexdigest() for file in served.iterdir()}
    monkeypatch.setattr(omniglot, "CHECKSUMS", sums)
    return served


def test_a_download_is_kept(mirror):
    assert len(ImageSet.omniglot().split["test"]) == 423
    shutil.rmtree(mirror)
    assert len(ImageSet.omniglot().split["test"]) == 423


@pytest.mark.parametrize("fault", ["wrong checksum", "HTTPError"])
def test_a_failed_download_is_not_kept(fault, mirror, tmp_path):
    (mirror / "images_evaluation.zip").write_text("<html>Rate limited</html>")
    if fault == "HTTPError":
        (mirror / "images_evaluation.zip").unlink()
    with pytest.raises(fewstep.FewstepError, match=rf"images_evaluation\.zip .*{fault}.*`path`"):
        ImageSet.omniglot()
    assert not (tmp_path / "cache" / "omniglot" / "images_evaluation.zip").exists()


@pytest.mark.skipif(not OMNIGLOT.exists(), reason="set FEWSTEP_TEST_OMNIGLOT to a folder with Omniglot's zips")
def test_gap_learns_real_characters():
    images = ImageSet.omniglot(OMNIGLOT)
    assert 0.03 < next(iter(images.tasks("val", queries=19))).query_x.mean() < 0.15  # light strokes on black
    learner = fewstep.MAML(fewstep.models.Conv4(1, 5, width=16), steps=1, lr=0.2, preconditioner=fewstep.GAP())
    before = fewstep.evaluate(learner, images.tasks("val", queries=5), episodes=40)
    fewstep.Trainer(learner, images.tasks("train", queries=3, rotations=True), lr=5e-3, engine="plain").fit(60)
    assert fewstep.evaluate(learner, images.tasks("val", queries=5), episodes=40).mean > before.mean + 0.1
