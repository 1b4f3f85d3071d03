"""The commands and their flags. Those of `train` come from the configuration's fields."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from fewstep.errors import FewstepError, did_you_mean
from fewstep.version import __version__
from fewstep.workflows.config import FIELDS, flag
from fewstep.workflows.methods import FINE_TUNERS

# The flags of `evaluate` that change a field of the run's configuration: (field, help).
_TEST_FLAGS = {
    "--data": ("data", "where the run's images are now, or other images"),
    "--shots": ("shots", "support examples per class, or per wave"),
    "--queries": ("test_queries", "query examples per class, or per wave"),
    "--steps": ("test_steps", "adaptation steps, 0 included"),
    "--episodes": ("test_episodes", "how many tasks"),
    "--normalization": ("normalization", "where BatchNorm takes its statistics from"),
    "--device": ("device", "such as cpu (the default) or cuda"),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise FewstepError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="fewstep", description="Few-shot meta-learning on PyTorch. Try: fewstep train --out run")
    parser.add_argument("--version", action="version", version=f"fewstep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="meta-train, test, and write a report",
        usage="fewstep train [RECIPE] [--out RUN] [--SETTING VALUE ...]",
        description="Meta-train, test, and write a report. `fewstep recipes NAME` shows a recipe's settings.",
    )
    _add_recipe(train)
    train.add_argument("--out", type=Path, default=Path("run"), metavar="RUN", help="the run folder; the same resumes")
    for name, field in FIELDS.items():
        _add_field(train, [flag(name)], name, field.metadata["help"])

    evaluate = commands.add_parser(
        "evaluate", help="score a run on held-out tasks", description="Score a run. Defaults are the run's own."
    )
    evaluate.add_argument("run", type=Path, metavar="RUN", help="a folder made by `fewstep train`")
    for option, (name, text) in _TEST_FLAGS.items():
        _add_field(evaluate, list(dict.fromkeys([option, flag(name)])), name, text)
    evaluate.add_argument("--split", choices=("test", "val"), default="test", help="tune on val, report on test")
    evaluate.add_argument("--checkpoint", choices=("best", "latest"), default="best", help="default: best")

    diagnose = commands.add_parser(
        "diagnose",
        help="measure a run's features, or two runs' side by side",
        description="Measure clustering, the one-shot theorem, fine-tuners and weight travel on held-out classes.",
    )
    diagnose.add_argument("run", type=Path, metavar="RUN", help="a folder made by `fewstep train`")
    diagnose.add_argument("other", type=Path, nargs="?", metavar="OTHER", help="a second run, to set beside it")
    for option in ("--data", "--shots", "--queries", "--episodes", "--device"):
        name, text = _TEST_FLAGS[option]
        _add_field(diagnose, list(dict.fromkeys([option, flag(name)])), name, text)
    diagnose.add_argument("--out", type=Path, metavar="FILE.html", help="the report; by default RUN's own")

    compare = commands.add_parser(
        "compare",
        help="train several methods and seeds, and test their differences",
        usage="fewstep compare [RECIPE] --methods A B ... [--seeds S ...] [--out FOLDER] [--SETTING VALUE ...]",
        description="Train methods × seeds and score them on the same test tasks. A setting applies to every method.",
    )
    _add_recipe(compare)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    compare.add_argument("--methods", required=True, metavar="NAME", help="as for `train --method`", **many)
    compare.add_argument("--seeds", type=int, metavar="S", help="default: 0 1 2", **many)
    compare.add_argument("--out", type=Path, default=Path("comparison"), metavar="FOLDER", help="the same resumes")
    for name, field in FIELDS.items():
        if name not in ("method", "seed"):
            _add_field(compare, [flag(name), *["--episodes"] * (name == "test_episodes")], name, field.metadata["help"])

    for command in (evaluate, compare):
        text = "fit this head to the run's features, in place of its own way to adapt"
        command.add_argument("--fine-tuner", metavar="|".join(FINE_TUNERS), help=text)
    for command in (evaluate, diagnose, compare):
        command.add_argument("--json", action="store_true", help="print one JSON object")

    recipes = commands.add_parser("recipes", help="list the recipes, or print one as TOML")
    recipes.add_argument("recipe", nargs="?", metavar="RECIPE")
    _add_field(recipes, ["--method"], "method", "print it with this method's defaults")

    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        command = commands.choices[parsed.command]
        hint = did_you_mean(unknown[0].partition("=")[0], command._option_string_actions)
        raise FewstepError(f"Unknown argument {unknown[0]!r}.{hint} See `{command.prog} --help`.")
    return parsed


def settings(parsed: argparse.Namespace) -> dict[str, Any]:
    """The configuration's fields that were given as flags."""
    return {name: value for name, value in vars(parsed).items() if name in FIELDS}


def _add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a recipe's name or a TOML file (default: sinusoid)"
    )


def _add_field(parser: argparse.ArgumentParser, options: list[str], name: str, text: str) -> None:
    kind: Any = FIELDS[name].type
    how: dict[str, Any]
    if kind is bool:
        how = {"action": argparse.BooleanOptionalAction}
    elif get_origin(kind) is tuple:
        how = {"nargs": "+", "action": "extend", "metavar": "PATTERN"}
    elif get_origin(kind) is Literal:
        how = {"metavar": "|".join(get_args(kind))}
    else:
        how = {"type": kind, "metavar": {int: "N", float: "X", str: "PATH" if name == "data" else "NAME"}[kind]}
    parser.add_argument(*options, dest=name, default=argparse.SUPPRESS, help=text, **how)
