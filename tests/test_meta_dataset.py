import io
import itertools
import json
import math
import shutil
import struct

import numpy as np
import pytest
import torch
from helpers import NAMES, write_classes
from PIL import Image
from torch.testing import assert_close

import fewstep
from fewstep.data.benchmarks import omniglot
from fewstep.data.benchmarks.published import published_split
from fewstep.data.meta_dataset import records, specification
from fewstep.data.meta_dataset.discovery import read_source
from fewstep.data.meta_dataset.sampler import Sampler
from fewstep.data.meta_dataset.tasks import Augmentation
from fewstep.experiments.data import load_data
from fewstep.experiments.resolve import resolve

SMALL = {"ways": 2, "max_ways": 4, "max_support": 9, "max_queries": 2, "image_size": 16, "width": 2}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]
FLAGS += ["--engine", "plain", "--iterations", 2, "--validation-episodes", 2, "--test-episodes", 10]
GRAPH = {
    "TRAIN": {"root": ["a", "b", "c5"], "a": ["c0", "c1"], "b": ["c1", "c2", "c3", "one"], "one": ["c4"]},
    "VALID": {"v": ["c6", "c7"]},
    "TEST": {"t": ["c8", "c9"]},
}


def field(number, contents):
    size = len(contents)
    length = bytes([size]) if size < 128 else bytes([size & 127 | 128, size >> 7])
    return bytes([number << 3 | 2]) + length + contents


def record(pixels, label, key=b"image"):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    features = {b"label": field(3, field(1, bytes([label]))), key: field(1, field(1, file.getvalue()))}
    example = field(1, b"".join(field(1, field(1, name) + field(2, value)) for name, value in features.items()))
    return struct.pack("<QI", len(example), 0) + example + bytes(4)


def write_source(folder, mark, **spec):
    """Ten classes of 4 to 13 images, in which the colour is (the source's mark, the class, the image)."""
    folder.mkdir(parents=True)
    for label in range(10):
        images = (np.full((8, 8, 3), (mark, label, index), np.uint8) for index in range(4 + label))
        (folder / f"{label}.tfrecords").write_bytes(b"".join(record(image, label) for image in images))
    names, counts = {label: f"c{label}" for label in range(10)}, {label: 4 + label for label in range(10)}
    shared = {"path": "/gone", "file_pattern": "{}.tfrecords", "class_names": names, "images_per_class": counts}
    (folder / "dataset_spec.json").write_text(json.dumps(shared | spec))


def graph_spec(graphs):
    leaves = {key: {c for cs in graph.values() for c in cs} - graph.keys() for key, graph in graphs.items()}
    nodes = {key: graph | {leaf: [] for leaf in leaves[key]} for key, graph in graphs.items()}
    return {
        "split_subgraphs": {
            k: [{"wn_id": n, "children_ids": c} for n, c in graph.items()] for k, graph in nodes.items()
        },
        "images_per_class": {key: {leaf: 4 + int(leaf[1:]) for leaf in leaves[key]} for key in graphs},
    }


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    write_source(root / "flat", 1, classes_per_split={"TRAIN": 6, "VALID": 2, "TEST": 2})
    levels = {"TRAIN": 2, "VALID": 1, "TEST": 1}
    write_source(
        root / "levels", 2, superclasses_per_split=levels, classes_per_superclass=dict(enumerate([2, 4, 2, 2]))
    )
    write_source(root / "graph", 3, **graph_spec(GRAPH))
    write_source(root / "signs", 4, classes_per_split={"TRAIN": 0, "VALID": 0, "TEST": 10})
    write_classes(root / "photos", NAMES[:6], 4)
    return root


def data_of(path, **settings):
    return load_data(resolve("meta-dataset", {"data": str(path), **SMALL, **settings}))


def first(tasks, count):
    return list(itertools.islice(tasks, count))


def colours(x):
    return [tuple(colour) for colour in (255 * x[:, :, 0, 0]).round().long().tolist()]


