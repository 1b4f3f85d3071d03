"""A table's task is recognised after its columns change, and a shared design or name is not taken for a copy."""

import numpy as np
import pandas
import pytest

from fewstep.cli.main import main
from fewstep.data.seen import overlap, seen_in
from fewstep.data.tables.table_set import Roles, TableSet
from fewstep.experiments import diagnose, reports
from fewstep.experiments.held_out import held_out_data, open_for_testing
from fewstep.experiments.run import open_run

TASKS, ROWS = 20, 16


def patients(seed=0):
    random, count = np.random.default_rng(seed), TASKS * ROWS
    who, load = np.repeat(np.arange(TASKS), ROWS), random.uniform(size=count).round(4)
    y = (random.normal(50, 5, TASKS)[who] + 10 * load + random.normal(size=count)).round(2)
    pulse, site = random.normal(70, 9, count).round(2), random.choice(["north", "south"], count)
    day = np.tile(np.arange(ROWS), TASKS)
    return pandas.DataFrame({"who": who, "day": day, "load": load, "pulse": pulse, "site": site, "y": y})


def renamed(frame):
    return frame.assign(who="p" + frame.who.astype(str))


@pytest.fixture
def read(tmp_path):
    def read(frame, target="y"):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return TableSet(tmp_path / "t.csv", Roles(target, "who", classify=frame[target].dtype.kind not in "if"), 0, 2)

    return read


def left_out(table, other):
    other.split = {"train": [], "val": [], "test": list(other.rows)}
    return overlap(other, "test", seen_in(table))


def assert_only_the_seen_go(table, other):
    found = left_out(table, other)
    assert set(found.groups) == {f"p{name}" for name in table.split["train"] + table.split["val"]}
    assert (found.examples, found.named) == ({}, [])


