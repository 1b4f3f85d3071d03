import hashlib
import io
import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from helpers import write_classes
from PIL import Image
from torch.testing import assert_close

import fewstep
from fewstep.data import ImageSet
from fewstep.data.benchmarks import cifar
from fewstep.data.benchmarks.pickles import load_record
from fewstep.data.benchmarks.published import published_split
from fewstep.experiments.resolve import resolve

SPLIT = published_split("cifar-fs")
NAMES = sorted(name for names in SPLIT.values() for name in names)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 100, 32, 32, 3), dtype=np.uint8)  # example, class, …


def dump(path, record, protocol=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(record, protocol))


def folders(root, place=lambda name, example: name):
    for example, label in np.ndindex(3, 100):
        (folder := root / place(NAMES[label], example)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[example, label]).save(folder / f"{9 - example}.png", compress_level=0)
    return root


def official(root):
    folder = root / "cifar-100-python"
    dump(folder / "meta", {b"fine_label_names": [name.encode() for name in NAMES]})
    for half, images in (("train", PIXELS[:2]), ("test", PIXELS[2:])):
        planar = images.transpose(0, 1, 4, 2, 3).reshape(-1, 3072)
        dump(folder / half, {b"data": planar, b"fine_labels": list(range(100)) * len(images)})
    return folder


def archive(root):
    with tarfile.open(root / "cifar-100-python.tar.gz", "w:gz", compresslevel=1) as file:
        file.add(official(root / "loose"), "cifar-100-python")
    shutil.rmtree(root / "loose")
    return root / "cifar-100-python.tar.gz"


def metaoptnet(root, benchmark="cifar-fs"):
    for part, names in published_split(benchmark).items():
        labels = [NAMES.index(name) for name in names]
        record = {"data": PIXELS[:, labels].reshape(-1, 32, 32, 3), "labels": labels * 3}
        dump(root / f"{benchmark.upper().replace('-', '_')}_{part}.pickle", record, protocol=5)
    return root


def torchmeta(root):
    with pytest.importorskip("h5py").File(root / "data.hdf5", "w") as file:
        for label, name in enumerate(NAMES):
            file[f"coarse{label % 20}/{name}"] = PIXELS[:, label]
    return root


FORMS = {
    "class folders": folders,
    "halves with other spellings": lambda root: folders(
        root, lambda name, example: f"{'Train' if example else 'Test'}/{name.replace('_', ' ').title()}"
    ),
    "official": official,
    "above official": lambda root: official(root).parent,
    "archive": archive,
    "beside the archive": lambda root: archive(root).parent,
    "metaoptnet": metaoptnet,
    "one of metaoptnet's files": lambda root: metaoptnet(root) / "CIFAR_FS_val.pickle",
    "torchmeta": torchmeta,
}


def first_tasks(images):
    return [next(iter(images.tasks(split, queries=2))) for split in ("train", "val", "test")]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return ImageSet.cifar_fs(folders(tmp_path_factory.mktemp("cifar")))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tasks(form, reference, tmp_path):
    images = ImageSet.cifar_fs(FORMS[form](tmp_path))
    assert images.split == SPLIT
    assert_close(first_tasks(images), first_tasks(reference), rtol=0, atol=0)


def test_a_task_holds_its_classes_own_pixels(reference):
    task = first_tasks(reference)[2]
    known = {PIXELS[place].transpose(2, 0, 1).tobytes(): NAMES[place[1]] for place in np.ndindex(3, 100)}
    support, query = ([known[(255 * image).round().byte().numpy().tobytes()] for image in x] for x in task[::2])
    assert set(support) <= set(SPLIT["test"])
    assert query == [support[label] for label in task.query_y]


def test_the_splits(tmp_path):
    fc100 = ImageSet.fc100(metaoptnet(tmp_path, "fc100")).split
    assert [len(names) for split in (SPLIT, fc100) for names in split.values()] == [64, 16, 20, 60, 20, 20]
    assert sorted(name for names in fc100.values() for name in names) == NAMES == sorted(set(NAMES))
    assert resolve(None, {"data": str(tmp_path)})["dataset"] == "fc100"
    with pytest.raises(fewstep.FewstepError, match="Use the recipe fc100"):
        ImageSet.cifar_fs(tmp_path)


def test_class_folders_win_over_packed_files_beside_them(tmp_path):
    official(write_classes(tmp_path, ["cat", "dog"]))
    (tmp_path / "meta").write_text("my notes")
    assert ImageSet.read(tmp_path, held_out=1).split["train"] == []
    assert resolve(None, {"data": str(tmp_path)})["dataset"] == "images"


