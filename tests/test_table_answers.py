"""Which rows a model answers for, and how precisely."""

import io
import json
import shutil

import numpy as np
import onnxruntime
import pandas
import pytest
import safetensors.torch
import torch
from helpers import ROOT, machines, read_csv, write_table

import fewstep
from fewstep.cli.predictions import Columns, write_csv
from fewstep.data.tables.schema import Column, Schema
from fewstep.data.tables.table_set import Roles, TableSet
from fewstep.deploy import exporting
from fewstep.experiments.run import LAYOUT
from fewstep.inputs.tables.format import TableFormat

FIXTURES = ROOT / "tests" / "fixtures"
HEADER = machines()[0]
ROWS = [dict(zip(HEADER, row, strict=True)) for row in machines(1, first=7)[1:]]
ROW = ROWS[10]


def run_on(rows, folder):
    """The weights of a saved run, with the schema that training would fit to these rows."""
    table = TableSet(write_table(folder / "a.csv", rows), Roles("power", "machine"), 0, 2)
    run = shutil.copytree(FIXTURES / "table-run-v1", folder / "run")
    schema = {**vars(table.schema), "columns": [vars(column) for column in table.schema.columns]}
    (run / LAYOUT).write_text(json.dumps({"schema": schema}))
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_on(machines(), tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def model(run):
    return fewstep.adapt(run, ROWS[:10])


def answer(model, **changes):
    (each,) = model.predict(ROW | changes)
    return each.error or each.prediction


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"load": 74}, "row 1, column 'load': '74' is far outside what training had. The model takes -2.36"),
        ({"day": "1970-01-01"}, "The model takes 2024-01-04 to 2024-05-16"),
        ({"load": "0.5 kg"}, "is in kg, and in training the column has no unit"),
        ({"load": np.inf}, "past the limit"),
        ({"load": pandas.Timestamp(0)}, "is not a number"),
        ({"shift": "nihgt"}, "'nihgt' was rare or absent in training"),
        ({"machine": "08"}, "has machine = '08', but the model was adapted to '07'"),
        ({"load": "-", "noise": "-", "day": None, "shift": ""}, "row 1 has no value"),
    ],
)
def test_a_row_that_has_no_answer_is_named(changes, words, model):
    refused, answered = model.predict([ROW | changes, ROW])
    assert (refused.prediction, answered.prediction) == (None, pytest.approx(answer(model)))
    assert words in refused.error


def test_values_of_any_library_give_one_answer(model):
    same = [
        {"machine": 7},
        {"machine": ""},
        {"day": np.datetime64(ROW["day"], "ns"), "load": torch.tensor(ROW["load"], dtype=torch.float64)},
        {"day": "11 Mar 24", "shift": " DAY"},
    ]
    assert [answer(model, **changes) for changes in same] == [answer(model)] * len(same)
    assert len({answer(model, noise=gap) for gap in (None, np.nan, pandas.NA, "-")}) == 1
    frame = pandas.DataFrame([ROW, ROW | {"machine": "08"}]).set_index("machine")
    assert [each.error is None for each in model.predict(frame)] == [True, False]


def test_a_model_of_an_unnamed_task_refuses_a_table_of_several(run):
    model = fewstep.adapt(run, pandas.DataFrame(ROWS[:10]).drop(columns="machine"))
    assert isinstance(answer(model), float)
    with pytest.raises(fewstep.FewstepError, match="has both '07' and '08'"):
        model.predict([ROW, ROW | {"machine": "08"}])


def test_a_task_may_bring_its_own_level_and_spellings(run, tmp_path):
    support = [row | {"shift": "dusk", "machine": ["Oak", "oak"][n % 3 == 0]} for n, row in enumerate(ROWS[:10])]
    fewstep.adapt(run, support).save(tmp_path / "model")
    model = fewstep.load(tmp_path / "model")
    assert isinstance(answer(model, shift="Dusk", machine="OAK"), float)
    assert "rare or absent" in answer(model, shift="dawn", machine="Oak")


