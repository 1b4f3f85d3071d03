"""What every classifier does: rejecting, growing, several labels, being scored, and scikit-learn's interface."""

import base64
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, read_csv, write_classes, write_table
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from test_honest_estimate import scene
from tiny_encoder import sentences

import fewstep
from fewstep.data.label_sets import written_sets
from fewstep.heads import balanced
from fewstep.heads.logistic import logistic

CENTRES = np.random.default_rng(0).normal(size=(60, 24))


def blobs(classes, count, seed=0, noise=0.7):
    y = np.repeat(list(classes), count)
    return CENTRES[y] + noise * np.random.default_rng(seed).normal(size=(len(y), 24)), y


def answers(model, inputs):
    return np.array([(*each.probabilities, each.familiarity) for each in model.predict(inputs)])


@pytest.mark.parametrize("count", [4, 30])
def test_logistic_regression_is_scikit_learns(count):
    x, y = (each[2:] for each in blobs(range(4), count, noise=2))
    centre = np.mean([x[y == label].mean(0) for label in range(4)], 0)
    scaled = (x - centre) / np.sqrt(np.square(x - centre).sum(1).mean())
    theirs = LogisticRegression(C=1 / 0.03, class_weight="balanced", tol=1e-10, max_iter=5000)
    own = logistic(0.03, torch.tensor(x), torch.tensor(y))(torch.tensor(x))
    assert own.softmax(1).numpy() == pytest.approx(theirs.fit(scaled, y).predict_proba(scaled), abs=1e-4)
    sets = torch.tensor(np.stack([y < 2, y % 2 == 0], 1))
    scaled = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    theirs = theirs.set_params(class_weight=None).fit(scaled, sets[:, 1]).predict_proba(scaled)[:, 1]
    assert logistic(0.03, torch.tensor(x), sets)(torch.tensor(x))[:, 1].sigmoid().numpy() == pytest.approx(
        theirs, abs=1e-4
    )


def test_the_discriminant_is_the_same_with_more_examples_than_features():
    x, y = map(torch.tensor, blobs(range(4), 10))
    wide = torch.nn.functional.pad(x, (0, 30))
    torch.testing.assert_close(balanced.discriminant(1, x, y)(x), balanced.discriminant(1, wide, y)(wide))


@pytest.mark.parametrize("shots", [3, 10])
def test_rejecting_loses_the_stated_share_of_members_and_most_strangers(shots):
    members, strangers = [], []
    for seed in range(4):
        model = fewstep.adapt("vectors", *blobs(range(40), shots, seed, 0.4), method="prototypes")
        for found, classes in ((members, range(40)), (strangers, range(40, 60))):
            found += [each.prediction is None for each in model.predict(blobs(classes, 20, 9, 0.4)[0], reject=0.1)]
    assert 0.07 < np.mean(members) < 0.13 and np.mean(strangers) > 0.95


def test_too_few_examples_for_the_rate_are_named():
    x, y = blobs(range(3), 4)
    with pytest.raises(fewstep.FewstepError, match=r"takes 19 that can be held out, and it had 12.*at least 0.077"):
        fewstep.adapt("vectors", x, y).predict(x, reject=0.05)
    with pytest.raises(fewstep.FewstepError, match="it had 0"):
        fewstep.adapt("vectors", x[::4], y[::4]).predict(x, reject=0.2)
    with pytest.raises(fewstep.FewstepError, match="above 0 and below 1"):
        fewstep.adapt("vectors", x, y).predict(x, reject=5)


def test_the_columns_of_reject_and_top_and_the_export(fewstep_cli, tmp_path):
    import onnxruntime

    x, y = blobs(range(4), 10, noise=0.3)
    (model := fewstep.adapt("vectors", x, y)).save(tmp_path / "m.fewstep")
    np.save(tmp_path / "new.npy", new := CENTRES[[2, 50]].astype(np.float32))
    out = fewstep_cli("predict", tmp_path / "m.fewstep", tmp_path / "new.npy", "--reject", 0.05, "--top", 2)[1]
    member, stranger = read_csv(out)
    assert list(member) == ["input", "prediction", "probability", "prediction2", "probability2", "familiarity"]
    assert [member["prediction"], member["prediction2"]] == [
        str(at) for at in np.argsort(-answers(model, new)[0, :4])[:2]
    ]
    assert stranger["prediction"] == "" and float(stranger["familiarity"]) < 0.05 < float(member["familiarity"])
    model.export(tmp_path / "m.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities", "familiarity"], {"input": new})
    assert np.column_stack(outputs) == pytest.approx(answers(model, new), abs=1e-4)
    assert x.astype(np.float32)[3].tobytes() not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize("method", [None, "svm"])
