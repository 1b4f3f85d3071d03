"""The commands that make and use an adapted model: adapt, predict and export."""

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console

from fewstep.cli.predictions import summary_text, write_csv
from fewstep.deploy.loading import load
from fewstep.deploy.overwriting import check_model_path
from fewstep.errors import FewstepError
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
    written, failed = write_csv(
        model, model.iter_predictions(parsed.inputs), sys.stdout, parsed.probabilities, parsed.verbatim
    )
    if failed:
        raise FewstepError(f"{failed:,} input(s), named above, got no prediction. {written:,} were predicted.")


def export(parsed: argparse.Namespace, console: Console) -> None:
    with console.status("exporting"):
        load(parsed.model).export(parsed.out, overwrite=parsed.overwrite)
    print(f"exported: {parsed.out}")
