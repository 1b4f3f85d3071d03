"""What a run has seen stays out of its validation and test tasks."""

import dataclasses
import io
import itertools
import shutil

import numpy as np
import pytest
from helpers import NAMES, machines, write_table
from PIL import Image, ImageOps

import fewstep
from fewstep.cli.main import main
from fewstep.data import ImageSet
from fewstep.data.images.decoding import prepare
from fewstep.data.images.identities import find_images, identify
from fewstep.data.seen import name_keys, overlap, seen_in
from fewstep.data.tables.table_set import Roles, TableSet
from fewstep.experiments import compare, diagnose, leaks, reports, supervised
from fewstep.experiments.data import load_data
from fewstep.experiments.held_out import held_out_data, open_for_testing
from fewstep.experiments.resolve import resolve
from fewstep.experiments.run import open_run

QUICK = ["--engine", "plain", "--iterations", 1, "--validation-episodes", 2, "--test-episodes", 2, "--width", 2]
FLAGS = [*QUICK, "--method", "protonet", "--ways", 2, "--queries", 1, "--test-queries", 2, "--image-size", 16]
FLAGS += ["--train-ways", 2, "--train-shots", 1, "--shots", 1]
SPLIT = {"train": ["ann", "bob"], "val": ["cy", "di"], "test": ["ed", "flo", "gus"]}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(reports, "write_report", lambda *arguments: None)