def test_growing_equals_adapting_at_once_and_leaves_the_old_model(method, tmp_path, caplog):
    (x, y), (more, labels), new = blobs([1, 3, 4], 5), blobs([0, 3], 4, seed=1), blobs(range(5), 4, seed=2)[0]
    (old := fewstep.adapt("vectors", x, y, method=method)).save(tmp_path / "m.fewstep")
    before, whole = answers(old, new), fewstep.adapt("vectors", [*x, *more], [*y, *labels], method=method)
    for grown in (old.add(more, labels), fewstep.adapt(tmp_path / "m.fewstep", [*more, x[0]], [*labels, 1])):
        assert grown.classes == [0, 1, 3, 4] and grown.summary["mean"] == whole.summary["mean"]
        assert answers(grown, new) == pytest.approx(answers(whole, new), abs=1e-5)
    assert "1 example(s) that the model already has" in caplog.text and (answers(old, new) == before).all()


@pytest.mark.parametrize("trained", [False, True])
def test_photos_grow_by_one_class_without_the_old_files(trained, published, fewstep_cli, tmp_path, monkeypatch):
    source = published("basic")[0]
    for label, name in enumerate(["a1", "b1", "c1"]):
        for folder in ("all", "more" if label == 1 else "old"):
            (tmp_path / folder / name).mkdir(parents=True)
            for number in range(6):
                scene(10 * label + number).save(tmp_path / folder / name / f"{number}.png")
    if trained:
        data = write_classes(tmp_path / "data", [f"k{number}" for number in range(6)], 3)
        settings = ["--ways", 2, "--image-size", 32, "--method", "ridge", "--backbone", source, *TINY]
        source = tmp_path / "run"
        assert fewstep_cli("train", "--data", data, "--out", source, *settings)[0] == 0
    status, out, _ = fewstep_cli(
        "adapt", source, tmp_path / "old", "--out", tmp_path / "old.fewstep", "--image-size", 32, "--no-tune"
    )
    assert status == 0 and "keeps the examples' features" in out
    whole, embedded, real = (
        fewstep.adapt(source, tmp_path / "all", image_size=32, tune=False),
        [],
        fewstep.models.pretrained_net.Pretrained.trunk,
    )
    monkeypatch.setattr(
        fewstep.models.pretrained_net.Pretrained, "trunk", lambda self, x: embedded.append(len(x)) or real(self, x)
    )
    assert fewstep_cli("adapt", tmp_path / "old.fewstep", tmp_path / "more", "--out", tmp_path / "new.fewstep")[0] == 0
    assert sum(embedded) == 6
    new = [scene(seed) for seed in range(90, 95)]
    assert answers(fewstep.load(tmp_path / "new.fewstep"), new) == pytest.approx(answers(whole, new), abs=1e-3)
    copies = fewstep.load(tmp_path / "new.fewstep").add([scene(10).point(lambda value: value + 1)], ["b1"])
    assert copies.summary["examples"] == 19 and copies.summary["groups"] <= whole.summary["groups"]


def labelled_sets(count, seed):
    has = np.random.default_rng(seed).random((count, 3)) < 0.4
    x = has @ CENTRES[:3] + 0.4 * np.random.default_rng(seed + 1).normal(size=(count, 24))
    return x, [np.array(["chair", "outdoor", "red"])[row].tolist() for row in has]


