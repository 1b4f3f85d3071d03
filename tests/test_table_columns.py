"""A column has one type and one format: what is read, and what is refused with the cell named."""

import datetime
import decimal
import itertools
import unicodedata

import numpy as np
import pandas
import pytest
import torch
from helpers import machines, write_table
from sklearn.linear_model import Ridge

from fewstep import FewstepError
from fewstep.analysis import baselines
from fewstep.data.tables import dates, table_files, table_set, targets
from fewstep.data.tables import table as tables
from fewstep.data.tables.schema import Encoder
from fewstep.data.tables.table_files import open_table
from fewstep.data.tables.table_set import Roles, TableSet, holds_numbers

ROLES = Roles("y", "machine")
COUNT = 120


def rows_with(x=(1, 2, 3), y=None, names="abcdef"):
    """Each machine has a run of rows. `x` and `y` repeat down the table."""
    ys = itertools.cycle(y or range(COUNT))
    body = zip(range(COUNT), itertools.cycle(x), ys, strict=False)
    return [["machine", "load", "x", "y"], *([names[n * len(names) // COUNT], n, x, y] for n, x, y in body)]


@pytest.fixture
def read(tmp_path):
    def opened(x=(1, 2, 3), y=None, names="abcdef", roles=ROLES, **dialect):
        return TableSet(write_table(tmp_path / "a.csv", rows_with(x, y, names), **dialect), roles, 0, 2)

    return opened


def first_values(table, count):
    return table.raw_values[np.argsort(table.raw_values[:, 0]), 1][:count].tolist()


def day(*parts):
    return (datetime.datetime(*parts) - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["115 kW", "96.5KW", "0", "-"], [115, 96.5, 0, np.nan]),
        (["1 day", "2 days"], [1, 2]),
        (["21,5 °C", "-3 °C"], [21.5, -3]),
        (["$5", "7"], [5, 7]),
        (["USD 55", "USD 1,200.50", "USD9", "7"], [55, 1200.5, 9, 7]),
        (["R$ 24", "R$ 9,50"], [24, 9.5]),
        (["55 m/s2", "9.8 m/s²", "3 m/s^2"], [55, 9.8, 3]),
        (["12 mg/100ml", "9.5 mg/100 ml"], [12, 9.5]),
        (["120 mm Hg", "80 mmHg"], [120, 80]),
        (["1e2", "2e3"], [100, 2000]),
        (["10:42", "0:15", "8:30 PM", "12:06 am", "-"], [10.7, 0.25, 20.5, 0.1, np.nan]),
        (["10:30:36", "25:00:00"], [10.51, 25]),
        (["3/25/48", "7/4/65", "12/1/76"], [day(1948, 3, 25), day(1965, 7, 4), day(1976, 12, 1)]),
        (["31.12.98", "05.01.01"], [day(1998, 12, 31), day(2001, 1, 5)]),
        (["25/3/1999", "26/3/24"], [day(1999, 3, 25), day(2024, 3, 26)]),
        (["Mon Mar 04 2024 10:00:00 GMT+0200 (Eastern European Time)"], [day(2024, 3, 4, 8)]),
        (
            ["2024-03-04T10:00:00.5-05:30", "4 March 2024 10:00 UTC"],
            [day(2024, 3, 4, 15, 30, 0, 500000), day(2024, 3, 4, 10)],
        ),
        (["Sept 4th, 2024 12:30 AM", "04-Sep-2024 1:05 pm"], [day(2024, 9, 4, 0, 30), day(2024, 9, 4, 13, 5)]),
    ],
)
def test_numbers_and_dates(written, expected, read):
    assert first_values(read(written), len(written)) == pytest.approx(expected, abs=1e-8, nan_ok=True)


@pytest.mark.parametrize(
    ("years", "expected"),
    [
        (["48", "88"], [1948, 1988]),
        (["98", "24"], [1998, 2024]),
        (["20", "48", "65"], [1920, 1948, 1965]),
        (["35", "55", "75", "95", "05"], [1935, 1955, 1975, 1995, 2005]),
        (["20", "40", "60", "80"], None),
        (["1931", "24"], None),
        (["24", "25", "26"], [2024, 2025, 2026]),
        (["98", "05", "33"], [1998, 2005, 2033]),
        (["2024", "27"], [2024, 2027]),
        (["25", "35", "45"], None),
        (["1960", "2005", "30"], None),
    ],
)
def test_years_of_two_digits_keep_together_and_out_of_the_far_future(years, expected):
    first = dates.first_year(years, this_year=2025)
    assert (first and [first + (int(year) - first) % 100 for year in years]) == expected


@pytest.mark.parametrize(
    "levels",
    [
        ("1.2.3", "2.14.1", "3.1.12"),
        ("+", "-"),
        ("mild", "none", "severe"),
        ("1st", "2nd", "3rd"),
        ("eu", "na"),
        ("1:10", "1:20", "1:40"),
        ("AA", "Aa", "aa"),
    ],
)
def test_categories(levels, read):
    table = read([*levels, "", "N/A"])
    assert table.schema.columns[1].levels == levels
    assert first_values(table, len(levels) + 2) == pytest.approx([*range(len(levels)), np.nan, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": ["25/03/2024", "03/25/2024"]}, "'25/03/2024' in row 1 starts with the day, and '03/25/2024' in row 2"),
        ({"x": ["1.5", "2,5", "1,234"]}, "'1.5' in row 1 has a decimal point and '2,5' in row 2 a decimal comma"),
        ({"x": ["1.234", "987"], "delimiter": ";"}, "'1.234' could have a decimal point or a thousands"),
        ({"x": ["3.1.12", "2.14.10"]}, "'3.1.12' could be a date or a version.* `categorical`"),
        ({"x": [f"24-03-{n:02}" for n in range(1, 29)]}, "could start or end with the year"),
        ({"x": ["2024-03-04 10:00 CST"]}, "time zone that is not clear"),
        ({"x": [*(f"{n} mW" for n in range(1, 20)), "3 MW"]}, "row 20 .* '3 MW' does not have the unit of '1 mW'"),
        ({"x": ["1.5k", "900"]}, "'900' does not have the unit of '1.5k'"),
        ({"x": ["$5", "€5"]}, "does not have the unit"),
        ({"x": ["50%", "40"]}, "does not have the unit"),
        ({"x": ["not taken"] * 4 + [1, 2]}, "row 1 .* 'not taken' is not a number"),
        ({"x": [f"The pump number {n} leaks" for n in range(COUNT)]}, "not from free text.* `ignore`"),
        ({"x": [f"泵{n}漏水" for n in range(COUNT)]}, "not from free text"),
        (
            {"y": [1.5, 2.5, *["not measured"] * 5]},
            "row 3 .* 'y': 'not measured' is not a number. .* empty.* `classify=True`",
        ),
        ({"y": ["2024-01-01", "2024-02-01"]}, "holds dates"),
        ({"y": ["2024-01-01", "2024-02-01"], "roles": Roles("y")}, "holds dates"),
        ({"y": [f"about {n}" for n in range(COUNT)], "roles": Roles("y", "machine", classify=True)}, "120 class"),
        ({"names": "abcdeA"}, "has both 'A' and 'a'. If they are one"),
        ({"names": ["AA", "Aa", "b", "c"]}, "has both 'AA' and 'Aa'"),
        ({"y": ["CO", "Co", "Fe"], "roles": Roles("y")}, "has both 'CO' and 'Co'.* such as 'CO 1' and 'Co 2'"),
        ({"x": ["a", "A"]}, "has both 'A' and 'a'.* `categorical`"),
        ({"x": ["1 kW", "900 W"]}, "'900 W' does not have the unit of '1 kW'.* `categorical`"),
        ({"y": ["1 kW", "900 W"]}, "'900 W' does not have the unit of '1 kW'.* `classify=True`"),
        ({"x": ["59:30", "1:02:10"]}, "Write every time with seconds"),
        ({"x": [f"{n} beats a minute" for n in range(50, 70)]}, "'50 beats a minute' is a number with.* `categorical`"),
        ({"y": [f"about {n}" for n in range(50, 70)]}, "'about 50' is a number with text.* `classify=True`"),
    ],
)
def test_what_has_no_one_reading_is_refused(given, message, read):
    with pytest.raises(FewstepError, match=message):
        read(**given)


def test_a_target_with_units_or_remarks_is_not_taken_for_classes(read, tmp_path):
    table = read(y=["115 kW", "96 kW"])
    assert (set(table.answers), table.schema.target_unit) == ({115, 96}, "kW")
    for y, numeric in ((["115 kW", "96 kW"], True), ([1.5, 2.5, *["not measured"] * 5], True), (["a", "b", 1], False)):
        assert holds_numbers(write_table(tmp_path / "b.csv", rows_with(y=y)), ROLES) == numeric


@pytest.mark.parametrize(
    ("y", "numeric"),
    [
        (["USD 55", "USD 60"], True),
        (["1 kW", "900 W"], True),
        ([f"about {n}" for n in range(50, 70)], True),
        (["Type 1", "Type 2"], False),
        (["CAD 1", "CAD 2"], False),
        (["1 Low", "2 Medium", "3 High"], False),
        ([f"Type {n}" for n in range(1, 20)], False),
        ([f"E{n}.9" for n in range(20, 40)], False),
        ([f"{n} to {n + 4} years" for n in range(0, 90, 5)], False),
    ],
)
def test_amounts_are_told_from_numbered_names(y, numeric, tmp_path):
    assert holds_numbers(write_table(tmp_path / "a.csv", rows_with(y=y)), ROLES) == numeric


def test_the_user_may_say_what_is_a_category_or_a_class(read):
    amounts, said = [f"~{n}" for n in range(50, 70)], Roles("y", "machine", categorical=["x"], classify=True)
    schema = read(amounts, amounts, roles=said).schema
    assert schema.columns[1].levels == schema.classes == tuple(amounts)
    assert first_values(read(["CO", "Co", "Fe", "FE"], "ab", roles=said), 4) == [0, 1, 3, 2]
    assert len(read([f"Room {n}" for n in range(100, 120)]).schema.columns[1].levels) == 20


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (["AA", "Aa", "aa"], [0, 1, 2]),
        (["AABB", "AaBb", "aabb"], [0, 1, 2]),
        (["no", "No", "NO", "yes", "Yes"], [0, 0, 0, 1, 1]),
        (["N", "n", "Y", "y"], [0, 0, 1, 1]),
        (["NY", "ny", "TX"], [0, 0, 1]),
    ],
)
def test_letter_case_tells_genotypes_apart_and_not_words(written, classes, read):
    table = read(written, written, roles=Roles("y", "machine", classify=True))
    assert first_values(table, len(written)) == classes
    assert table.answers.tolist() == table.raw_values[:, 1].tolist()