def photo(seed):
    """Smooth, and unlike any other."""
    coarse = np.random.default_rng(seed).integers(0, 256, (14, 14, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((48, 48), Image.Resampling.BICUBIC)


def put(folder, seeds, suffix="png", change=lambda image: image):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        change(photo(seed)).save(folder / f"{seed:04}.{suffix}")


def write_split(root, first=0, split=SPLIT):
    """Class number n has the photos first + 10 n to first + 10 n + 4."""
    for number, (part, name) in enumerate((key, each) for key in split for each in split[key]):
        put(root / part / name, range(first + 10 * number, first + 10 * number + 5))
    return root


def drawn(tasks, size=16, channels=3):
    """The seeds of the photos that come in many tasks, found by their pixels."""
    seeds = [*range(100), *range(1000, 1100)]
    known = np.stack([prepare(photo(seed), size, channels) for seed in seeds]).reshape(len(seeds), -1) / 255
    x = np.concatenate([part.flatten(1) for e in itertools.islice(tasks, 60) for part in (e.support_x, e.query_x)])
    return {seeds[np.abs(known - image).sum(1).argmin()] for image in np.unique(x, axis=0)}


def trained_on(run, identities, header=()):
    parts = [part for part in leaks.seen_by(open_run(run)) if part.split == "train"]
    return np.any([part.find(identities, header) >= 0 for part in parts], axis=0)


def held_out(run, split="test", **changes):
    return held_out_data(open_for_testing(open_run(run), {name: str(value) for name, value in changes.items()}), split)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Trained on the photos 0 to 14 and validated on 20 to 34. Its data is gone."""
    data, run = write_split(tmp_path_factory.mktemp("data")), tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reports, "write_report", lambda *arguments: None)
        assert main(list(map(str, ["train", "--data", data, *FLAGS, "--out", run]))) == 0
    shutil.rmtree(data)
    return run


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


def identities(images):
    return identify(prepare(image, 32, 3) for image in images)


@pytest.mark.parametrize(
    "change", [Image.Image.copy, as_jpeg, ImageOps.grayscale, ImageOps.invert, lambda image: image.resize((100, 70))]
)
def test_a_copy_is_found_and_another_photo_is_not(change):
    found = find_images(identities(change(photo(seed)) for seed in range(40, 60)), identities(map(photo, range(50))))
    assert found.tolist() == [*range(40, 50), *[-1] * 10]


def test_photos_that_all_look_alike_are_copies_only_if_equal():
    def from_a_fixed_camera(seed):
        image = photo(0)
        image.putpixel((seed, 20), (255, 0, 0))
        return image

    known = identities([*map(from_a_fixed_camera, range(20)), Image.new("RGB", (9, 9), "red")])
    asked = [*map(from_a_fixed_camera, range(19, 23)), *(Image.new("RGB", (9, 9), name) for name in ("blue", "red"))]
    assert find_images(identities(asked), known).tolist() == [19, -1, -1, -1, -1, 20]


def test_a_photo_in_two_splits_is_left_out_of_the_later(tmp_path, as_json, fewstep_cli):
    data, run = write_split(tmp_path / "data"), tmp_path / "run"
    put(data / "test" / "ed", [0, 20]), put(data / "val" / "di", [11], "jpg")
    status, out, err = fewstep_cli("train", "--data", data, *FLAGS, "--out", run)
    assert (status, "2 image(s) (ed/0000.png, ed/0020.png)" in out, "di/0011.jpg" in err) == (0, True, True)
    expected = {"classes": [], "examples": {"ed": 2}, "files": ["ed/0000.png", "ed/0020.png"]}
    assert as_json("evaluate", run)["left_out"] == expected
    trained = supervised.prepare(open_run(run).config, run).unseen
    for split, firsts in (("val", (20, 30)), ("test", (40, 50, 60))):
        from_python = ImageSet.read(data, size=16).tasks(split, ways=2, queries=2)
        for tasks in (trained.tasks(split), held_out(run, split).tasks(split), from_python):
            assert drawn(tasks) == {first + index for first in firsts for index in range(5)}


def test_compare_and_diagnose_leave_out_what_evaluate_does(tmp_path, as_json, monkeypatch):
    monkeypatch.setattr(compare, "comparison_page", lambda *arguments: "")
    monkeypatch.setattr(diagnose, "write_report", lambda *arguments: None)
    monkeypatch.setattr(diagnose, "diagnosis_sections", lambda *arguments: [])
    data, run = write_split(tmp_path / "data"), tmp_path / "runs" / "protonet-seed0"
    put(data / "test" / "ed", [0]), put(data / "test" / "copy", range(10, 15))
    flags = ["--methods" if flag == "--method" else flag for flag in FLAGS]
    compared = as_json("compare", "--data", data, *flags, "--seeds", 0, "--out", run.parent)
    expected = {"classes": ["copy"], "examples": {"ed": 1}, "files": ["ed/0000.png"]}
    assert compared["left_out"] == as_json("diagnose", run)["left_out"] == expected
    assert compared["methods"][0]["mean"] == pytest.approx(as_json("evaluate", run)["mean"])


def test_other_data_loses_what_the_run_has_seen(first, tmp_path):
    put(tmp_path / "gained one", [*range(5), 1000], "jpg", lambda image: image.resize((90, 60)))
    put(tmp_path / "doubled", [*range(20, 25), *range(1001, 1009)])
    put(tmp_path / "BOB", range(1010, 1015))
    put(tmp_path / "too few left", [10, 1020, 1021])
    put(tmp_path / "borrowed one", [11, 1030, 1031, 1032])
    put(tmp_path / "ed", range(40, 43))
    data = held_out(first, data=tmp_path)
    assert data.left_out["test"].groups == ["BOB", "doubled", "gained one", "too few left"]
    assert drawn(data.tasks("test")) == {1030, 1031, 1032, 40, 41, 42}
    assert "doubled" in held_out(first, "val", data=tmp_path).groups.split["val"]


def test_other_photos_under_the_runs_names_are_other_data(first, tmp_path):
    data = held_out(first, data=write_split(tmp_path / "same"))
    assert (data.own, data.left_out) == (True, {})
    for number, name in enumerate([*itertools.chain(*SPLIT.values()), "hal"]):
        put(tmp_path / "other" / name, range(1000 + 10 * number, 1003 + 10 * number))
    data = held_out(first, data=tmp_path / "other")
    assert (data.own, data.groups.split["test"]) == (False, [*SPLIT["test"], "hal"])
    assert data.left_out["test"].record()["by_name_only"] == ["ann", "bob", "cy", "di"]


def test_the_runs_of_init_count_when_they_are_gone(first, tmp_path, as_json):
    other = {"train": ["h", "i"], "val": ["j", "k"], "test": ["l", "m", "n"]}
    old, data = shutil.copytree(first, tmp_path / "old"), write_split(tmp_path / "data", 1000, other)
    flags = [*FLAGS, "--image-size", 20]
    assert "left_out" not in train_as_json(as_json, "--data", data, *flags, "--init", old, "--out", tmp_path / "b")
    shutil.rmtree(old)
    put(data / "test" / "renamed", range(4)), put(data / "val" / "j", [10])
    command = ["--data", data, *flags, "--init", tmp_path / "b", "--out", (run := tmp_path / "c")]
    assert train_as_json(as_json, *command)["left_out"]["classes"] == ["renamed"]
    shutil.rmtree(tmp_path / "b")
    assert train_as_json(as_json, *command, "--iterations", 2)["left_out"]["classes"] == ["renamed"]
    assert min(drawn(held_out(run).tasks("test"), 20) | drawn(held_out(run, "val").tasks("val"), 20)) >= 1000
    thumbnails = (prepare(photo(seed), 32, 3) for seed in (0, 1000, 20, 1040))
    assert trained_on(run, identify(thumbnails)).tolist() == [True, True, False, False]


def train_as_json(as_json, *arguments):
    assert main(["train", *map(str, arguments)]) == 0
    return as_json("evaluate", arguments[arguments.index("--out") + 1])


def test_too_little_left_is_refused_before_anything_is_written(first, tmp_path, fewstep_cli):
    data = write_split(tmp_path / "data", 1000, {"train": ["h", "i"], "val": ["j", "k"], "test": ["Ann", "l"]})
    status, _, err = fewstep_cli("train", "--data", data, *FLAGS, "--init", first, "--out", tmp_path / "run")
    assert (status, (tmp_path / "run").exists()) == (1, False)
    said = " ".join(err.split())
    assert "1 class(es) (Ann). Those match by name only" in said
    assert "rename them. Too little remains." in said


def test_identities_do_not_depend_on_how_a_run_reads_images(tmp_path):
    write_split(tmp_path)
    one, *others = (
        seen_in(ImageSet.read(tmp_path, **how))[0].identities
        for how in ({}, {"size": 8, "channels": 1, "invert": True}, {"size": 64})
    )
    assert all(np.array_equal(one, other) for other in others)


def test_a_mixture_loses_what_another_source_trains_on(tmp_path):
    write_split(tmp_path / "one")
    for number, name in enumerate(("ann", "x", "y")):  # a name of another source is no evidence
        put(tmp_path / "two" / name, range(1000 + 10 * number, 1004 + 10 * number))
    put(tmp_path / "two" / "x", [0]), put(tmp_path / "two" / "copy", range(10, 15))
    config = resolve("meta-dataset", {"data": str(tmp_path), "test_sources": ["two"], "ways": 2, "image_size": 48})
    data = supervised.prepare(config, tmp_path / "run").unseen
    assert data.left_out["test"].record() == {"classes": ["two/copy"], "examples": {"two/x": 1}, "files": []}
    assert {seed for seed in drawn(data.tasks("test"), 48) if not 40 <= seed < 70} == {
        first + index for first in (1000, 1010, 1020) for index in range(4)
    }


def test_a_mixture_that_resumes_on_a_replaced_photo_records_both(tmp_path, as_json):
    data, run = write_split(tmp_path / "data"), tmp_path / "run"
    command = ["meta-dataset", "--data", data, *QUICK, "--ways", 2, "--image-size", 16, "--out", run]
    train_as_json(as_json, *command)
    photo(40).save(data / "train" / "ann" / "0003.png")
    assert train_as_json(as_json, *command, "--iterations", 2)["left_out"]["examples"] == {"data/ed": 1}
    assert trained_on(run, identify([prepare(photo(3), 32, 3)])).all()


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Maple Tree", "maple_tree", True),
        ("n01532829", "ilsvrc_2012/n01532829", True),
        ("n01532829-house_finch", "birds/N01532829", True),
        ("n01524359/n01532829", "n01524359/n01530575", False),
        ("a", "A", False),
        ("-1", "1", False),
    ],
)
def test_names_of_one_class(one, other, same):
    assert bool(name_keys(one, {}) & name_keys(other, {})) == same


def test_a_class_in_both_train_and_test_keeps_the_rest_of_the_split(tmp_path):
    put(write_split(tmp_path) / "test" / "Ann", range(1000, 1003))
    images = ImageSet.read(tmp_path, size=16)
    assert images.split == SPLIT
    assert drawn(images.tasks("train", ways=2, queries=4)) == {*range(5), *range(10, 15)}


def test_a_test_folder_of_the_same_classes_never_trains(tmp_path):
    for number, name in enumerate(NAMES[:6]):
        put(tmp_path / "train" / name, [2 * number, 2 * number + 1]), put(tmp_path / "test" / name, [1000 + number])
    assert max(drawn(ImageSet.read(tmp_path, size=16, held_out=2).tasks("train", ways=2, queries=1))) < 12


def test_a_run_without_a_record_keeps_its_test_and_guards_others(tmp_path, as_json):
    data, run = write_split(tmp_path / "data"), tmp_path / "run"
    put(data / "test" / "ed", [0])
    train_as_json(as_json, "--data", data, *FLAGS, "--out", run)
    (run / leaks.SEEN).unlink()
    with pytest.raises(fewstep.FewstepError, match="is missing, and it keeps what the run has seen"):
        leaks.seen_by(open_run(run))
    dataclasses.replace(open_run(run), recorded=False).save()
    assert 0 in drawn(held_out(run).tasks("test"))
    assert "has seen some of them: 1 image(s) (ed/0000.png)" in as_json("evaluate", run)["caveat"]
    other = tmp_path / "other"
    put(other / "whole", range(5)), put(other / "part", range(10, 14)), put(other / "DI", range(1000, 1003))
    put(other / "new", range(1010, 1013)), put(other / "newer", range(1020, 1023))
    assert held_out(run, data=other).left_out["test"].groups == ["DI", "part", "whole"]
    shutil.rmtree(data)
    assert held_out(run, data=other).left_out["test"].groups == ["DI", "whole"]


def test_a_damaged_record_is_refused(first, tmp_path):
    record = shutil.copytree(first, tmp_path / "run") / leaks.SEEN
    record.write_bytes(record.read_bytes()[:-8] + bytes(8))
    with pytest.raises(fewstep.FewstepError, match="damaged"):
        leaks.seen_by(open_run(tmp_path / "run"))


def test_a_pretrained_backbone_is_said_to_know_imagenets_classes(published, tmp_path, as_json):
    flags = [*QUICK[:-2], "--ways", 2, "--shots", 1, "--image-size", 32, "--backbone", published("basic")[0]]
    run, synsets = tmp_path / "run", tmp_path / "synsets"
    assert "caveat" not in train_as_json(as_json, "--data", write_split(tmp_path / "data"), *flags, "--out", run)
    put(synsets / "n01532829", range(1000, 1003)), put(synsets / "n01558993", range(1010, 1013))
    assert "These classes are ImageNet's" in as_json("evaluate", run, "--data", synsets)["caveat"]


def test_a_table_loses_seen_rows_under_any_name(tmp_path, as_json):
    header, *rows = machines(8)
    rows = [[f"mill {row[0]}", *row[1:]] for row in rows]
    table, run = write_table(tmp_path / "t.csv", [header, *rows]), tmp_path / "run"
    train_as_json(as_json, "--data", table, "--task", "machine", "--target", "power", *QUICK, "--out", run)
    one, two, three = sorted(open_run(run).split()["train"])[:3]
    fresh = machines(3, first=50)[1:]
    other = [["renamed", *row[1:]] for row in rows if row[0] == one][1:]
    other += [[two.upper() if row[0] == "50" else row[0], *row[1:]] for row in fresh]
    other += (borrowed := [["51", *row[1:]] for row in rows if row[0] == three][:2])
    data = held_out(run, data=write_table(tmp_path / "other.csv", [header, *other]))
    left_out = data.left_out["test"].record()
    assert (left_out["tasks"], left_out["examples"]) == ([two.upper(), "renamed"], {"51": 2})
    used = np.concatenate([part for index in range(40) for part in data.tasks("test").rows(index)])
    assert set(data.groups.answers[used]) == {row[-1] for row in fresh if row[0] != "50"}
    whole = load_data(data.config, open_run(run).layout()).groups
    found = trained_on(run, whole.identities("51"), whole.header)
    assert set(whole.answers[whole.rows["51"]][found]) == {row[-1] for row in borrowed}


def surveys(seed, count, answers):
    """Rows of small whole numbers, of which many are equal by chance."""
    random = np.random.default_rng(seed)
    return [
        [f"p{person:02}", *random.integers(1, answers + 1, 3), random.choice(["yes", "no"]), random.integers(1, 6)]
        for person in range(count)
        for _ in range(25)
    ]


def left_out_of(rows, path):
    table = TableSet(write_table(path, [["who", "a", "b", "c", "d", "y"], *rows]), Roles("y", "who"), 0, 2)
    return table, overlap(table, "test", seen_in(table))


@pytest.mark.parametrize("answers", [2, 5, 20])
def test_rows_that_are_equal_by_chance_stay_and_a_copied_group_goes(answers, tmp_path):
    rows = surveys(0, 30, answers)
    table, found = left_out_of(rows, tmp_path / "t.csv")
    assert len({tuple(row[1:]) for row in rows}) < len(rows)
    assert not found
    source, copy = table.split["train"][0], table.split["test"][0]
    rows = [row for row in rows if row[0] != copy] + [[copy, *row[1:]] for row in rows if row[0] == source][1:]
    found = left_out_of(rows, tmp_path / "t.csv")[1]
    assert (found.groups, found.examples) == ([copy], {})


def test_most_of_a_group_is_a_copy_where_few_rows_are_equal_by_chance(tmp_path):
    rows = surveys(0, 30, 20)
    table = left_out_of(rows, tmp_path / "t.csv")[0]
    source, copy = table.split["train"][0], table.split["test"][0]
    rows = [row for row in rows if row[0] != copy] + [[copy, *row[1:]] for row in rows if row[0] == source][:15]
    assert left_out_of(rows, tmp_path / "t.csv")[1].groups == [copy]


def test_tasks_that_share_one_design_are_not_copies(tmp_path):
    random = np.random.default_rng(0)
    rows = [[f"p{n:02}", day, day % 2, 0.5 * day, "x", random.integers(2)] for n in range(40) for day in range(5)]
    assert not left_out_of(rows, tmp_path / "t.csv")[1]


def test_an_example_set_keeps_copies_and_spellings_on_one_side(caplog):
    x, labels = np.random.default_rng(0).normal(size=(80, 3)), [f"class {row // 4}" for row in range(80)]
    split = fewstep.data.ExampleSet(x, labels).split
    trained, one, whole = (labels.index(name) for name in (split["train"][0], *split["test"][:2]))
    x[one], x[whole : whole + 4] = x[trained], x[trained : trained + 4]
    examples = fewstep.data.ExampleSet(x, labels)
    tasks = itertools.islice(examples.tasks("test", ways=4, queries=2), 20)
    tested = np.unique(np.concatenate([task.query_x for task in tasks]), axis=0)
    assert (len(tested), np.isin(tested, x[trained : trained + 4].astype("float32")).any()) == (15, False)
    assert "Leaving out 5 test example(s)" in caplog.text

    spelt = fewstep.data.ExampleSet(x, [name.upper() if row % 2 else name for row, name in enumerate(labels)]).split
    assert sum(len({name.lower() for name in part}) for part in spelt.values()) <= 20