def test_a_short_task_in_another_case_may_be_another_task(run):
    model = fewstep.adapt(run, [row | {"machine": "Co"} for row in ROWS[:10]])
    assert answer(model, machine="co") == answer(model, machine="Co")
    assert "was adapted to 'Co'" in answer(model, machine="CO")


def test_adapt_refuses_a_slip_and_a_target_that_is_a_feature(run):
    with pytest.raises(fewstep.FewstepError, match="row 3, column 'load': '74' is far outside"):
        fewstep.adapt(run, [*ROWS[:2], ROW | {"load": 74}])
    for target, role in (("Load", "predicts from"), ("machine", "column of tasks")):
        with pytest.raises(fewstep.FewstepError, match=role):
            fewstep.adapt(run, ROWS, target=target)


def test_a_later_year_is_answered_by_the_model_its_file_and_its_export(run, tmp_path):
    later = [row | {"day": row["day"].replace("2024", "2025")} for row in ROWS]
    x = torch.tensor([[day, ROW["load"], ROW["noise"], 0] for day in (19793 + 365, 19793 + 3650)])
    for trained in (FIXTURES / "table-run-v1", run):
        (adapted := fewstep.adapt(trained, later[:10])).save(tmp_path / "model", overwrite=True)
        model = fewstep.load(tmp_path / "model")
        first = answer(model, day="2025-03-11")
        assert isinstance(first, float) and first == answer(adapted, day="2025-03-11")
        assert (model.encoder(x)[:, 0].diff() > 0).all()
        assert "far outside what training and the support set had" in answer(model, day="2035-03-11")
    model.export(tmp_path / "m.pt2")
    exported = torch.export.load(tmp_path / "m.pt2").module()(x).flatten().tolist()
    assert exported == pytest.approx([first, np.nan], nan_ok=True)


def support_of(column, written, targets=None, **target):
    schema = Schema((column,), "y", **(target or {"target_scale": 1.0}), version=2)
    rows = [{"x": x, "y": y} for x, y in zip(written, targets or range(len(written)), strict=True)]
    return TableFormat(schema).read_support(rows)


LOAD = Column("x", "number", mean=0.5, scale=0.25, low=0.1, high=1.0)
DAY = Column("x", "date", mean=19770, scale=26, low=19723, high=19813)  # January to March 2024


@pytest.mark.parametrize(
    ("column", "written", "wild"),
    [
        (LOAD, [30, 74, 50, 90], None),
        (LOAD, [74, 75], None),
        (LOAD, [74], 74),
        (LOAD, [-999, 0.5], -999),
        (LOAD, [0.4, 0.5, 0.6, 74, 74], 74),
        (LOAD, [7.1, 7.4, 7.2, 740], 740),
        (DAY, ["2025-03-01"], None),
        (DAY, ["2024-03-01"] * 3 + ["2025-03-01"] * 2, None),
        (DAY, ["2024-03-01"] * 3 + ["1970-01-01"] * 2, "1970-01-01"),
        (DAY, ["2025-03-01", "2025-03-09", "2052-03-05"], "2052-03-05"),
    ],
)
def test_values_that_lie_together_widen_the_limits_and_a_wild_one_does_not(column, written, wild):
    if wild:
        with pytest.raises(fewstep.FewstepError, match=f"'{wild}' is far outside"):
            support_of(column, written)
    else:
        support = support_of(column, written)
        low, high = support.format.limits(column)
        assert low <= column.limits[0] < support.values.min() and column.limits[1] < support.values.max() < high


def test_a_plain_number_among_percentages_has_one_likely_reading_or_none():
    def read(unit, low, high, *written):
        column = Column("x", "number", mean=(low + high) / 2, scale=high / 4, low=low, high=high, unit=unit)
        return support_of(column, written).values.ravel().tolist()

    assert read("%", 0.01, 1, "2%", "2", 2, "200%", "0") == [0.02, 0.02, 0.02, 2, 0]
    assert read("%", 0.2, 0.9, 0.5, 50) == read("", 0, 1, "50%", 0.5) == [0.5, 0.5]
    assert read("", 10, 90, "50%") == [50]
    for cell, message in (("0.5", "0.5% or 50%"), ("300", "300% or 30000%")):
        with pytest.raises(fewstep.FewstepError, match=f"could be {message}. Write it with a percent sign"):
            read("%", 0.01, 1, cell)
    with pytest.raises(fewstep.FewstepError, match="'1042' is not a time"):
        read("h:mm", 0, 24, "1042")
    target = {"target_scale": 0.1, "target_unit": "%", "target_range": (0.2, 0.9)}
    assert support_of(LOAD, [0.5, 0.6], ["40", "30%"], **target).labels == [0.4, 0.3]