def test_identifiers_and_a_few_notes_are_left_out_by_name(read, caplog):
    for x in ([f"A-{n}" for n in range(COUNT)], [f"note on {n}" if n % 9 == 0 else "" for n in range(COUNT)]):
        caplog.clear()
        assert read(x).schema.names == ["load"]
        assert "Leaving out the column 'x'" in caplog.text


def test_a_mistyped_level_is_named(read, caplog):
    assert read(["night.", *["day", "night"] * COUNT]).schema.columns[1].levels == ("day", "night")
    assert "row 1 (line 2), column 'x': 'night.' is rare" in caplog.text


def test_single_characters_are_classes_of_their_own_among_images():
    usual = targets.usual_spellings(["a", "A", "²", "2", "2", "２"], "")
    assert usual == {"a": "a", "A": "A", "²": "²", "2": "2", "２": "2"}


def test_spellings_of_one_name_are_one_group_level_or_class(read):
    composed, apart = "Zoë", unicodedata.normalize("NFD", "Zoë")
    clean = ["ann", "ann", "ann", "bo", "cy d", "cy d", "cy d", composed, composed, "7", "7", "7"]
    messy = ["ann", "Ann", " ann", "bo", "cy d", "cy  d\u200b", "cy d", apart, apart, "7", "7.0", "7"]
    for roles in (ROLES, Roles("machine")):
        one, other = read([composed] * 2, names=clean, roles=roles), read([composed, apart], names=messy, roles=roles)
        assert (other.split, other._hashes, other.schema) == (one.split, one._hashes, one.schema)
        assert sorted(other.rows) == ["7", composed, "ann", "bo", "cy d"]
    classes = read(y=["yes", "Yes", "yes", composed, apart], roles=Roles("y", "machine", classify=True))
    assert (classes.schema.classes, classes.answers.sum()) == ((composed, "yes"), COUNT * 3 / 5)


