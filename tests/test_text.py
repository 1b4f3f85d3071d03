"""Text as a kind of input, with a tiny encoder that has random weights."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, read_csv, write_classes, write_table
from tiny_encoder import WINDOW, save_encoder, sentences
from torch.testing import assert_close

import fewstep
from fewstep.data.texts import Columns, read_labelled
from fewstep.progress import listening
from fewstep.training.support_tuning import Tuning

TEXTS, LABELS = sentences(7)
NEW, TRUTH = sentences(20, seed=1)
AWKWARD = ['he said "no", twice; then left', "line one\nline two", "parcel 📦 late", "счёт 发票 فاتورة", "NA", "=1+1"]


@pytest.fixture(scope="module")
def frozen(encoder):
    return fewstep.adapt(encoder, TEXTS, LABELS, tune=False)


@pytest.fixture(scope="module")
def saved(frozen, tmp_path_factory):
    frozen.save(path := tmp_path_factory.mktemp("model") / "text.fewstep")
    return path


def features(model, texts):
    return model.extractor(torch.from_numpy(model.format.stack(list(map(model.format.token_ids, texts)))))


def probabilities(model, texts=NEW):
    return np.array([each.probabilities for each in model.predict(texts)])


@pytest.mark.parametrize(
    ("pooling", "dense", "prompt"),
    [("mean_tokens", True, "help: "), ("cls_token", False, ""), ("max_tokens", False, ""), ("lasttoken", False, "")],
)
def test_features_are_the_encoders_own(pooling, dense, prompt, tmp_path):
    import transformers
    from safetensors.torch import load_file

    folder, texts = save_encoder(tmp_path, pooling, dense, prompt), ["refund", "my parcel is late again today"]
    model = fewstep.adapt(folder, texts, [0, 1], tune=False)
    tokenizer, bert = (each.from_pretrained(folder) for each in (transformers.AutoTokenizer, transformers.AutoModel))
    for text, found in zip(texts, features(model, texts), strict=True):
        states = bert(**tokenizer(prompt + text, return_tensors="pt")).last_hidden_state[0].detach()
        pooled = {"cls_token": states[0], "max_tokens": states.amax(0), "lasttoken": states[-1]}.get(
            pooling, states.mean(0)
        )
        if dense:
            layer = load_file(folder / "2_Dense" / "model.safetensors")
            pooled = (layer["linear.weight"] @ pooled + layer["linear.bias"]).tanh()
        assert_close(F.normalize(found, dim=0), F.normalize(pooled, dim=0))


def test_a_long_text_is_read_to_its_end(frozen):
    start = "please help " * WINDOW
    texts = [start + "refund invoice charge " * 20, start + "parcel courier late " * 20, "password reset"]
    found = frozen.predict(texts)
    assert [each.prediction for each in found] == ["billing", "delivery", "login"]
    assert probabilities(frozen, texts)[2] == pytest.approx(probabilities(frozen, texts[2:])[0], abs=1e-5)
    assert "limit is 100,000" in frozen.predict("a " * 60_000)[0].error


def test_each_fold_tunes_without_its_held_out_examples(encoder, monkeypatch):
    tuned, real = [], Tuning.tuned

    def spy(self, model, texts, *rest):
        tuned.append({each.numpy().tobytes() for each in texts})
        return real(Tuning(lr=3e-3), model, texts, *rest)  # random weights need larger steps

    monkeypatch.setattr(Tuning, "tuned", spy)
    reports = []

    class Listener:
        def __init__(self, what, total):
            reports.append([what, total, 0])

        def __enter__(self):
            return lambda amount, own=reports[-1]: own.__setitem__(2, own[2] + amount)

        def __exit__(self, *error):
            return False

    state = torch.get_rng_state()
    with listening(Listener), torch.inference_mode():
        model = fewstep.adapt(encoder, TEXTS, LABELS)
    assert torch.equal(state, torch.get_rng_state())
    assert model.summary["tuned"] and model.summary["tested"] == len(TEXTS) and len(tuned) == 6
    left_out = [tuned[-1] - each for each in tuned[:-1]]
    assert sum(map(len, left_out)) == len(set().union(*left_out)) == len(TEXTS)
    ((_, total, done),) = [each for each in reports if each[0] == "tuning"]
    assert done == pytest.approx(total)
    before = fewstep.adapt(encoder, TEXTS[::7], LABELS[::7], tune=False)
    y = torch.arange(3).repeat_interleave(7)
    spread = [fewstep.measures.r_fc(features(each, TEXTS), y) for each in (model, before)]
    assert spread[0] < 0.97 * spread[1]
    assert model.add(*sentences(4, seed=7)).familiarity.groups == 21 + 12
    grown = model.add(*sentences(5, ["repair"]))
    assert grown.classes == [*model.classes, "repair"] and grown.summary["mean"] is None
    assert grown.predict("broken screen cracked", reject=0.05)[0].familiarity > 0


def test_random_labels_get_an_estimate_near_chance_although_tuning_fits_them(encoder, monkeypatch):
    monkeypatch.setattr("fewstep.deploy.adapters.Tuning", lambda: Tuning(lr=1e-2))
    texts = sentences(40, ["billing"])[0]
    model = fewstep.adapt(encoder, texts, labels := [0, 1] * 20)
    assert np.mean([each.prediction == label for each, label in zip(model.predict(texts), labels, strict=True)]) > 0.8
    assert model.summary["mean"] < 0.7


def test_tuning_costs_in_line_with_the_examples():
    assert Tuning().work(10_000) == 10 * Tuning().work(1000) == 30_000


def test_class_names_count_only_where_they_fit(encoder):
    def uses(*names):
        model = fewstep.adapt(encoder, TEXTS, np.repeat(names, 7), tune=False)
        return any("class names" in note for note in model.summary["notes"])

    assert uses("invoice_refund", "parcelCourier", "password-reset")
    assert not uses("password-reset", "invoice_refund", "parcelCourier")


@pytest.mark.parametrize(
    "form", ["csv", "semicolons", "title", "utf-16", "jsonl", "json", "parquet", "folders", "frame", "named"]
)
def test_text_as_people_save_it_is_read_whole(form, tmp_path):
    rows, path, given = [[text, "ab"[at % 2] * 3] for at, text in enumerate(AWKWARD)], tmp_path / "s.csv", Columns()
    frame = pd.DataFrame(rows, columns=["Text", "Label"])
    if form in ("jsonl", "json"):
        frame.to_json(path := tmp_path / f"s.{form}", orient="records", lines=form == "jsonl")
    elif form == "parquet":
        frame.to_parquet(path := tmp_path / "s.parquet")
    elif form == "folders":
        for at, (text, label) in enumerate(rows):
            (tmp_path / label).mkdir(exist_ok=True)
            (tmp_path / label / f"{at}.txt").write_text(text + "\n", encoding="utf-8-sig")
        path = tmp_path
    elif form == "named":
        write_table(path, [["who", "said", "kind"], *(["me", *row] for row in rows)])
        given = Columns("said", "kind")
    else:
        header = [["Tickets of May"], []] * (form == "title") + [["Text", "Label"]]
        options = {"semicolons": {"delimiter": ";"}, "utf-16": {"encoding": "utf-16", "delimiter": "\t"}}
        write_table(path, [*header, *rows, []], **options.get(form, {}))
    found = read_labelled(frame if form == "frame" else path, None, given, Columns())
    assert sorted(map(list, zip(found.texts, found.labels, strict=True))) == sorted(rows)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["text", "label"], ["refund", "x1"], [" ", "x2"]], "row 2.*empty text"),
        ([["text", "label"], ["Refund", "x1"], ["late", "x2"], ["refund ", "x2"]], "two labels.*'x1'.*'x2'"),
        ([["my refund", "x1"], ["my parcel", "x2"]], "Which column"),
        ([["text", "label"], ["a/1.jpg", "x1"], ["a/2.jpg", "x2"]], "lists images"),
        ([["size", "label"], ["1.5", "x1"], ["2.5", "x2"]], "has numbers"),
        ([["text", "label"], ["refund", "0.31"], ["late", "0.77"]], "measurements"),
    ],
)
def test_a_bad_support_set_is_refused(rows, message, encoder, tmp_path):
    with pytest.raises(fewstep.FewstepError, match=message):
        fewstep.adapt(encoder, write_table(tmp_path / "s.csv", rows))


def test_the_wrong_kind_of_input_is_refused(frozen, encoder, published, tmp_path):
    photos, table = (
        write_classes(tmp_path / "photos", ["a1", "b1"], 2),
        write_table(tmp_path / "s.csv", [["text", "label"], *zip(TEXTS, LABELS, strict=True)]),
    )
    for call in (lambda: fewstep.adapt(encoder, photos), lambda: frozen.predict(photos)):
        with pytest.raises(fewstep.FewstepError, match="holds images, and this model reads text"):
            call()
    with pytest.raises(fewstep.FewstepError, match="not text that this model reads"):
        frozen.predict(photos / "a1" / "0.png")
    with pytest.raises(fewstep.FewstepError, match="no column of image paths"):
        fewstep.adapt(published("basic")[0], table)
    assert "this model reads text" in frozen.predict(np.zeros((2, 3)))[0].error


def test_a_string_is_never_opened_as_a_file(frozen, tmp_path):
    (path := tmp_path / "new.txt").write_text("refund\nparcel\n")
    assert len(frozen.predict(path)) == 2 and len(frozen.predict([str(path)])) == 1
    with pytest.raises(fewstep.FewstepError, match="a text or a file"):
        frozen.predict(str(path))


def test_predicting_from_lines_stdin_and_a_table(saved, frozen, fewstep_cli, tmp_path, monkeypatch):
    expected, lines = [each.prediction for each in frozen.predict(NEW)], "\n".join([NEW[0], "", *NEW[1:]])
    assert np.mean(np.array(expected) == TRUTH) > 0.9
    (tmp_path / "new.txt").write_text(lines)
    table = write_table(tmp_path / "new.csv", [["id", "text"], *enumerate(NEW)])
    for arguments in ([tmp_path / "new.txt"], ["-"], [], ["--top", 2, table, "--keep", "id"]):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        status, out, err = fewstep_cli("predict", saved, *arguments)
        assert status == 0, err
        assert [row["prediction"] for row in read_csv(out)] == expected
    assert read_csv(out)[5]["id"] == "5"
    status, out, err = fewstep_cli("predict", saved, write_table(table, [["id", "text"], [1, ""], [2, "refund"]]))
    assert status == 1 and "empty text" in err and len(read_csv(out)) == 1


def test_the_file_opens_alone_and_holds_no_text(encoder, frozen, tmp_path):
    copy = shutil.copytree(encoder, tmp_path / "copy")
    fewstep.adapt(copy, TEXTS, LABELS, tune=False).save(path := tmp_path / "m.fewstep")
    shutil.rmtree(copy)
    assert probabilities(fewstep.load(path)) == pytest.approx(probabilities(frozen), abs=1e-6)
    assert not any(text.encode() in path.read_bytes() for text in (*TEXTS, str(tmp_path)))


def test_growing_equals_adapting_at_once(saved, encoder):
    more, labels = sentences(4, ["repair", "login"], seed=2)
    grown, whole = fewstep.adapt(saved, more, labels), fewstep.adapt(encoder, TEXTS + more, LABELS + labels, tune=False)
    assert probabilities(grown) == pytest.approx(probabilities(whole), abs=1e-4)
    with pytest.raises(fewstep.FewstepError, match="the model has it as 'billing'"):
        grown.add([TEXTS[0].upper()], ["login"])


def test_a_models_own_code_is_never_run(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "own")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Model"}}
    for change, message in (
        ({"model_type": "own"}, "never run"),
        ({"num_hidden_layers": 3}, "lacks the weight"),
        ({"hidden_size": 2**16}, "too few weights"),
    ):
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(fewstep.FewstepError, match=message):
            fewstep.adapt(folder, TEXTS, LABELS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_exports_take_any_length_and_carry_the_familiarity(suffix, frozen, tmp_path):
    import onnxruntime
    from tokenizers import Tokenizer

    frozen.export(path := tmp_path / f"m{suffix}", familiarity=True)
    if suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        about, run = session.get_modelmeta().custom_metadata_map, lambda ids: session.run(None, {"input": ids})
    else:
        module = torch.export.load(path, extra_files=(about := {"tokenizer": ""})).module()
        run = lambda ids: module(torch.from_numpy(ids))  # noqa: E731
    for text in ("refund", " ".join(NEW[:9])):
        encoding, (own,) = Tokenizer.from_str(about["tokenizer"]).encode(text), frozen.predict(text)
        shares, familiarity = run(np.array([[each.ids for each in (encoding, *encoding.overflowing)]]))
        assert [*shares[0].tolist(), float(familiarity[0])] == pytest.approx(
            [*own.probabilities, own.familiarity], abs=1e-3
        )


@pytest.fixture(scope="module")
def many_classes(tmp_path_factory):
    topics = [" ".join(f"{first}{second}" for second in "abcde") for first in "abcdefghijkl"]
    rows = [["text", "label"], *zip(*sentences(8, topics), strict=True)]
    return write_table(tmp_path_factory.mktemp("texts") / "many.csv", rows)


_TASKS = ["--ways", 2, "--shots", 2, "--queries", 2, "--test-queries", 2, *TINY]


@pytest.mark.parametrize("method", ["protonet", "svm", "gap", "classical-fc", "classical-hv"])
def test_training_evaluating_diagnosing_and_adapting(method, many_classes, encoder, fewstep_cli, as_json, tmp_path):
    run = tmp_path / "run"
    status, _, err = fewstep_cli(
        "train", "--data", many_classes, "--backbone", encoder, "--method", method, "--blocks", 1, "--out", run, *_TASKS
    )
    assert status == 0 and "recipe text" in err, err
    assert as_json("evaluate", run, "--fine-tuner", "ridge")["mean"] > 0.6
    changed = fewstep.load_learner(run).model.body.state_dict()
    start = fewstep.adapt(encoder, TEXTS[::7], LABELS[::7], tune=False).extractor.body.state_dict()
    assert {name.split(".")[3] for name in start if not torch.equal(start[name], changed[name])} == {"1"}
    if method in ("gap", "classical-fc"):
        assert as_json("diagnose", run, "--episodes", 2)
        fewstep.adapt(run, TEXTS[::3], LABELS[::3]).save(tmp_path / "m.fewstep")
        assert fewstep.load(tmp_path / "m.fewstep").predict("refund invoice charge")[0].prediction == "billing"


def test_comparing_on_frozen_features_and_leaving_out_what_was_trained_on(many_classes, encoder, as_json, tmp_path):
    settings = ["--data", many_classes, "--backbone", encoder, "--blocks", 0, "--out", tmp_path, *_TASKS]
    assert len(as_json("compare", "--methods", "ridge", "protonet", "--seeds", 0, *settings)["methods"]) == 2
    model = fewstep.adapt(tmp_path / "ridge-seed0", Path(many_classes), tune=False)
    trained = len(json.loads((tmp_path / "ridge-seed0" / "split.json").read_text())["train"])
    assert model.summary["mean"] is None and f"trained on {8 * trained} of" in model.summary["no_estimate"]


def test_near_copies_of_a_models_texts_are_no_new_evidence(encoder):
    texts, labels = sentences(20, ["billing"])[0], [0, 1] * 10
    model, copies = fewstep.adapt(encoder, texts, labels, tune=False), [f"{text}." for text in texts]
    assert model.add(copies, labels).summary["groups"] == 20
    assert model.evaluate([*copies, "refund", "late"], [*labels, 0, 1]).examples == 2


def test_quotes_in_a_file_of_tabs_lose_nothing(tmp_path):
    (path := tmp_path / "s.tsv").write_text('text\tlabel\n"Great" he said\tgood\nscreen 5"\tbad\n')
    assert read_labelled(path, None, Columns(), Columns()).texts == ['"Great" he said', 'screen 5"']
    path.write_text('text\tlabel\n"refund me\tbilling\nparcel\tdelivery\nscreen 5"\tlogin\n')
    with pytest.raises(fewstep.FewstepError, match="unclosed quote"):
        read_labelled(path, None, Columns(), Columns())


def test_columns_that_are_no_texts_are_not_classified(frozen):
    for column, message in (({"text": [[0.5, 1.5]]}, "has lists"), ({"customer": ["Ann"]}, "Which column")):
        with pytest.raises(fewstep.FewstepError, match=message):
            frozen.predict(pd.DataFrame(column | {"label": ["billing"]}))


def test_lists_in_a_column_keep_their_labels(encoder):
    odd = "a\u200cb\\'\""
    frame = pd.DataFrame({"text": TEXTS[:3], "label": ["billing", ["billing", odd], {"login"}]})
    assert fewstep.adapt(encoder, frame, tune=False).classes == [odd, "billing", "login"]
