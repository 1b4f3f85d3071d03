"""Ready-made vectors: every way to give them, and what is refused."""

import io
import json
import zipfile

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import read_csv, write_table
from sklearn.linear_model import Ridge

import fewstep
from fewstep.data import vectors
from fewstep.inputs.vectors import VectorFormat

RANDOM = np.random.default_rng(0)
CLASSES = np.array(["cat", "dog", "猫"])
CENTRES = 6 * RANDOM.normal(size=(3, 4))
Y = np.arange(15) % 3
X, QUERIES = ((CENTRES[y] + RANDOM.normal(size=(len(y), 4))).astype(np.float32) for y in (Y, Y[:6]))
VALUES = 50 + X.astype(float) @ [1, -2, 0.5, 3] + RANDOM.normal(size=15)
NAMES = ["a", "b", "c", "d"]


def frame(x=X, **columns):
    return pd.DataFrame(x, columns=NAMES).assign(**columns)


def support(*arguments, **options):
    return VectorFormat().read_support(*arguments, **options)


def probabilities(model, inputs):
    return np.array([each.probabilities for each in model.predict(inputs)])


@pytest.fixture(scope="module")
def model():
    return fewstep.adapt("vectors", X, CLASSES[Y])


def test_the_commands_go_from_an_npz_file_to_predictions_and_exports(fewstep_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vectors").mkdir()
    np.savez("support.npz", x=X, y=CLASSES[Y])
    np.save("new.npy", QUERIES)
    assert "15 example(s) of 3 classes" in fewstep_cli("adapt", "vectors", "support.npz", "--out", "m.fewstep")[1]
    rows = read_csv(fewstep_cli("predict", "m.fewstep", "new.npy")[1])
    assert [(row["input"], row["prediction"]) for row in rows] == list(zip("123456", CLASSES[Y[:6]], strict=True))
    assert [fewstep_cli("export", "m.fewstep", "--out", name)[0] for name in ("m.onnx", "m.pt2")] == [0, 0]
    session, expected = onnxruntime.InferenceSession("m.onnx"), probabilities(fewstep.load("m.fewstep"), QUERIES)
    assert session.run(["probabilities"], {"input": QUERIES})[0] == pytest.approx(expected, abs=1e-5)
    assert torch.export.load("m.pt2").module()(torch.tensor(QUERIES)).numpy() == pytest.approx(expected, abs=1e-5)
    about = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    assert about.items() >= {"classes": list(CLASSES), "width": 4, "columns": None}.items()
    (tmp_path / "vectors" / "config.json").write_text("{}")
    assert "Write ./vectors" in fewstep_cli("adapt", "vectors", "support.npz", "--out", "other")[2]


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_numeric_target_gets_ridge_regression_in_its_own_units(offset, tmp_path):
    fewstep.adapt("vectors", X, offset + VALUES).save(tmp_path / "model")
    model = fewstep.load(tmp_path / "model")
    penalty = float(model.summary["method"].split()[-1]) * X.var(0).sum()
    expected = Ridge(penalty).fit(X.astype(float), VALUES).predict(QUERIES)
    assert [each.prediction - offset for each in model.predict(QUERIES)] == pytest.approx(expected, abs=1e-4)


def test_every_form_of_a_support_set_reads_alike(tmp_path):
    labels, lists = CLASSES[Y], pd.DataFrame({"id": range(15), "embedding": list(X), "animal": CLASSES[Y]})
    frame(Label=labels).to_csv(tmp_path / "numbers.csv", index=False)
    frame(label=labels).to_csv(tmp_path / "german.csv", index=False, sep=";", decimal=",")
    frame(y=labels).to_parquet(tmp_path / "numbers.parquet")
    lists.to_parquet(tmp_path / "lists.parquet")
    lists.assign(embedding=X.tolist()).to_csv(tmp_path / "lists.csv")
    np.savez_compressed(tmp_path / "bytes.npz", x=X, y=np.char.encode(labels)[:, None], other=np.zeros(1))
    forms = [(path,) for path in tmp_path.iterdir()] + [
        (X.tolist(), list(labels)),
        (torch.tensor(X, requires_grad=True), labels),
        (list(torch.tensor(X)), pd.Series(labels)),
        (frame(), frame(label=labels)[["label"]]),
        (frame(kind=labels), None, "kind"),
        (lists,),
        (lists["embedding"], labels),
        (list(zip(X, labels, strict=True)),),
    ]
    for form in forms:
        read = support(*form)
        assert (read.values.tolist(), read.labels) == (X.tolist(), list(labels)), form


def test_every_form_of_an_input_predicts_alike(model, tmp_path):
    np.savez(tmp_path / "new.npz", x=QUERIES)
    pd.DataFrame(QUERIES).to_csv(tmp_path / "new.csv", index=False)
    pd.DataFrame({"text": "words", "vector": list(QUERIES)}).to_parquet(tmp_path / "new.parquet")
    expected = model(torch.tensor(QUERIES)).numpy()
    for form in (*tmp_path.iterdir(), QUERIES.tolist(), torch.tensor(QUERIES).double(), frame(QUERIES, label="?")):
        assert probabilities(model, form) == pytest.approx(expected, abs=1e-6), form
    for one in (QUERIES[1], QUERIES[1].tolist(), torch.tensor(QUERIES[1])):
        assert probabilities(model, one) == pytest.approx(expected[1:2], abs=1e-6)


def test_named_columns_are_matched_by_name(model, tmp_path):
    fewstep.adapt("vectors", frame(label=CLASSES[Y])).save(tmp_path / "model")
    named, shuffled = fewstep.load(tmp_path / "model"), frame(QUERIES, id=7)[["d", "id", "b", "a", "c"]]
    assert probabilities(named, shuffled) == pytest.approx(probabilities(model, QUERIES))
    assert probabilities(named, shuffled.iloc[2]) == pytest.approx(probabilities(model, QUERIES[2]))
    with pytest.raises(fewstep.FewstepError, match="has no column 'c'"):
        named.predict(shuffled.drop(columns="c"))


def test_a_model_without_names_refuses_a_table_that_it_could_misread(model, tmp_path):
    for inputs, message in [
        (QUERIES[:, :3], "has 3 number.* the model takes 4"),
        (QUERIES.T, "has 6 number"),
        (QUERIES[None], r"has the shape \(1, 6, 4\)"),
        (frame(QUERIES, e=0), "has 5 number"),
        (frame(QUERIES).rename(columns={"a": "row_id"}), "looks like an id"),
        (pd.DataFrame(QUERIES, columns=["x1", "x0", "x2", "x3"]), "not in the order of their numbers"),
        (write_table(tmp_path / "bare.csv", QUERIES), "not with a header"),
    ]:
        with pytest.raises(fewstep.FewstepError, match=message):
            model.predict(inputs)


def test_a_bad_row_gets_an_error_and_the_rest_are_predicted(model):
    rows = [QUERIES[0], [1, np.nan, 2, 3], [1, 2], [1, 2, 3, np.inf], [1, None, 2, 3], ["1"] * 4, QUERIES[1]]
    first, *bad, last = model.predict(rows)
    assert (first.prediction, last.prediction) == ("cat", "dog")
    reasons = ["row 2 has nan as its number 2", "row 3 has 2 number", "inf as", "nan as", "other than real numbers"]
    assert all(reason in each.error for reason, each in zip(reasons, bad, strict=True))


@pytest.mark.parametrize(
    ("labels", "classify", "read"),
    [
        ([7, 7, 30, 30], None, [7, 7, 30, 30]),
        ([1, 0, 3, 2], None, [1, 0, 3, 2]),
        ([True, False, True, True], None, [True, False, True, True]),
        ([0.5, 2.0, 1.25, 0.5], None, "numbers"),
        ([0.0, 1.0, 0.0, 1.0], None, "refused"),
        ([0.0, 1.0, 0.0, 1.0], True, [0, 1, 0, 1]),
        ([1.5, 2.5, 1.5, 2.5], None, "refused"),
        ([151, 75, 141, 75], None, "refused"),
        ([151, 75, 141, 75], False, "numbers"),
    ],
)
def test_numbers_are_classes_or_a_quantity_and_doubt_is_refused(labels, classify, read, tmp_path):
    table = write_table(tmp_path / "t.csv", [[*NAMES, "label"], *([*x, y] for x, y in zip(X, labels, strict=False))])
    for given in ((X[:4], labels), (table,)):
        if read == "refused":
            with pytest.raises(fewstep.FewstepError, match="Give classify=True for classes, or classify=False"):
                support(*given, classify=classify)
            continue
        found = support(*given, classify=classify)
        if read == "numbers":
            assert (found.labels, found.target_scale) == (labels, pytest.approx(np.std(labels)))
        else:
            assert found.target_scale is None
            assert given[0] is table or list(map(repr, found.labels)) == list(map(repr, read))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.where(X[2, 1] == X, np.nan, X), Y), "row 3 has nan as its number 2"),
        ((np.ma.masked_equal(X, X[2, 1]), Y), "row 3 has nan as its number 2"),
        ((frame(label=Y, c=[None, *X[1:, 2]]),), "row 1, column 'c': the number is missing"),
        ((frame(label=Y, c="red"),), "column 'c': 'red' is not a plain number"),
        (([[1, 2], [1, 2, 3]], [0, 1]), "row 2 has 3 number.* the first row has 2"),
        ((X[:, 0], Y), "one list of values"),
        ((X.astype(complex), Y), "other than real numbers"),
        ((X[:0], Y[:0]), "is empty"),
        ((X,), "need `labels`"),
        ((X, Y[1:]), "15 examples and 14 labels"),
        ((X, np.eye(3)[Y]), r"labels have the shape \(15, 3\)"),
        ((X, [np.nan, *VALUES[1:]]), "row 1 has no label"),
        ((X, ["1,5 kg", *VALUES[1:]]), "row 1 has the label '1,5 kg'"),
        ((X.astype(float) + 1e9, Y), "Subtract each column's mean"),
        ((X, Y, "label"), "Leave out `target`"),
        ((frame(label=Y, sample_id=Y),), "'sample_id', which looks like an id"),
        ((frame(label=Y, n=RANDOM.permutation(15)),), "'n' of The data numbers the rows"),
        ((frame(label=Y), Y), "'label' looks like labels"),
        ((frame(label=Y, target=Y),), "Which column.* `target`"),
        ((frame().set_axis(["x", "y", "z", "w"], axis=1),), "Which column"),
        ((frame().set_axis(["a", "a", "b", "c"], axis=1), Y), "2 columns named 'a'"),
        ((pd.DataFrame({"u": list(X), "v": list(X), "label": Y}),), "lists in both 'u' and 'v'"),
    ],
)
def test_a_support_set_that_could_be_misread_is_refused(arguments, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        support(*arguments)


def test_files_that_are_pickled_damaged_or_too_large_are_refused(tmp_path, monkeypatch):
    def refusal(name):
        with pytest.raises(fewstep.FewstepError) as error:
            support(tmp_path / name)
        return str(error.value)

    np.savez(tmp_path / "pickled.npz", x=X, y=CLASSES[Y].astype(object))
    np.savez(tmp_path / "unnamed.npz", X, Y)
    np.savez_compressed(tmp_path / "whole.npz", x=X, y=Y)
    np.save(tmp_path / "alone.npy", X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:200])
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (9, 4)}
    )
    with zipfile.ZipFile(tmp_path / "short.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    frame(label=Y).to_csv(tmp_path / "indexed.csv")
    pd.DataFrame({"vector": list(X), "label": Y}).to_parquet(tmp_path / "lists.parquet")
    assert "holds Python objects" in refusal("pickled.npz")
    assert "arr_0, arr_1, and none named x" in refusal("unnamed.npz")
    assert "none named y" in refusal("alone.npy")
    assert all("is damaged" in refusal(name) for name in ("cut.npz", "short.npz"))
    assert "does not exist" in refusal("absent.npz")
    assert "a column with no name" in refusal("indexed.csv")
    monkeypatch.setattr(vectors, "MAX_NUMBERS", 50)
    assert "unpacks to" in refusal("whole.npz")
    assert "15 examples and 5 numbers" in refusal("lists.parquet")


def test_copies_are_left_out_and_a_column_that_outweighs_the_rest_is_named(caplog):
    assert len(support(np.tile(X, (2, 1)), np.tile(Y, 2))) == 15
    assert "variance" not in caplog.text
    support(frame(label=Y, c=1000 * X[:, 2]))
    assert "column 'c' has 100% of all the variance" in caplog.text


def test_a_run_trains_on_vectors_and_adapts_to_new_classes(tmp_path):
    random = np.random.default_rng(1)
    y = np.repeat(np.arange(43), 12)
    signal = random.normal(size=(43, 4))[y] + 0.1 * random.normal(size=(len(y), 4))
    x = (1000 + 50 * np.hstack([signal, 2 * random.normal(size=(len(y), 4))])).astype(np.float32)
    old, new = y < 40, y >= 40
    np.savez(tmp_path / "old.npz", x=x[old], y=y[old])
    settings = {"iterations": 150, "engine": "plain", "validation_episodes": 20, "test_episodes": 50, "quiet": True}
    result = fewstep.train(data=tmp_path / "old.npz", out=tmp_path / "run", **settings)
    assert result.mean > 0.8 > 0.6 > max(baseline.score.mean for baseline in result.baselines)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x[old]), torch.tensor(y[old]))
    assert fewstep.train(data=dataset, out=tmp_path / "same", **settings).scores == result.scores

    fewstep.adapt(tmp_path / "run", x[new][::2], y[new][::2]).save(tmp_path / "model")
    model = fewstep.load(tmp_path / "model")
    assert np.mean([each.prediction for each in model.predict(x[new][1::2])] == y[new][1::2]) > 0.85
    assert model.summary["tested"] == 18
    trained = np.isin(y, list(map(int, result.run.split()["train"]))[:3])
    assert fewstep.adapt(tmp_path / "run", x[trained], y[trained]).summary["mean"] is None
    with pytest.raises(fewstep.FewstepError, match="has 7 number"):
        fewstep.adapt(tmp_path / "run", x[new, 1:], y[new])