CHANGES = {
    "a feature rounded": lambda frame: frame.round({"load": 2}),
    "every feature rounded": lambda frame: frame.round({"load": 2, "pulse": 0}),
    "the target rounded": lambda frame: frame.round({"y": 0}),
    "a column renamed and rows lost": lambda frame: frame.rename(columns={"day": "visit"})[frame.day > 8],
    "two columns swapped and rows lost": lambda frame: frame.assign(load=frame.pulse, pulse=frame.load)[frame.day > 3],
    "row numbers added": lambda frame: frame.assign(number=range(len(frame))),
    "a column removed": lambda frame: frame.drop(columns="pulse"),
    "three rows left as they were": lambda frame: frame.assign(load=frame.load + (frame.day > 2))[frame.day < 15],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_goes_whole(change, read):
    assert_only_the_seen_go(read(patients()), read(renamed(CHANGES[change](patients()))))
    assert not left_out(read(patients()), read(renamed(CHANGES[change](patients(1)))))


@pytest.mark.parametrize("dropped", [[], ["y"]])
def test_a_copy_with_another_target_goes(dropped, read):
    assert_only_the_seen_go(read(patients()), read(renamed(patients()).drop(columns=dropped), "pulse"))


def test_a_copy_of_classes_goes_when_a_column_is_added(read):
    frame = patients().assign(y=np.tile(["ill", "well"], TASKS * ROWS // 2))
    assert_only_the_seen_go(read(frame), read(renamed(frame).assign(number=range(len(frame)))))


def test_two_borrowed_rows_go_alone_under_another_column_name(read):
    table, frame = read(patients()), patients()
    borrowed = frame[frame.who == int(table.split["train"][0])][:2].assign(who=0)
    found = left_out(table, read(renamed(pandas.concat([patients(1), borrowed])).rename(columns={"day": "visit"})))
    assert (found.groups, found.record()["examples"]) == ([], {"p0": 2})


def test_a_row_with_two_answers_exchanged_is_another_row(read):
    frame = patients().assign(married="yes", union="no")
    table = read(frame)
    alike = frame[frame.who == int(table.split["train"][0])][:1].assign(who=0, married="no", union="yes")
    other = pandas.concat([patients(1).assign(married="no", union="yes"), alike])
    assert not left_out(table, read(renamed(other)))


@pytest.mark.parametrize("times", [2, 3])
def test_a_table_that_repeats_its_tasks_with_row_numbers(times, read):
    frame = pandas.concat([patients().assign(who=patients().who + TASKS * copy) for copy in range(times)])
    table = read(frame.assign(number=range(len(frame))))
    seen = {int(name) % TASKS for name in table.split["train"] + table.split["val"]}
    expected = [name for name in table.split["test"] if int(name) % TASKS in seen]
    assert overlap(table, "test", seen_in(table)).groups == expected != []


def shops(seed, per_town, classes=False):
    """The shops of a town have its weather, whatever the seed."""
    frame, weather = patients(seed), patients(99)
    in_town = (frame.who // per_town * ROWS + frame.day).to_numpy()
    frame = frame.assign(load=weather.load.to_numpy()[in_town], pulse=weather.pulse.to_numpy()[in_town], site="north")
    noise = np.random.default_rng(seed).normal(size=len(frame))
    return frame.assign(y=np.where(noise > 0, "up", "down") if classes else (30 * frame.load + noise).round(4))


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("per_town", [2, 4, TASKS])
def test_shops_with_the_same_weather_stay(per_town, classes, read):
    table = read(shops(0, per_town, classes))
    assert not overlap(table, "test", seen_in(table))
    assert not left_out(table, read(renamed(shops(1, per_town, classes))))
    assert not left_out(table, read(renamed(shops(1, per_town, classes)).rename(columns={"y": "returns"}), "returns"))


def test_another_shop_in_each_town_stays(read):
    first, second = shops(0, 1), shops(1, 1)
    assert not left_out(read(first), read(renamed(second)))
    found = left_out(read(first), read(renamed(second.assign(y=second.y.where(second.day > 3, first.y)))))
    assert (found.groups, set(found.record()["examples"].values())) == ([], {4})


def test_calibrations_with_the_same_standards_stay(read):
    table = read(patients().assign(y=shops(0, 4).pulse))
    assert not overlap(table, "test", seen_in(table))


def test_people_of_one_age_who_often_agree_stay(read):
    def survey(seed):
        random, frame = np.random.default_rng(seed), patients()[["who", "day"]]
        return frame.assign(age=frame.who + 20, y=np.where(random.uniform(size=len(frame)) < 0.5, "yes", "no"))

    assert not left_out(read(survey(0)), read(renamed(survey(1))))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patients")
    patients().to_csv(folder / "t.csv", index=False)
    flags = "--task who --target y --shots 5 --engine plain --iterations 1 --validation-episodes 2 --test-episodes 2"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reports, "write_report", lambda *arguments: None)
        assert main(["train", "--data", str(folder / "t.csv"), *flags.split(), "--out", str(folder / "run")]) == 0
    return folder / "run"


def held_out(run, frame, folder, split="test"):
    frame.to_csv(folder / "other.csv", index=False)
    return held_out_data(open_for_testing(open_run(run), {"data": str(folder / "other.csv")}), split)


def test_the_record_keeps_the_columns(run, tmp_path):
    data = held_out(run, renamed(patients().round({"y": 1})), tmp_path)
    assert data.groups.split["test"] == [f"p{name}" for name in open_run(run).split()["test"]]


def test_new_rows_under_the_same_names_are_other_data_and_seen_names_stay_out(run, tmp_path, as_json):
    split, frame = open_run(run).split(), pandas.concat([patients(1), patients(2)[:ROWS].assign(who=99)])
    data, seen = held_out(run, frame, tmp_path), sorted([*split["train"], *split["val"]])
    assert data.groups.split["test"] == [*split["test"], "99"]
    result = as_json("evaluate", run, "--data", tmp_path / "other.csv")
    assert result["left_out"]["tasks"] == result["left_out"]["by_name_only"] == seen
    assert "match by name only" in result["caveat"]
    assert not diagnose._is_own(open_run(run), held_out(run, patients(1), tmp_path))
    assert held_out(run, frame, tmp_path, "val").groups.split["val"] == [*split["val"], "99"]


def test_the_runs_own_table_keeps_its_split_when_it_grows(run, tmp_path, caplog):
    later = patients(1)
    data = held_out(run, pandas.concat([patients(), later, later[:ROWS].assign(who=99)]), tmp_path)
    assert (data.own, data.groups.split["test"], data.left_out) == (True, list(open_run(run).split()["test"]), {})
    assert "leaving out 1 added since, such as '99'" in caplog.text