@pytest.mark.parametrize("offset", [1e8, 1.7e9, 1.7e15])
def test_a_large_offset_does_not_change_what_the_network_sees(offset, read):
    small, large = read(range(7)), read([int(offset) + n for n in range(7)])
    assert (small.schema.dtype, large.schema.dtype) == (torch.float32, torch.float64)
    assert large.values == pytest.approx(small.values, abs=1e-5 if offset < 1e15 else 0.3)


def test_a_long_tail_is_not_clipped(read):
    schema = read().schema
    load, x = schema.columns
    rows = torch.tensor([[load.mean, x.mean + deviations * x.scale] for deviations in (9, 10 + np.e - 1, -110)])
    assert Encoder(schema)(rows)[:, 1].tolist() == pytest.approx([9, 11, -10 - np.log(101)], abs=1e-4)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_short_western_files_in_each_encoding(encoding, tmp_path):
    for word in ("é", "Größe", "año", "Søren", "naïve", "°C", "€", "µm", "œuvre", "“ok”"):
        for rows in ([["site", word], ["a", "1"]], [["site", "load"], [word, "0,5"]]):
            table = open_table(write_table(tmp_path / "a.csv", rows, encoding=encoding, delimiter=";"))
            assert [table.columns, table.whole()[0].cells] == rows


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "якорь"), ("cp932", "東京都"), ("gbk", "北京")])
def test_another_script_is_not_read_as_western(encoding, word, tmp_path):
    with pytest.raises(FewstepError, match="Save it as CSV UTF-8"):
        open_table(write_table(tmp_path / "a.csv", [["site", "load"], [word, "1"]], encoding=encoding)).whole()


