"""The commands that make and use an adapted model: adapt, predict and export."""

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console

from fewstep.cli.arguments import settings
from fewstep.cli.predictions import Columns, summary_text, write_csv
from fewstep.deploy.grouped import GroupedModel
from fewstep.deploy.loading import load
from fewstep.deploy.overwriting import check_model_path
from fewstep.errors import FewstepError, option
from fewstep.experiments.adapt import adapt as adapt_model
from fewstep.training.trainer import usable_device


def adapt(parsed: argparse.Namespace, console: Console) -> None:
    if parsed.out.resolve() == Path(parsed.support).resolve():
        raise FewstepError(f"{parsed.out} holds the examples. Choose another --out.")
    check_model_path(parsed.out, parsed.overwrite)
    names = ("method", "steps", "image_size", "target", "classify", "device", "env")
    options = {name: getattr(parsed, name) for name in names}
    with console.status("adapting"):
        model = adapt_model(parsed.source, parsed.support, **options)
    model.save(parsed.out, overwrite=parsed.overwrite)
    print(json.dumps(model.summary) if parsed.json else f"{summary_text(model.summary)}\nmodel: {parsed.out}")


def predict(parsed: argparse.Namespace, console: Console) -> None:
    model = load(parsed.model).to(usable_device(parsed.device))
    if model.classes is not None and not model.summary["calibrated"]:
        console.print(
            "The probabilities are not calibrated: the model was adapted to too few independent examples for that."
        )
    found = model.iter_predictions(parsed.inputs, interval=parsed.interval, keep=parsed.keep)
    columns = Columns(parsed.probabilities, parsed.interval is not None, parsed.keep)
    written, failed = write_csv(model, found, sys.stdout, columns, parsed.verbatim)
    if failed:
        raise FewstepError(f"{failed:,} input(s), named above, got no prediction. {written:,} were predicted.")


def evaluate(parsed: argparse.Namespace, console: Console) -> None:
    model, given = load(parsed.run), settings(parsed)
    if not isinstance(model, GroupedModel):
        raise FewstepError(f"{parsed.run} is not a model of a table's method gp. Give such a model, or a run's folder.")
    defaults = {
        "split": "test",
        "checkpoint": "best",
        "without_preconditioner": False,
        "rule": None,
        "fine_tuner": None,
    }
    unused = [
        *given.keys() - {"data", "device"},
        *(name for name in defaults if getattr(parsed, name) != defaults[name]),
    ]
    if unused or "data" not in given:
        remedy = f"Leave out {option(unused[0])}" if unused else f"Give them with {option('data')}"
        raise FewstepError(f"A model is scored as it is, on rows that have their answers. {remedy}.")
    errors = model.evaluate(given["data"])
    print(json.dumps(errors.record()) if parsed.json else errors)


def export(parsed: argparse.Namespace, console: Console) -> None:
    with console.status("exporting"):
        load(parsed.model).export(parsed.out, interval=parsed.interval, overwrite=parsed.overwrite)
    print(f"exported: {parsed.out}")
