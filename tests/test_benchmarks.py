import io
import json
import pickle
import shutil
import tarfile
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io
from helpers import NAMES, TINY, write_classes
from PIL import Image

import fewstep
from fewstep.data import ImageSet
from fewstep.data.benchmarks import discovery, omniglot
from fewstep.data.benchmarks.published import published_split
from fewstep.data.seen import overlap, seen_in
from fewstep.experiments.resolve import resolve
from fewstep.resizing import Resize

MINI = published_split("mini-imagenet")
SPLIT = {part: names[:2] for part, names in MINI.items()}
CLASSES = [name for names in SPLIT.values() for name in names]
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 3, 16, 16, 3), dtype=np.uint8)  # class, example, …
BY_SPLIT = {"train": [0, 1], "val": [2, 3], "test": [4, 5]}
ALTERNATING = {"train": [0, 2, 4, 6], "val": [1, 5], "test": [3, 7]}
PAGE = b"<!DOCTYPE html><html><body>Quota exceeded</body></html>"
SMALL = [*TINY[:2], "--iterations", 1, "--validation-episodes", 2, "--test-episodes", 2, "--width", 2]
SMALL += ["--method", "protonet", "--ways", 2, "--queries", 1, "--test-queries", 1, "--image-size", 16]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def put(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else pickle.dumps(contents, 2))


def interleaved(numbers):
    """Images and labels, with no class's rows next to each other."""
    return PIXELS[numbers].swapaxes(0, 1).reshape(-1, 16, 16, 3), numbers * 3


def tables(root):
    for part, numbers in BY_SPLIT.items():
        rows = [(f"{CLASSES[n]}{i:08}.jpg", n, i) for n in numbers for i in range(3)]
        put(
            root / f"{part}.csv", ("filename,label\r\n" + "".join(f"{f},{CLASSES[n]}\r\n" for f, n, _ in rows)).encode()
        )
        for name, number, index in rows:
            put(root / "images" / name, png(PIXELS[number, index]))


def caches(root, mask=0):
    for part, numbers in BY_SPLIT.items():
        rows = {CLASSES[number]: [at, at + 2, at + 4] for at, number in enumerate(numbers)}
        name = f"mini-imagenet-cache-{part.replace('val', 'validation')}.pkl"
        put(root / name, {"image_data": interleaved(numbers)[0] ^ mask, "class_dict": rows})


def metaoptnet(root):
    siblings = {f"train_phase_{part}": BY_SPLIT["train"] for part in BY_SPLIT}
    for part, numbers in (siblings | {"val": BY_SPLIT["val"], "test": BY_SPLIT["test"]}).items():
        data, labels = interleaved(numbers)
        data = data if part in ("train_phase_train", "val", "test") else 255 - data
        record = {b"data": data, b"labels": labels, b"catname2label": {CLASSES[n].encode(): n for n in numbers}}
        put(root / f"miniImageNet_category_split_{part}.pickle", record)


def tiered_pngs(root):
    for protocol, (part, numbers) in zip((2, 4, 5), BY_SPLIT.items(), strict=True):
        images = [np.frombuffer(png(image), np.uint8)[:, None].copy() for image in interleaved(numbers)[0]]
        put(root / f"{part}_images_png.pkl", pickle.dumps(images, protocol))
        put(
            root / f"{part}_labels.pkl", {"label_specific": np.array([0, 1] * 3), "label_specific_str": ["crane", "ox"]}
        )


def tiered_arrays(root):
    for part, numbers in BY_SPLIT.items():
        put(root / f"{part}_labels.pkl", {"labels": [0, 1] * 3})
        (np.savez_compressed if part == "val" else np.savez)(root / f"{part}_images", images=interleaved(numbers)[0])


def tiered_authors_arrays(root):
    tiered_pngs(root)
    for part, numbers in BY_SPLIT.items():
        (root / f"{part}_images_png.pkl").unlink()
        np.savez(root / f"{part}_images", images=interleaved(numbers)[0][..., ::-1])


