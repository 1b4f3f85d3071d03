"""The commands that make and use an adapted model: adapt, predict, evaluate and export."""

import argparse
import io
import json
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from fewstep.cli.arguments import settings
from fewstep.cli.predictions import Columns, summary_text, write_csv
from fewstep.cli.progress import counted, progress_bars
from fewstep.deploy.classifier import Classifier
from fewstep.deploy.loading import load
from fewstep.deploy.model import Model
from fewstep.deploy.overwriting import check_model_path
from fewstep.errors import FewstepError, check_count, option
from fewstep.experiments.adapt import adapt as adapt_model
from fewstep.experiments.resuming import check_report_path
from fewstep.files import write_whole
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.trainer import usable_device


def adapt(parsed: argparse.Namespace, console: Console) -> None:
    if parsed.out.resolve() == Path(parsed.support).resolve():
        raise FewstepError(f"{parsed.out} holds the examples. Choose another --out.")
    check_model_path(parsed.out, parsed.overwrite)
    names = ("method", "steps", "tune", "image_size", "text", "target", "separator", "classify", "device", "env")
    options = {name: getattr(parsed, name) for name in names}
    with progress_bars(console, "adapting"):
        model = adapt_model(parsed.source, parsed.support, **options)
    model.save(parsed.out, overwrite=parsed.overwrite)
    lines = [summary_text(model.summary), *([_kept_text(model)] if isinstance(model, Classifier) else [])]
    print(json.dumps(model.summary) if parsed.json else "\n".join([*lines, f"model: {parsed.out}"]))


def _kept_text(model: Classifier) -> str:
    kept = "the examples' features, not the examples," if model.format.needs_extractor else "the vectors,"
    return f"The file keeps {kept} so that more can be added."


class _PathAsTyped(str):
    """A path that keeps its spelling, and that a model of text does not take for a text."""

    def __fspath__(self) -> str:
        return self


def _inputs(model: Model, given: list[str]) -> Any:
    if given not in ([], ["-"]):
        return list(map(_PathAsTyped, given))
    if not model.format.reads_lines or sys.stdin is None or (not given and sys.stdin.isatty()):
        raise FewstepError("Give at least one INPUT. Only a model of text reads stdin. See `fewstep predict --help`.")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    return sys.stdin


def predict(parsed: argparse.Namespace, console: Console) -> None:
    model = load(parsed.model).to(usable_device(parsed.device))
    if model.classes is not None and not model.summary["calibrated"]:
        console.print(
            "The probabilities are not calibrated: the model was adapted to too few independent examples for that."
        )
    if parsed.top is not None:
        check_count(option("top"), parsed.top)
        if model.classes is None or (isinstance(model, Classifier) and model.label_sets):
            raise FewstepError(f"This model does not choose one class. Leave out {option('top')}.")
    options = {name: getattr(parsed, name) for name in ("interval", "reject", "keep")}
    found = model.iter_predictions(_inputs(model, parsed.inputs), **options)
    columns = Columns(
        parsed.probabilities, parsed.interval is not None, parsed.keep, parsed.reject is not None, parsed.top or 1
    )
    with counted(console, found, "predicting") as predictions:
        written, failed = write_csv(model, predictions, sys.stdout, columns, parsed.verbatim)
    if failed:
        raise FewstepError(f"{failed:,} input(s), named above, got no prediction. {written:,} were predicted.")


def evaluate(parsed: argparse.Namespace, console: Console) -> None:
    model, given = load(parsed.run), settings(parsed)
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
        raise FewstepError(f"A model is scored as it is, on examples that have their answers. {remedy}.")
    if parsed.out is not None:
        if not isinstance(model, Classifier) or parsed.out.suffix.lower() not in (".html", ".htm"):
            raise FewstepError(f"{option('out')} is for a classifier's page, whose name ends in .html.")
        check_report_path(parsed.out)
    with progress_bars(console, "evaluating"):
        found = model.to(usable_device(given.get("device", "cpu"))).evaluate(given["data"])
    print(json.dumps(finite_or_null(found.record()), default=str) if parsed.json else found)
    if parsed.out is not None:
        from fewstep.report.assessment_page import assessment_page  # it brings matplotlib

        about = {name: model.summary[name] for name in ("backbone", "method", "examples")}
        page = assessment_page(f"{parsed.run.name} on {Path(given['data']).name}", found, about)
        write_whole(parsed.out, page.encode(errors="replace"))
        (console.print if parsed.json else print)(f"report: {parsed.out}")


def export(parsed: argparse.Namespace, console: Console) -> None:
    with console.status("exporting"):
        load(parsed.model).export(
            parsed.out, interval=parsed.interval, familiarity=parsed.familiarity, overwrite=parsed.overwrite
        )
    print(f"exported: {parsed.out}")