def test_the_first_accent_may_come_late(tmp_path):
    for encoding in ("cp1252", "utf-8"):
        path = write_table(tmp_path / "a.csv", [["a", "b"], *[["x" * 1000, 1]] * 300, ["año", 2]], encoding=encoding)
        assert open_table(path).whole()[-1].cells == ["año", "2"]


def test_a_note_may_take_several_lines_but_stray_quotes_may_not(tmp_path):
    note = "Serviced.\nChanged oil, belt, and fan"
    for rows in ([["a", "b", "c"], ["1", note, "2"]], [["a", "b", "c"], ["1", "2", note]]):
        assert open_table(write_table(tmp_path / "a.csv", rows)).whole()[0].cells == rows[1]
    for text in ('a,b,c\n1,",2\n3,",4\n', 'a,b,c\n1,"x,2\nA,"y",4\n'):
        (tmp_path / "a.csv").write_text(text)
        with pytest.raises(FewstepError, match=r"from line 2.* unclosed quote"):
            open_table(tmp_path / "a.csv").whole()


def test_parquet_keeps_its_types(tmp_path):
    def cycled(*values):
        return list(itertools.islice(itertools.cycle(values), COUNT))

    frame = pandas.DataFrame(rows_with()[1:], columns=rows_with()[0]).assign(
        code=cycled("10", "20"),
        grade=pandas.Categorical(cycled(1, 2)),
        price=cycled(decimal.Decimal("1.234")),
        wait=cycled(pandas.Timedelta(minutes=2), pandas.NaT),
        when=cycled(pandas.Timestamp("2024-03-04 10:00", tz="Etc/GMT-2")),
        y=cycled("1", "2"),
    )
    frame.to_parquet(tmp_path / "a.parquet")
    assert not holds_numbers(tmp_path / "a.parquet", ROLES)
    table = TableSet(tmp_path / "a.parquet", Roles("y", "machine", classify=True), 0, 2)
    code, grade, _, price, wait, when, _ = table.schema.columns
    assert (code.levels, grade.levels, wait.gaps) == (("10", "20"), ("1", "2"), True)
    frame.assign(x=cycled(datetime.time(10, 30))).to_parquet(tmp_path / "b.parquet")
    assert TableSet(tmp_path / "b.parquet", Roles("y", "machine", classify=True), 0, 2).schema.columns[-1].mean == 10.5
    assert (price.mean, wait.mean, when.mean) == pytest.approx((1.234, 120, day(2024, 3, 4, 8)), abs=1e-8)


def test_the_limits_come_before_the_rows_are_read(tmp_path, monkeypatch):
    path = write_table(tmp_path / "a.csv", machines())
    pandas.read_csv(path).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(table_set, "MAX_ENCODED", 100)
    with pytest.raises(FewstepError, match="the limit is 100 in all"):
        TableSet(path, Roles("power", "machine"), 0, 2)
    monkeypatch.setattr(tables, "MAX_CELLS", 6 * len(machines()[1:]))
    assert len(open_table(path).whole()) == len(machines()[1:])
    monkeypatch.setattr(tables, "MAX_CELLS", tables.MAX_CELLS - 1)
    for name in ("_records", "typed_rows"):
        monkeypatch.setattr(table_files, name, lambda *_: pytest.fail("a row was read"))
    for file in (path, tmp_path / "a.parquet"):
        with pytest.raises(FewstepError, match="cells, the limit"):
            TableSet(file, Roles("power", "machine"), 0, 2)


@pytest.mark.parametrize("shape", [(30, 4), (4, 30)])
def test_the_pooled_baseline_is_scikit_learns_ridge_at_every_penalty(shape):
    random = np.random.default_rng(0)
    x, labels = random.normal(size=shape), np.arange(shape[0]) % 3
    for y, wanted in ((labels + 0.5, labels + 0.5), (labels, np.eye(3)[labels])):
        for penalty, rule in zip(baselines.PENALTIES, baselines._ridge_path(*map(torch.tensor, (x, y))), strict=True):
            expected = Ridge(penalty * x.var(0).sum()).fit(x, wanted).predict(x + 1)
            assert rule(torch.tensor(x + 1)).numpy() == pytest.approx(expected, abs=1e-8)