def torchmeta(root, encoded=False):
    for part, numbers in BY_SPLIT.items():
        names = ["crane", "ox"] if encoded else SPLIT[part]
        put(root / f"{part}_labels.json", json.dumps(names).encode())
        with h5py.File(root / f"{part}_data.hdf5", "w") as file:
            for name, number in zip(names, numbers, strict=True):
                if not encoded:
                    file[f"datasets/{name}"] = PIXELS[number]
                    continue
                rows = file.create_dataset(f"datasets/{name}", (3,), h5py.vlen_dtype(np.uint8))
                rows.attrs["label_general"] = "animal"
                for index in range(3):
                    rows[index] = np.frombuffer(png(PIXELS[number, index]), np.uint8)


def cub(root):
    for number, index in np.ndindex(8, 3):
        put(root / f"CUB_200_2011/images/{number + 1:03}.Bird_{9 - number}/{index}.jpg", png(PIXELS[number, index]))


def cub_archive(root):
    cub(root)
    with tarfile.open(root / "CUB_200_2011.tgz", "w:gz") as file:
        file.add(root / "CUB_200_2011", "CUB_200_2011")
    shutil.rmtree(root / "CUB_200_2011")


def cars(root, box=(0, 0, 16, 16)):
    rows = [(*box, number + 1, f"{index}{number:04}.jpg") for index, number in np.ndindex(3, 8)]
    for *_, number, name in rows:
        put(root / "cars_train" / name, png(PIXELS[number - 1, int(name[0])]))
    fields = [(name, "O") for name in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname")]
    (root / "devkit").mkdir()
    scipy.io.savemat(root / "devkit" / "cars_train_annos.mat", {"annotations": np.array([rows], fields)})


def torchmeta_encoded(root):
    torchmeta(root, encoded=True)


MINI_FORMS = [tables, caches, metaoptnet, torchmeta]
FORMS = [*MINI_FORMS, tiered_pngs, tiered_arrays, tiered_authors_arrays, torchmeta_encoded, cub, cub_archive, cars]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    from fewstep.cli.main import main

    caches(folder := tmp_path_factory.mktemp("mini"), mask=170)
    out = tmp_path_factory.mktemp("run")
    assert (
        main(
            list(
                map(
                    str,
                    [
                        "train",
                        "mini-imagenet-paper-1shot",
                        "--data",
                        folder,
                        "--out",
                        out,
                        *SMALL,
                        "--train-shots",
                        1,
                        "--crop",
                        0,
                    ],
                )
            )
        )
        == 0
    )
    return out


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_images_in_its_own_split(form, root):
    form(root)
    assert resolve(None, {"data": str(root)})["dataset"] == "images"
    for path in (root, root.parent, *(file for file in root.glob("*test*"))):
        if path.suffix == ".json":
            continue
        images = ImageSet.read(path, size=16, resize=Resize("bicubic"))  # so that CUB is not cropped
        for part, numbers in (ALTERNATING if form in (cub, cub_archive, cars) else BY_SPLIT).items():
            found = np.stack([images.values[rows] for rows in images.rows_of(part).values()])
            assert np.array_equal(found.transpose(0, 1, 3, 4, 2), PIXELS[numbers])
        assert (images.split == SPLIT) == (form in MINI_FORMS)
    assert next(iter(ImageSet.read(root, size=8, channels=1).tasks("test", ways=2, queries=1))).query_x.shape == (
        2,
        1,
        8,
        8,
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_run_is_tested_on_the_test_files_alone(form, run, root, as_json):
    form(root)
    for file in {*root.glob("*train*.*"), *root.glob("*val*.*")}:
        file.unlink()
    assert as_json("evaluate", run, "--data", root)["episodes"] == 2


@pytest.mark.parametrize("recipe", ["cifar-fs", "omniglot"])
def test_a_run_of_another_recipe_is_tested_across_domains(recipe, root, tmp_path, fewstep_cli):
    flags = [*SMALL, "--train-ways", 2, "--train-shots", 1, "--out", tmp_path / "run"]
    assert fewstep_cli("train", recipe, "--data", write_classes(tmp_path / "own", NAMES[:6], 3), *flags)[0] == 0
    cub_archive(root)
    status, out, err = fewstep_cli("evaluate", tmp_path / "run", "--data", root / "CUB_200_2011.tgz")
    assert (status, "accuracy" in out, "using 2 of its classes" in err) == (0, True, True)


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def page(file):
    file.write_bytes(PAGE)


def remove(file):
    shutil.rmtree(file) if file.is_dir() else file.unlink()


def other_keys(file):
    put(file, {"x": 1})


def as_sibling(file):
    shutil.copy(file.with_name("miniImageNet_category_split_train_phase_val.pickle"), file)


def linked(file):
    with h5py.File(file, "w") as opened:
        opened["datasets"] = h5py.ExternalLink("train_data.hdf5", "datasets")


@pytest.mark.parametrize(
    ("form", "name", "damage", "message"),
    [
        (tables, "train.csv", remove, "training classes of mini-ImageNet are missing. Put train.csv in"),
        (tables, "test.csv", page, "test.csv"),
        (tables, "images", remove, "needs images, which is missing. Put it in"),
        (tables, f"images/{CLASSES[0]}00000001.jpg", remove, "00000001.jpg, which is missing. Put it in .*images"),
        (caches, "mini-imagenet-cache-test.pkl", page, "not a whole pickle.*error page"),
        (caches, "mini-imagenet-cache-test.pkl", other_keys, "the keys image_data and class_dict, but it has x"),
        (
            caches,
            "mini-imagenet-cache-test.pkl",
            lambda file: put(file, {"image_data": print}),
            "Nothing in it was run",
        ),
        (metaoptnet, "miniImageNet_category_split_val.pickle", remove, "Put miniImageNet_category_split_val.*not used"),
        (metaoptnet, "miniImageNet_category_split_val.pickle", as_sibling, "has the training classes"),
        (tiered_pngs, "val_labels.pkl", remove, "val_images_png.pkl needs val_labels.pkl"),
        (tiered_pngs, "val_labels.pkl", other_keys, "the key label_specific or labels"),
        (tiered_pngs, "val_labels.pkl", lambda file: put(file, {"labels": [0, 1]}), "2 images, one for each label"),
        (tiered_pngs, "val_images_png.pkl", cut, "not a whole pickle of PNG"),
        (tiered_pngs, "val_images_png.pkl", page, "error page"),
        (tiered_arrays, "train_images.npz", remove, "Put train_images.npz in"),
        (tiered_arrays, "test_images.npz", cut, "not a whole .npz"),
        (tiered_arrays, "test_images.npz", lambda file: np.savez(file, x=PIXELS), "the array images, but it has x"),
        (tiered_arrays, "test_images.npz", lambda file: np.savez(file, images=[print]), "uint8.*object"),
        (torchmeta, "test_data.hdf5", cut, "not a whole HDF5"),
        (torchmeta, "test_data.hdf5", linked, "the images of a class at datasets/"),
        (torchmeta, "test_labels.json", remove, "needs test_labels.json"),
        (torchmeta, "test_labels.json", page, "not a whole JSON list"),
        (cub_archive, "CUB_200_2011.tgz", page, "not a whole archive.*caltech"),
        (cub_archive, "CUB_200_2011.tgz", cut, "not a whole archive"),
        (cars, "devkit", remove, "needs cars_train_annos.mat, which is missing. Put it in .*devkit"),
        (cars, "cars_train", remove, "needs cars_train, which is missing"),
        (cars, "devkit/cars_train_annos.mat", page, "not a whole MATLAB file"),
        (cars, "devkit/cars_train_annos.mat", lambda file: scipy.io.savemat(file, {"x": 1}), "class and fname"),
    ],
)
def test_a_wrong_file_is_named_with_its_remedy(form, name, damage, message, root):
    form(root)
    damage(root / name)
    with pytest.raises(fewstep.FewstepError, match=message):
        images = ImageSet.read(root, size=16)
        for part in BY_SPLIT:
            images.tasks(part, ways=2, queries=1)


def test_cars_are_cut_to_their_boxes_but_for_old_runs(root):
    cars(root, box=(2, 4, 10, 12))
    assert np.array_equal(ImageSet.read(root, size=8).values[0].transpose(1, 2, 0), PIXELS[0, 0, 4:12, 2:10])
    assert np.array_equal(ImageSet.read(root, size=16, resize=None).values[0].transpose(1, 2, 0), PIXELS[0, 0])
    cars(root.with_name("outside"), box=(20, 4, 30, 12))
    with pytest.raises(fewstep.FewstepError, match=r"00000\.jpg: its box .* holds none of it"):
        ImageSet.read(root.with_name("outside"), size=8)


def as_hdf5(root, name, images):
    put(root / "test_labels.json", json.dumps([name]).encode())
    with h5py.File(root / "test_data.hdf5", "w") as file:
        file[f"datasets/{name}"] = images


def test_cars_as_gaps_authors_store_them(root):
    as_hdf5(root, "Audi V8 Sedan 1994", PIXELS[0].astype(np.float32))
    assert np.array_equal(ImageSet.read(root, size=16).values.transpose(0, 2, 3, 1), PIXELS[0])
    as_hdf5(root, "Audi V8 Sedan 1994", PIXELS[0].astype(np.float32) / 255)
    with pytest.raises(fewstep.FewstepError, match="whole numbers from 0 to 255"):
        ImageSet.read(root, size=8)


@pytest.mark.parametrize("form", [cub, cub_archive, lambda root: as_hdf5(root, "001.Bird_9", PIXELS[0])])
def test_cub_is_resized_and_cropped_as_torchmeta_does(form, root):
    form(root)
    expected = np.asarray(Image.fromarray(PIXELS[0, 0]).resize((126, 126), Image.Resampling.BILINEAR))[21:105, 21:105]
    assert np.array_equal(ImageSet.read(root, size=84).values[0].transpose(1, 2, 0), expected)
    assert np.array_equal(ImageSet.read(root, size=16, resize=None).values[0].transpose(1, 2, 0), PIXELS[0, 0])


def test_swapped_caches_are_told_by_their_classes(root, run, as_json):
    caches(root)
    before = as_json("evaluate", run, "--data", root)
    val, test = root / "mini-imagenet-cache-validation.pkl", root / "mini-imagenet-cache-test.pkl"
    val.rename(root / "spare"), test.rename(val), (root / "spare").rename(test)
    assert ImageSet.read(root, size=16).split == SPLIT
    assert ImageSet.read(root, size=16, resize=None).split["val"] == SPLIT["test"]
    assert as_json("evaluate", run, "--data", root) == before


@pytest.mark.parametrize("form", [tiered_pngs, torchmeta_encoded])
def test_tiered_imagenets_classes_are_matched_by_synset(form, root, tmp_path):
    form(root), caches(tmp_path / "mini", mask=170)
    seen = seen_in(ImageSet.read(tmp_path / "mini", size=16))
    assert not overlap(ImageSet.read(root, size=16), "test", seen)
    put(root / "class_names.txt", b"crane\r\nox\r\ncrane\r\n")
    put(root / "synsets.txt", "\n".join([CLASSES[0], CLASSES[1], CLASSES[2]]).encode())
    assert overlap(ImageSet.read(root, size=16), "test", seen).groups == ["tiered-imagenet/test/ox"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_identities_of_its_images_as_files(form, root, tmp_path):
    form(root)
    for number, index in np.ndindex(8, 3):
        put(tmp_path / "files" / str(number) / f"{index}.png", png(PIXELS[number, index]))
    images, files = ImageSet.read(root, size=8), ImageSet.read(tmp_path / "files", size=16, channels=1)
    numbers = (ALTERNATING if form in (cub, cub_archive, cars) else BY_SPLIT)["test"]
    for name, number in zip(images.split["test"], numbers, strict=True):
        assert np.array_equal(images.identities(name), files.identities(str(number)))


def test_mini_imagenets_tables_as_a_spreadsheet_saves_them(root):
    tables(root)
    before = ImageSet.read(root, size=8)
    rows = [line.split(",") for line in (root / "test.csv").read_text().split()]
    (root / "test.csv").write_text("".join(f"{label};note;{name}\n" for name, label in rows))
    after = ImageSet.read(root, size=8)
    assert (after.split, after.fingerprints()) == (before.split, before.fingerprints())
    (root / "test.csv").write_text(f"filename,label\n{rows[1][0]},\n")
    with pytest.raises(fewstep.FewstepError, match="needs a filename and a label"):
        ImageSet.read(root, size=8)


def test_an_error_page_saved_as_an_archive_is_refused(root):
    page(root / "tiered-imagenet.tar")
    with pytest.raises(fewstep.FewstepError, match="error page"):
        ImageSet.read(root / "tiered-imagenet.tar")


@pytest.mark.parametrize("name", ["test_images.npz", "test_images_png.pkl"])
def test_tiered_imagenet_is_never_held_in_memory(name, root):
    images = np.random.default_rng(0).integers(0, 256, (300, 84, 84, 3), dtype=np.uint8)
    put(root / "test_labels.pkl", {"labels": [0] * 150 + [1] * 150})
    np.savez(root / name, images=images) if name.endswith("npz") else put(root / name, list(map(png, images)))
    tracemalloc.start()
    read = ImageSet.read(root, size=84)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 3
    assert np.array_equal(read.values.transpose(0, 2, 3, 1), images)


def test_torchmetas_omniglot_is_dark_on_light_again(root, monkeypatch):
    split = {"train": ["Latin/character01"], "val": ["Latin/character02"], "test": ["Tibetan/character01"]}
    monkeypatch.setattr(omniglot, "vinyals_split", lambda: split)
    with h5py.File(root / "data.hdf5", "w") as file:
        for number, (part, (name,)) in enumerate(split.items()):
            file[f"images_{'evaluation' if part == 'test' else 'background'}/{name}"] = PIXELS[number, ..., 0]
    assert resolve(None, {"data": str(root)})["dataset"] == "omniglot"
    images = ImageSet.read(root / "data.hdf5", size=16, channels=1, invert=True)
    assert images.split == split
    assert np.array_equal((255 * images.pool("test").take(np.arange(6, 9))).round()[:, 0], PIXELS[2, ..., 0])


def test_torchmetas_folder_of_fc100_labels_picks_that_recipe(root):
    put(root / "fc100" / "test_labels.json", b"[]")
    h5py.File(root / "data.hdf5", "w").close()
    assert resolve(None, {"data": str(root / "fc100")})["dataset"] == "fc100"


def test_only_the_whole_of_a_benchmark_in_class_folders_takes_its_split(root):
    birds = ["001.Black_footed_Albatross", *(f"{number:03}.Bird" for number in range(2, 201))]
    models = [f"Make Model{number:03} Sedan 2012" for number in range(196)]
    for names, old in ((birds, False), (models, True)):
        expected = {"train": names[::2], "val": names[1::4], "test": names[3::4]}
        assert discovery.split_of_classes(names, root, old) == expected
        assert discovery.split_of_classes(names[:20], root, old) is None
    assert discovery.split_of_classes(models, root) is None
    numbers = [str(number) for number in range(1, 197)]
    assert discovery.split_of_classes(numbers, root) is None
    assert set(discovery.split_of_classes(numbers, root / "stanford_cars")["test"]) == set(numbers[3::4])
    assert ImageSet.read(write_classes(root, [n for part in MINI.values() for n in part], 1, 4), size=4).split == MINI


def test_a_run_keeps_the_split_that_it_dealt(root, tmp_path, fewstep_cli, monkeypatch):
    command = ["train", "--data", write_classes(root, NAMES[:6], 3), *SMALL, "--out", tmp_path / "run"]
    assert fewstep_cli(*command)[0] == 0
    before = (tmp_path / "run" / "split.json").read_text()
    monkeypatch.setattr(
        discovery, "split_of_classes", lambda *_: {"train": NAMES[:2], "val": NAMES[2:4], "test": NAMES[4:6]}
    )
    assert fewstep_cli(*command, "--iterations", 2)[0] == 0
    assert (tmp_path / "run" / "split.json").read_text() == before
