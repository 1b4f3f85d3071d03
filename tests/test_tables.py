"""Reading tables as people save them, and drawing tasks from them."""

import datetime
import math

import numpy as np
import pandas
import pytest
import torch
from helpers import machines, write_table
from hypothesis import given
from hypothesis import strategies as st

import fewstep
from fewstep.data import ExampleSet
from fewstep.data.tables import cells
from fewstep.data.tables import table as tables
from fewstep.data.tables.table_files import open_table
from fewstep.data.tables.table_set import Roles, TableSet
from fewstep.data.tables.table_tasks import Form

ROLES = Roles("power", "machine")
ROWS = machines()


def read(path, roles=ROLES):
    table = TableSet(path, roles, 0, 2)
    return table.split, table.values.tolist(), table.answers.tolist()


def changed(column, change):
    return [ROWS[0], *([change(cell) if at == column else cell for at, cell in enumerate(row)] for row in ROWS[1:])]


def dated(form):
    return changed(3, lambda cell: datetime.date.fromisoformat(cell).strftime(form))


FORMS = {
    "semicolons and decimal commas": (
        [[str(cell).replace(".", ",") for cell in row] for row in ROWS],
        {"delimiter": ";"},
    ),
    "tabs in UTF-16": (ROWS, {"delimiter": "\t", "encoding": "utf-16"}),
    "a byte-order mark": (ROWS, {"encoding": "utf-8-sig", "lineterminator": "\n"}),
    "carriage returns": (ROWS, {"lineterminator": "\r", "quoting": 1}),
    "a title": ([["Power, by machine"], ["machine", "all", "", "", "", ""], [], *ROWS], {}),
    "empty rows and columns": ([each for row in ROWS for each in ([*row, ""], [], [""] * 7)], {}),
    "reordered": ([row[::-1] for row in (ROWS[0], *ROWS[:0:-1])], {}),
    "letter case and spaces": ([[f" {cell} ".upper() for cell in row] for row in ROWS], {}),
    "an index and a repeated header": (
        [["", *ROWS[0]], *([n, *r] for n, r in enumerate(ROWS[1:])), ["", *ROWS[0]]],
        {},
    ),
    "thousands and N/A": (changed(4, lambda cell: f"${cell:,}" if cell else "N/A"), {}),
    "a total": ([*ROWS, ["Total", 99, "", "", 99, 99]], {}),
    "day first": (dated("%d/%m/%Y"), {}),
    "month first": (dated("%m/%d/%y"), {}),
    "month names": (dated("%b %d, %Y"), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_alike_however_it_was_saved(form, tmp_path):
    rows, dialect = FORMS[form]
    assert read(write_table(tmp_path / "b.txt", rows, **dialect)) == read(write_table(tmp_path / "a.csv", ROWS))


def test_parquet_reads_as_csv_does(tmp_path):
    frame = pandas.read_csv(write_table(tmp_path / "a.csv", ROWS), dtype={"machine": str}, parse_dates=["day"])
    frame.sample(frac=1, random_state=0).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.csv")
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(fewstep.FewstepError, match="not a whole Parquet"):
        read(tmp_path / "a.parquet")


def test_scaling_is_fitted_on_the_training_tasks(tmp_path):
    table = TableSet(write_table(tmp_path / "a.csv", ROWS), ROLES, 0, 2)
    frame = pandas.read_csv(tmp_path / "a.csv", dtype={"machine": str})
    training = frame[frame.machine.isin(table.split["train"])]
    day, load, noise, shift = table.schema.columns
    assert (day.kind, load.gaps, noise.gaps, shift.levels) == ("date", False, True, ("day", "night"))
    assert (noise.mean, noise.scale) == pytest.approx((training.noise.mean(), training.noise.std(ddof=0)))
    within = training.power - training.groupby("machine").power.transform("mean")
    assert table.schema.target_scale == pytest.approx(within.std(ddof=0))
    own = frame[frame.machine == "00"].sort_values("power")
    expected = [((own.noise - noise.mean) / noise.scale).fillna(0), own.noise.isna(), own["shift"] == "day"]
    assert np.allclose(table.values[table.rows["00"]][:, 2:5], np.array(expected, dtype=float).T, atol=1e-5)


def test_episodes_keep_to_one_task_and_share_no_row(tmp_path, caplog):
    table = TableSet(write_table(tmp_path / "a.csv", machines(20, sizes=(8, 20))), ROLES, 0, 2)
    tasks = table.tasks_by_group("train", 10, 30, 0, Form())
    assert "Leaving out" in caplog.text
    for index, episode in zip(range(20), tasks, strict=False):
        support, query = map(set, tasks.rows(index))
        assert (len(support), support & query, len(episode.query_y)) == (10, set(), 30)
        assert any(support | query <= set(table.rows[name]) for name in table.split["train"])
        assert abs(episode.support_y.mean()) < 1e-6


def edited(row, column, cell):
    rows = [list(each) for each in ROWS]
    rows[row][column] = cell
    return rows


@pytest.mark.parametrize(
    ("rows", "roles", "message"),
    [
        (edited(5, 1, "high"), ROLES, r"a.csv, row 5 \(line 6\), column 'load': 'high' is not a number"),
        (edited(5, 5, "inf"), ROLES, r"row 5 .* 'power': 'inf' is not a number"),
        (edited(5, 1, "5'9"), ROLES, "is not a number"),
        ([*ROWS, ["09", 0, 5, "day", "2024-03-01", 1, ""]], ROLES, r"has 7 cell\(s\)"),
        (edited(5, 1, "1e99"), ROLES, "past the limit"),
        (edited(5, 3, "2024-02-31"), ROLES, "is not a date"),
        (edited(5, 0, ""), ROLES, "row 5 .* the task is missing"),
        (edited(0, 4, "load"), ROLES, "2 columns named 'load'"),
        (changed(3, lambda cell: "01/02/2024"), ROLES, "day or with the month"),
        ([*ROWS, ["09", 1]], ROLES, r"has 2 cell\(s\), and the header has 6"),
        (ROWS, Roles("pover", "machine"), "no column 'pover'. Did you mean 'power'"),
        (ROWS, Roles("power", "machine", ignore=["x"]), "no column 'x'.* `ignore`"),
        (ROWS, Roles(""), "with `target`"),
        (ROWS, Roles("power"), "look like measurements"),
        (ROWS, Roles("power", "shift"), r"has 2 task\(s\)"),
        (ROWS[:1], ROLES, "no rows"),
        ([], ROLES, "is empty"),
    ],
)
def test_a_mistake_is_named(rows, roles, message, tmp_path):
    with pytest.raises(fewstep.FewstepError, match=message):
        read(write_table(tmp_path / "a.csv", rows), roles)


def test_files_that_are_not_tables_or_are_too_large(tmp_path, monkeypatch):
    path = tmp_path / "a.csv"
    for contents, message in (
        (b"%PDF-1.7\n", "CSV UTF-8"),
        (b"x" * 2**22, "a line of over"),
        (b'a,b\n1,"x\n2,y\n', "unclosed quote"),
        (b"\xef\xbb\xbfa,b\n1,2\n3,\xe9", r"row 2 .* CSV UTF-8"),
    ):
        path.write_bytes(contents)
        with pytest.raises(fewstep.FewstepError, match=message):
            open_table(path).whole()
    monkeypatch.setattr(tables, "MAX_CELLS", 100)
    with pytest.raises(fewstep.FewstepError, match="over 100 cells"):
        read(write_table(path, ROWS))


@given(st.floats(-1e12, 1e12), st.sampled_from(["{!r}", "{:,.2f}", "{:.3f}", "{:.4E}"]), st.sampled_from(".,"))
def test_numbers_are_read_under_either_mark(value, form, mark):
    text = form.format(value)
    spelt = text if mark == "." else text.translate(str.maketrans(".,", ",."))
    assert cells.number(spelt, lambda: mark) == float(text.replace(",", ""))


def test_a_number_that_could_be_two_is_refused():
    assert [cells.number(cell, lambda: None) for cell in ("(12)", "50%", "−1 200,5")] == [-12, 0.5, -1200.5]
    with pytest.raises(fewstep.FewstepError, match="decimal comma or a thousands"):
        cells.number("1,234", lambda: None)


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("form", ["{:.3e}", "{:.3E}", "{:.2e}", "{:.6e}"])
def test_a_mark_before_an_exponent_is_decimal(form, mark):
    for value in (2.462e-5, -1.234e7):
        written = form.format(value)
        assert cells.number(written.replace(".", mark), lambda: None) == float(written)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_arrays_and_datasets_with_any_labels(as_dataset):
    labels = [None, "01", 1, (2, "b"), frozenset([3]), 4.5] * 4
    x = np.arange(24.0)[:, None]
    examples = (
        ExampleSet(torch.utils.data.Subset(list(zip(x, labels, strict=True)), range(24)), held_out=2)
        if as_dataset
        else ExampleSet(x, labels, held_out=2)
    )
    assert {label for part in examples.split.values() for label in part} == set(labels)
    episode = next(iter(examples.tasks("test", ways=2, shots=2, queries=5, uneven=True)))
    for number in (0, 1):
        support, query = (set(a[b == number].flatten().tolist()) for a, b in (episode[:2], episode[2:]))
        (label,) = {labels[int(row)] for row in support | query}
        assert (label in examples.split["test"], len(support), len(query), support & query) == (True, 2, 2, set())
    assert math.isfinite(fewstep.Trainer(fewstep.Classical(fewstep.models.MLP(1, 2)), examples.batches(ways=2)).step())