def test_several_labels_from_lists_and_from_a_file(fewstep_cli, as_json, tmp_path):
    (x, sets), (new, truth) = labelled_sets(60, 0), labelled_sets(100, 5)
    model = fewstep.adapt("vectors", x, sets)
    right = [each.prediction == labels for each, labels in zip(model.predict(new), truth, strict=True)]
    assert np.mean(right) > 0.95 and [] in truth and model.evaluate(new, truth).mean == np.mean(right)
    grown = fewstep.adapt("vectors", x[:40], sets[:40]).add(x[40:], sets[40:])
    assert answers(grown, new) == pytest.approx(answers(model, new), abs=1e-5)
    rows = [[*row, "; ".join(labels)] for row, labels in zip(x, sets, strict=True) if labels]
    table = write_table(tmp_path / "s.csv", [[*(f"x{at}" for at in range(24)), "label"], *rows])
    status, _, err = fewstep_cli("adapt", "vectors", table, "--out", tmp_path / "m.fewstep")
    assert status == 1 and "looks like several" in err and "--separator ';'" in err
    summary = as_json("adapt", "vectors", table, "--out", tmp_path / "m.fewstep", "--separator", ";")
    assert summary["classes"] == 3 and summary["f1"] > 0.95
    np.save(tmp_path / "new.npy", CENTRES[:1] + CENTRES[1:2])
    assert (
        read_csv(fewstep_cli("predict", tmp_path / "m.fewstep", tmp_path / "new.npy")[1])[0]["prediction"]
        == "chair;outdoor"
    )
    assert as_json("adapt", "vectors", table, "--out", tmp_path / "one.fewstep", "--separator", "")["classes"] == 7


def test_several_labels_for_tuned_text(encoder, tmp_path):
    texts, labels = sentences(5)
    rows = [*zip(texts, ([label] for label in labels), strict=True)]
    rows += [(f"{texts[at]} {texts[at - 6]}", [labels[at], labels[at - 6]]) for at in range(15)]
    pd.DataFrame(rows, columns=["text", "labels"]).to_json(tmp_path / "s.jsonl", orient="records", lines=True)
    (found,) = fewstep.adapt(encoder, tmp_path / "s.jsonl").predict("refund invoice charge parcel courier late")
    assert found.prediction == ["billing", "delivery"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["['a b', \"it's\"]", "[]", "['x' 'a b']"], [("a b", "it's"), (), ("x", "a b")]),
        (["[3, 10]", "[3]"], [(3, 10), (3,)]),
        (["Paris, France", "Lyon, France", "[other]"], None),
    ],
)
def test_cells_that_hold_lists(labels, expected):
    assert written_sets(labels, None) == expected


def test_rows_of_zeros_and_ones_are_not_taken_for_labels():
    with pytest.raises(fewstep.FewstepError, match="rows of 0 and 1"):
        fewstep.adapt("vectors", CENTRES[:3], [[0, 1], [1, 0], [1, 1]])


def test_scores_are_scikit_learns_and_leave_out_the_models_own_examples():
    (x, y), (new, truth) = blobs(range(4), 6, noise=2), blobs(range(5), 40, 1, noise=2)
    model = fewstep.adapt("vectors", x, y)
    found, guesses = model.evaluate([*new, *x[:3]], [*truth, *y[:3]]), model.predict(new)
    chosen, stated = np.array([each.prediction for each in guesses]), np.array([each.probability for each in guesses])
    assert found.examples == 200 and found.low < found.mean == metrics.accuracy_score(truth, chosen) < found.high
    assert found.confusion == metrics.confusion_matrix(truth, chosen).tolist()
    precision, recall = metrics.precision_recall_fscore_support(truth, chosen, zero_division=0)[:2]
    assert [(each.precision or 0, each.recall) for each in found.classes] == list(zip(precision, recall, strict=True))
    gaps = pd.Series(stated - (chosen == truth)).groupby((10 * stated).astype(int).clip(max=9)).sum()
    assert found.calibration_error == pytest.approx(gaps.abs().sum() / 200, abs=1e-5)
    assert found.mistakes[0].probability == pytest.approx(stated[chosen != truth].max())
    assert "3 example(s) that the model was adapted to" in str(found) and "lacks 1 of these classes" in str(found)
    with pytest.raises(fewstep.FewstepError, match="adapted to all of these"):
        model.evaluate(x, y)


def test_the_page_shows_mistakes_as_text_and_replaces_no_other_file(encoder, fewstep_cli, tmp_path):
    fewstep.adapt(encoder, *sentences(5), tune=False).save(model := tmp_path / "m.fewstep")
    rows = [*zip(*sentences(3, seed=3), strict=True), ("<script>refund invoice charge</script>", "$login^{$")]
    data, page = write_table(tmp_path / "t.csv", [["text", "label"], *rows]), tmp_path / "page.html"
    status, out, _ = fewstep_cli("evaluate", model, "--data", data, "--out", page, "--json")
    assert status == 0 and json.loads(out)["metric"] == "accuracy" and 0.6 < json.loads(out)["mean"] <= 0.9
    assert "&lt;script&gt;refund" in page.read_text() and "<script" not in page.read_text()
    matrix = re.search(r'alt="Confusion matrix" src="[^,]*,([^"]*)', page.read_text())[1]
    assert b"delivery" in base64.b64decode(matrix)
    page.write_text("mine")
    assert fewstep_cli("evaluate", model, "--data", data, "--out", page)[0] == 1 and page.read_text() == "mine"