def test_the_sampler_follows_the_equations():
    sizes = np.random.default_rng(0).integers(2, 2000, (300, 50)) // np.arange(1, 301)[:, None] + 2
    for seed, row in enumerate(sizes):
        n, twin = row[: 5 + seed % 46].tolist(), np.random.default_rng(seed)
        q, beta = min(10, min(count // 2 for count in n)), twin.random()
        budget = min(500, sum(math.floor(beta * min(100, count - q) + 1) for count in n))
        weights = [count * math.exp(twin.uniform(-math.log(2), math.log(2))) for count in n]
        expected = [
            min(math.floor(weight / sum(weights) * (budget - len(n))) + 1, count - q)
            for weight, count in zip(weights, n, strict=True)
        ]
        shots, queries = Sampler().counts(np.random.default_rng(seed), np.array(n))
        assert (shots.tolist(), queries) == (expected, q)
    random, names = np.random.default_rng(0), list(map(str, range(80)))
    assert {len(set(Sampler().classes(random, [names], False))) for _ in range(1000)} == set(range(5, 51))
    assert {len(set(Sampler().classes(random, [names, names[:7]], True))) for _ in range(50)} == {7, 50}


def test_episodes_keep_to_a_source_its_split_and_its_hierarchy(sources):
    drawn, supports = {1: set(), 2: set(), 3: set()}, set()
    for episode in first(data_of(sources, test_sources=["photos", "signs"]).tasks("train"), 250):
        support, query = colours(episode.support_x), colours(episode.query_x)
        assert len(set(support + query)) == len(support) + len(query) and len(support) <= 9
        labels = torch.cat([episode.support_y, episode.query_y]).tolist()
        pairs = {(label, colour[1]) for label, colour in zip(labels, support + query, strict=True)}
        assert sorted(label for label, _ in pairs) == episode.support_y.unique().tolist() == list(range(len(pairs)))
        assert episode.query_y.bincount().tolist() == [2] * len(pairs)
        (mark,) = {colour[0] for colour in support + query}
        drawn[mark].add(frozenset(number for _, number in pairs))
        supports |= {index for _, number, index in support if number == 5}
    assert set().union(*drawn[1]) == set(range(6)) and set(map(len, drawn[1])) == {2, 3, 4}
    assert all(each <= {0, 1} or each <= {2, 3, 4, 5} for each in drawn[2]) and set(map(len, drawn[2])) == {2, 3, 4}
    assert {each for each in drawn[3] if len(each) < 4} == {frozenset({0, 1})} and frozenset({1, 2, 3, 4}) in drawn[3]
    assert supports == set(range(9))


def test_a_node_with_too_many_leaves_gives_no_episodes(sources, monkeypatch):
    monkeypatch.setattr(specification, "MAX_LEAVES", 4)
    assert max(map(len, read_source(sources / "graph", 8, 3).groups)) == 4


def test_a_task_depends_on_the_seed_and_its_place_alone(sources):
    tasks = data_of(sources, noise=0.1, crop=2).tasks("train")
    assert_close(first(tasks, 6)[4:], first(tasks.starting_at(4), 2))
    assert colours(first(tasks, 1)[0].query_x) != colours(first(data_of(sources, seed=1).tasks("train"), 1)[0].query_x)
    alone, beside = (data_of(sources, train_sources=["flat"], test_sources=s) for s in (["signs"], ["photos", "signs"]))
    assert_close(first(alone.tasks("test"), 4)[1::2], first(beside.tasks("test"), 6)[2::3])


def test_only_training_support_sets_are_augmented(sources):
    plain, noisy = (data_of(sources, noise=noise) for noise in (0.0, 0.4))
    (before,), (after,) = first(plain.tasks("train"), 1), first(noisy.tasks("train"), 1)
    assert (2 * (after.support_x - before.support_x)).std().item() == pytest.approx(0.4, rel=0.1)
    assert_close((after.query_x, first(noisy.tasks("val"), 2)), (before.query_x, first(plain.tasks("val"), 2)))
    shifted = Augmentation(crop=1)(torch.arange(4.0).expand(50, 1, 4, 4), np.random.default_rng(0))
    assert set(map(tuple, shifted[:, 0, 0].tolist())) == {(1, 0, 1, 2), (0, 1, 2, 3), (1, 2, 3, 2)}


def test_classical_batches_name_each_class_alike(sources):
    data, named = data_of(sources, method="classical", test_sources=["photos"], train_ways=8), {}
    for episode in first(data.tasks("train"), 30):
        x, y = torch.cat(episode[::2]), torch.cat(episode[1::2])
        assert all(
            named.setdefault(n, colour[:2]) == colour[:2] for n, colour in zip(y.tolist(), colours(x), strict=True)
        )
    assert sorted(named) == list(range(data.layout.classes)) == list(range(18))


def test_images_are_resized_from_corner_to_corner(tmp_path):
    (tmp_path / "ramp").mkdir()
    Image.fromarray(np.array([[0, 90]] * 2, np.uint8)).save(tmp_path / "ramp" / "0.png")
    assert read_source(tmp_path, 4, 3).pixels("ramp", 0, 4, 3).tolist() == [[[0, 30, 60, 90]] * 4] * 3


def test_omniglots_folders_are_split_by_alphabet_and_inverted(tmp_path, monkeypatch):
    alphabets = published_split("omniglot-alphabets")
    monkeypatch.setattr(omniglot, "vinyals_split", dict)
    for part, names in alphabets.items():
        half = "images_evaluation" if part == "test" else "images_background"
        for name in names:
            (folder := tmp_path / half / name / "character01").mkdir(parents=True)
            Image.new("1", (4, 4), 1).save(folder / "0.png")
    source = read_source(tmp_path, 4, 3)
    assert ([len(names) for names in source.split.values()], len(source.groups)) == ([25, 5, 20], 50)
    assert not source.pixels("Latin/character01", 0, 4, 3).any()


def test_a_large_file_is_indexed_once(sources, monkeypatch):
    monkeypatch.setattr(records, "_WORTH_CACHING", 1)
    expected = read_source(sources / "flat", 8, 3).pixels("c9", 12, 8, 3)
    monkeypatch.delattr(records.Records, "_scan")
    assert np.array_equal(read_source(sources / "flat", 8, 3).pixels("c9", 12, 8, 3), expected)
    assert expected[:, 0, 0].tolist() == [1, 9, 12]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("dataset_spec.json", None, "no dataset_spec.json. Put"),
        ("dataset_spec.json", b"<html>", "should be JSON with class_names"),
        ("dataset_spec.json", b"[" * 100_000, "should be JSON"),
        ("dataset_spec.json", b'{"class_names": {}}', "lacks 'classes_per_split'"),
        ("dataset_spec.json", {"classes_per_split": {"TRAIN": 1, "VALID": 1, "TEST": 1}}, "add up to 3, not 10"),
        ("dataset_spec.json", graph_spec(GRAPH | {"TEST": {"t": ["u", "c8"], "u": ["t", "c9"]}}), "cycle"),
        ("3.tfrecords", None, "Put 3.tfrecords in"),
        ("0.tfrecords", b"<html>Not found</html>", "has 0 whole ones.*error page"),
        ("0.tfrecords", record(np.zeros((2, 2), np.uint8), 0) * 3, "should hold 4 records, but it has 3"),
        ("0.tfrecords", record(np.zeros((2, 2), np.uint8), 0, b"embedding") * 4, "the bytes of an `image`"),
    ],
    ids=range(10),
)
def test_a_wrong_file_is_named_with_its_remedy(name, contents, message, sources, tmp_path):
    file = shutil.copytree(sources / "flat", tmp_path / "flat") / name
    if isinstance(contents, dict):
        contents = json.dumps(json.loads(file.read_text()) | contents).encode()
    file.unlink() if contents is None else file.write_bytes(contents)
    with pytest.raises(fewstep.FewstepError, match=message):
        read_source(file.parent, 8, 3).pixels("c0", 1, 8, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "maml"], "These methods take any number: zero-maml"),
        (["--train-sources", "flot"], "Did you mean 'flat'?"),
        (["--train-sources", "signs"], "Move it to --test-sources"),
        (["--max-support", 3], "--max-ways is 4"),
        (["--ways", 3], "Lower --ways"),
        (["--flips"], "Leave out --flips"),
        (["--dataset", "images"], "the recipe meta-dataset"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(flags, message, sources, tmp_path, fewstep_cli):
    status, _, err = fewstep_cli("train", "meta-dataset", "--data", sources, *FLAGS, *flags, "--out", tmp_path / "run")
    assert (status, message in " ".join(err.split()), (tmp_path / "run").exists()) == (1, True, False)


@pytest.mark.parametrize("method", ["ridge", "svm", "classical-fc", "gap-proto-maml", "zero-maml"])
def test_a_run_is_scored_by_source(method, sources, tmp_path, fewstep_cli, as_json):
    command = ["--data", sources, *FLAGS, "--test-sources", "photos", "signs", "--method", method, "--out", tmp_path]
    status, out, err = fewstep_cli("train", *command)
    assert status == 0, err
    result, page = as_json("evaluate", tmp_path), (tmp_path / "report.html").read_text(encoding="utf-8")
    seen = {name: source["seen"] for name, source in result["sources"].items()}
    assert seen == {"flat": True, "graph": True, "levels": True, "photos": False, "signs": False}
    for kind, names in (("seen", ["flat", "graph", "levels"]), ("unseen", ["photos", "signs"])):
        assert result[kind]["mean"] == pytest.approx(np.mean([result["sources"][name]["mean"] for name in names]))
        shown = f"{100 * result[kind]['mean']:.2f} ± {100 * result[kind]['ci95']:.2f}"
        assert shown in out and shown in page
    assert (result["episodes"], result["ways"], result["shots"]) == (10, None, None)


def test_a_run_resumes_and_is_tested_on_other_sources(sources, tmp_path, fewstep_cli, as_json):
    command = ["train", "--data", sources, *FLAGS, "--train-sources", "photos", "--test-sources", "signs"]
    command += ["--schedule", "constant", "--noise", 0.1]
    for out, iterations in (("parts", 1), ("parts", 3), ("whole", 3)):
        assert fewstep_cli(*command, "--iterations", iterations, "--out", tmp_path / out)[0] == 0
    run = tmp_path / "whole"
    assert_close(*(fewstep.load_learner(each, checkpoint="latest").state_dict() for each in (run, tmp_path / "parts")))
    assert list(as_json("evaluate", run, "--test-sources", "graph")["sources"]) == ["graph", "photos"]
    assert as_json("evaluate", run, "--data", sources / "flat")["seen"] is None
    copy = shutil.copytree(sources / "photos", tmp_path / "copy")
    status, out, _ = fewstep_cli("evaluate", run, "--data", copy)
    assert (status, "unseen" in out, "4 class(es) (copy/" in out) == (0, False, True)
    assert "--max-support" in fewstep_cli("evaluate", run, "--shots", 5)[2]
    assert "held-out classes" in fewstep_cli("diagnose", run)[1]
    model, x = fewstep.load_learner(run).model.eval(), torch.rand(2, 3, 16, 16)
    assert_close(model(x), model.forward(2 * x - 1))