def test_a_support_set_keeps_the_genotypes_of_training_apart():
    assert support_of(LOAD, [1, 1], ["aa", "AA"], classes=("AA", "Aa", "aa")).labels == ["aa", "AA"]
    with pytest.raises(fewstep.FewstepError, match=r"row 2.* 'aA' could be the class 'AA' or 'Aa'"):
        support_of(LOAD, [1, 1], ["aa", "aA"], classes=("AA", "Aa", "aa"))


def test_the_graph_gives_nan_where_predict_refuses(model):
    nan = np.nan
    x = torch.tensor([[19790, 0.5, nan, 1], [19790, 74, 900, 1], [19790, 0.5, 900, 2], [nan] * 4])
    assert model(x).isnan().tolist() == [False, True, True, True]


def test_large_offsets_survive_the_file_the_csv_and_both_exports(model, tmp_path):
    def moved(row):
        return row | {"load": row["load"] + 1.7e9, "power": row["power"] + 1e10}

    rows = [moved(dict(zip(HEADER, row, strict=True))).values() for row in machines()[1:]]
    fewstep.adapt(run_on([HEADER, *rows], tmp_path), list(map(moved, ROWS[:10]))).save(tmp_path / "model")
    large, expected = fewstep.load(tmp_path / "model"), pytest.approx(1e10 + answer(model), abs=1e-3, rel=0)
    write_csv(large, large.predict(moved(ROW)), out := io.StringIO(), Columns(False, False, ()), False)
    assert float(read_csv(out.getvalue())[0]["prediction"]) == expected
    x, about = torch.tensor([[19793, moved(ROW)["load"], ROW["noise"], 0]], dtype=torch.float64), {"dtype": ""}
    for name in ("m.onnx", "m.pt2"):
        large.export(tmp_path / name)
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": x.numpy()})[0].item() == expected
    assert torch.export.load(tmp_path / "m.pt2", extra_files=about).module()(x).item() == expected
    assert (json.loads(about["dtype"]), large.float()(x).item()) == ("float64", expected)
    with pytest.raises(fewstep.FewstepError, match="Give float64"):
        large(x.float())


def test_a_model_of_version_1_refuses_only_what_it_got_wrong(tmp_path):
    old, row = fewstep.load(FIXTURES / "models-v1" / "table.fewstep"), {"machine": "99"}
    assert "far outside" in answer(old, **row, load=74)
    assert answer(old, **row, shift="-") == answer(old, **row, shift="")
    with safetensors.safe_open(FIXTURES / "models-v1" / "table.fewstep", "pt") as file:
        tensors, header = {name: file.get_tensor(name) for name in list(file.keys())}, file.metadata()
    tensors["network/head.bias"] = tensors["network/head.bias"] + 1e8
    safetensors.torch.save_file(tensors, tmp_path / "model", header)
    with pytest.raises(fewstep.FewstepError, match="rounds its predictions to steps of 8"):
        fewstep.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["table", "conv4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_output_that_is_not_finite_is_no_answer(name, value, tmp_path):
    broken = fewstep.load(FIXTURES / "models-v1" / f"{name}.fewstep")
    broken.heads[0].weight.fill_(value)
    (each,) = broken.predict(ROW | {"machine": "99"} if name == "table" else np.zeros((8, 8), np.uint8))
    assert (each.prediction, "NaN or infinite" in each.error) == (None, True)


def test_a_model_too_large_for_onnx_is_refused_before_it_is_traced(model, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "MAX_ONNX_BYTES", 100)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: pytest.fail("it was traced"))
    with pytest.raises(fewstep.FewstepError, match=r"under 2 GiB.* \.pt2"):
        model.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