def test_the_page_shows_mistakes_as_pictures(published, fewstep_cli, tmp_path):
    fewstep.adapt(published("basic")[0], [scene(0), scene(1)], ["a1", "b1"], image_size=32).save(tmp_path / "m.fewstep")
    data = write_classes(tmp_path / "data", ["A1", "b1", "other"], 2)
    assert fewstep_cli("evaluate", tmp_path / "m.fewstep", "--data", data, "--out", tmp_path / "p.html")[0] == 0
    assert (tmp_path / "p.html").read_text().count("data:image/jpeg") >= 2


def test_many_classes_are_fitted_twice_and_tested_on_a_sample(monkeypatch):
    fits, real, random = [], balanced.discriminant, np.random.default_rng(0)
    monkeypatch.setattr(balanced, "discriminant", lambda *given: fits.append(1) or real(*given))
    y = np.arange(20_000) % 1000
    model = fewstep.adapt("vectors", random.normal(size=(1000, 64))[y] + random.normal(size=(len(y), 64)), y)
    assert len(fits) == 2 and model.summary["tested"] == 2000 and model.summary["mean"] > 0.95


def test_scikit_learns_own_checks():
    results = check_estimator(fewstep.FewShotClassifier(), on_skip=None)
    assert sum(each["status"] == "passed" for each in results) > 40


def test_the_estimator_in_a_pipeline_and_on_text(encoder):
    x, y = blobs(range(3), 6)
    assert cross_val_score(make_pipeline(StandardScaler(), fewstep.FewShotClassifier()), x, y, cv=2).mean() > 0.9
    assert cross_val_score(fewstep.FewShotClassifier(encoder, tune=False), *sentences(6), cv=2).mean() > 0.8


def test_partial_fit_takes_one_class_at_a_time():
    (x, y), estimator = blobs(range(3), 5), fewstep.FewShotClassifier()
    for label in range(3):
        estimator.partial_fit(x[y == label], y[y == label], classes=[0, 1, 2, 7])
    expected = fewstep.FewShotClassifier().fit(x, y).predict_proba(x)
    assert estimator.predict_proba(x) == pytest.approx(np.pad(expected, ((0, 0), (0, 1))), abs=1e-5)


def test_a_grown_model_does_not_score_what_its_run_was_trained_on(tmp_path):
    x, y = blobs(range(12), 6)
    sizes = {"ways": 2, "iterations": 2, "engine": "plain", "test_episodes": 2, "validation_episodes": 2}
    fewstep.train(data=list(zip(x, y.tolist(), strict=True)), method="maml", out=tmp_path, quiet=True, **sizes)
    trained = np.isin(y, list(map(int, json.loads((tmp_path / "split.json").read_text())["train"])))
    fewstep.adapt(tmp_path, *blobs([20, 21], 10, seed=1)).save(tmp_path / "m.fewstep")
    grown = fewstep.load(tmp_path / "m.fewstep").add(x[trained], y[trained])
    assert grown.summary["mean"] is None and not grown.summary["calibrated"]


def test_whole_numbers_count_as_the_models_own_only_if_all_come_again():
    x, y = np.random.default_rng(0).integers(9, size=(30, 10)), np.arange(30) % 2
    model = fewstep.adapt("vectors", x[:20], y[:20])
    assert model.evaluate(x, y).examples == 10 and model.evaluate(x[18:], y[18:]).examples == 12


def test_labels_that_join_a_models_classes_are_not_added_as_a_class():
    model = fewstep.adapt("vectors", CENTRES[:2], ["chair", "red"])
    with pytest.raises(fewstep.FewstepError, match="looks like several"):
        model.add(CENTRES[2:3], ["chair, red"])
    numbered = fewstep.adapt("vectors", CENTRES[:3], [[0], [0, 1], [1]])
    assert numbered.add(CENTRES[3:4], [[0, 1]]).add(CENTRES[4:5], [[3]]).classes == [0, 1, 3]