def test_the_download_is_checked_and_kept(tmp_path, monkeypatch, serve):
    file = archive(tmp_path)
    monkeypatch.setenv("FEWSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cifar, "ADDRESS", serve(tmp_path))
    with pytest.raises(fewstep.FewstepError, match="wrong checksum"):
        ImageSet.cifar_fs()
    monkeypatch.setattr(cifar, "CHECKSUM", hashlib.md5(file.read_bytes()).hexdigest())
    ImageSet.cifar_fs()
    file.unlink()
    assert ImageSet.cifar_fs().split == SPLIT


def cut(file):
    file.write_bytes(file.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        (official, lambda path: (path / "test").unlink(), "test is missing"),
        (official, lambda path: cut(path / "train"), "cut short"),
        (official, lambda path: dump(path / "meta", [1]), "holds a list"),
        (official, lambda path: dump(path / "meta", {"fine_label_names": NAMES[:50]}), "no name"),
        (official, lambda path: dump(path / "test", {"data": np.zeros((2, 3072)), "fine_labels": [0, 1]}), "uint8"),
        (official, lambda path: dump(path / "test", {"data": PIXELS[0], "fine_labels": [0]}), "has 100 images"),
        (official, lambda path: dump(path / "test", {"data": PIXELS[0], "labels": [0]}), "keys are: data, labels"),
        (archive, cut, "cut short"),
        (metaoptnet, lambda path: (path / "CIFAR_FS_test.pickle").write_text("<html>"), "error page"),
        (metaoptnet, lambda path: (path / "CIFAR_FS_val.pickle").unlink(), "CIFAR_FS_val.pickle is missing"),
        (torchmeta, lambda path: cut(path / "data.hdf5"), "not a whole HDF5"),
        (folders, lambda path: shutil.rmtree(path / "otter"), "such as otter"),
    ],
)
def test_damaged_files_are_explained(form, damage, message, tmp_path):
    damage(path := form(tmp_path))
    with pytest.raises(fewstep.FewstepError, match=message):
        ImageSet.cifar_fs(path)


@pytest.mark.parametrize("form", [official, archive, torchmeta])
def test_the_size_limit(form, tmp_path, monkeypatch):
    monkeypatch.setattr(cifar, "MAX_BYTES", 100_000)
    with pytest.raises(fewstep.FewstepError, match="far more than CIFAR-100"):
        ImageSet.cifar_fs(form(tmp_path))


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_plain_containers_are_read_in_every_protocol(protocol):
    arrays = [PIXELS[0, 0], PIXELS[0, 0].T, np.arange(3, dtype=">i4"), np.array(["a", "é"]), np.zeros(0)]
    plain = [{"a": (1, 2.5)}, {3}, b"", b"\xff", None, np.int64(7)]
    record = load_record(io.BytesIO(pickle.dumps({"arrays": arrays, "plain": plain}, protocol)), "here")
    np.testing.assert_equal([np.asarray(array) for array in record["arrays"]], arrays)
    assert record["plain"] == plain


def test_a_pickle_from_python_2():
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x01\xfftb"
    )
    assert load_record(io.BytesIO(b"\x80\x02}U\x04data" + array + b"s."), "here")["data"].tolist() == [1, 255]


def test_a_pickle_that_names_anything_else_is_refused_before_training(fewstep_cli, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    data = metaoptnet(tmp_path / "data")
    for value, named in ((Call(), "mkdir"), (np.array([{}]), "an array of object")):
        dump(data / "CIFAR_FS_val.pickle", {"data": value, "labels": [0]})
        status, _, err = fewstep_cli("train", "cifar-fs", "--data", data, "--out", tmp_path / "run")
        assert (status, "CIFAR_FS_val.pickle is refused" in err, named in err) == (1, True, True)
        assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize("recipe", ["cifar-fs", "fc100"])
def test_the_default_method_is_the_one_that_validated_best(recipe):
    config = resolve(recipe, {})
    assert [config[name] for name in ("method", "backbone", "optimizer")] == ["classical-fc", "conv4-pooled", "muon"]
    assert resolve(recipe, {"method": "gap"})["inner_lr"] == 0.05


def test_the_default_head_follows_the_backbone():
    changes = [{}, {"backbone": "r2d2"}, {"head": "svm"}]
    assert [resolve("cifar-fs", each)["head"] for each in changes] == ["prototypes", "ridge", "svm"]
