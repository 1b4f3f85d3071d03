"""The commands and their flags. Those of `train` come from the configuration's fields."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from fewstep.cli.catalogue import ADAPT_HEADS, DATASETS, FIELDS, FINE_TUNERS, GROUPS, METHODS
from fewstep.errors import FewstepError, check_choice, command_line, did_you_mean, option
from fewstep.settings import checked, normal_spelling
from fewstep.version import __version__

# The flags of `evaluate` that change a field of the run's configuration: (field, help).
_TEST_FLAGS = {
    "--data": ("data", "where the run's data is now, or other data"),
    "--shots": ("shots", "examples to adapt to: of each class, sinusoid or task"),
    "--queries": ("test_queries", "examples to predict, counted as --shots is"),
    "--steps": ("test_steps", "adaptation steps, 0 included"),
    "--episodes": ("test_episodes", "how many tasks"),
    "--test-sources": ("test_sources", "meta-dataset: the sources to test on, beside those that trained"),
    "--max-ways": ("max_ways", "meta-dataset: the most classes in a task"),
    "--max-support": ("max_support", "meta-dataset: the most support examples in a task"),
    "--max-queries": ("max_queries", "meta-dataset: the most query examples per class"),
    "--rollouts": ("rollouts", "a policy's episodes per task and adaptation step"),
    "--env": ("env", "a policy's environment, if it is your own: FILE.py:NAME or MODULE:NAME"),
    "--normalization": ("normalization", "where BatchNorm takes its statistics from"),
    "--class-probabilities": ("class_probabilities", "a classical run's head also sees its classes' probabilities"),
    "--device": ("device", "such as cpu (the default) or cuda"),
}

_FIRST_TITLE = "What most runs need"
_COMMON = ("data", "target", "task", "time", "ways", "shots", "method", "backbone", "iterations", "seed", "device")
_METHOD_LIST = f"Methods: {', '.join(METHODS)}. Values of --dataset: {', '.join(DATASETS)}."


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
        usage="fewstep train [RECIPE] [--data PATH] [--out RUN] [--SETTING VALUE ...]",
        description="Meta-train a model, test it, and write a report. A recipe gives every setting a default, and "
        "without one the data chooses it. `fewstep recipes NAME` shows those defaults.",
        epilog=_METHOD_LIST,
    )
    _add_recipe(train)
    first = train.add_argument_group(_FIRST_TITLE)
    first.add_argument("--out", type=Path, default=Path("run"), metavar="RUN", help="the folder to train or resume in")
    _add_settings(train, first, without=())
    first.add_argument("--estimate", action="store_true", help="print how long it would take, and stop")

    evaluate = commands.add_parser(
        "evaluate",
        help="score a run on held-out tasks, or an adapted model on labelled examples",
        description="Score a run, with its own settings by default. Or score a model on the examples of --data.",
    )
    evaluate.add_argument("run", type=Path, metavar="RUN|MODEL", help="made by `fewstep train` or `fewstep adapt`")
    for spelling, (name, text) in _TEST_FLAGS.items():
        _add_field(evaluate, list(dict.fromkeys([spelling, flag(name)])), name, text)
    evaluate.add_argument("--split", choices=("test", "val"), default="test", help="tune on val, report on test")
    evaluate.add_argument("--checkpoint", choices=("best", "latest"), default="best", help="default: best")
    evaluate.add_argument("--without-preconditioner", action="store_true", help="adapt by plain gradient steps")
    evaluate.add_argument("--out", type=Path, metavar="FILE.html", help="for a classifier: a page of its mistakes")

    diagnose = commands.add_parser(
        "diagnose",
        help="measure a run's features, or two runs' side by side",
        description="Measure clustering, the one-shot theorem, fine-tuners and weight travel on held-out classes.",
    )
    diagnose.add_argument("run", type=Path, metavar="RUN", help="a folder made by `fewstep train`")
    diagnose.add_argument("other", type=Path, nargs="?", metavar="OTHER", help="a second run, to set beside it")
    for spelling in ("--data", "--shots", "--queries", "--episodes", "--device"):
        name, text = _TEST_FLAGS[spelling]
        _add_field(diagnose, list(dict.fromkeys([spelling, flag(name)])), name, text)
    diagnose.add_argument("--out", type=Path, metavar="FILE.html", help="the report; by default RUN's own")

    diagnose.add_argument(
        "--cost", action="store_true", help="also time MAML, GAP and Approximate GAP on RUN's settings"
    )

    compare = commands.add_parser(
        "compare",
        help="train several methods and seeds, and test their differences",
        usage="fewstep compare [RECIPE] --methods A B ... [--seeds S ...] [--out FOLDER] [--SETTING VALUE ...]",
        description="Train methods × seeds and score them on the same test tasks. A setting applies to every method.",
        epilog=_METHOD_LIST,
    )
    _add_recipe(compare)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    first = compare.add_argument_group(_FIRST_TITLE)
    first.add_argument("--methods", required=True, metavar="NAME", help=FIELDS["method"].metadata["help"], **many)
    first.add_argument("--seeds", type=int, metavar="S", help="default: 0 1 2", **many)
    first.add_argument("--out", type=Path, default=Path("comparison"), metavar="FOLDER", help="holds all the runs")
    _add_settings(compare, first, without=("method", "seed"))

    own_rule: dict[str, Any] = {"metavar": "FILE.py:CLASS", "help": "your own rule again, if the run has one"}
    evaluate.add_argument("--method", dest="rule", **own_rule)
    diagnose.add_argument("--method", dest="rules", action="append", **own_rule)
    for command in (evaluate, compare):
        text = "fit this head to the run's features, in place of its method's adaptation"
        command.add_argument("--fine-tuner", metavar="|".join(FINE_TUNERS), help=text)
    for command in (evaluate, diagnose, compare):
        command.add_argument("--json", action="store_true", help="print one JSON object")

    _add_shipping(commands)
    recipes = commands.add_parser("recipes", help="list the recipes, or print one as TOML")
    recipes.add_argument("recipe", nargs="?", metavar="RECIPE")
    _add_field(recipes, ["--method"], "method", "print it with this method's defaults")

    parsed, unknown = parser.parse_known_args(arguments)
    command = commands.choices[parsed.command]
    while parsed.command == "predict" and unknown and not re.match("-.", unknown[0]):  # inputs that follow a flag
        parsed.inputs.append(unknown.pop(0))
    if unknown:
        hint = did_you_mean(unknown[0].partition("=")[0], command._option_string_actions)  # noqa: SLF001
        raise FewstepError(f"Unknown argument {unknown[0]!r}.{hint} See `{command.prog} --help`.")
    parsed.flags = _spellings(command, sys.argv[1:] if arguments is None else arguments)
    if parsed.command == "compare":
        parsed.flags |= {"method": "--methods", "seed": "--seeds"}
    with command_line(parsed.flags):
        _check_values(parsed)
    return parsed


def _check_values(parsed: argparse.Namespace) -> None:
    """Refuse a value that no run could have, before anything slow is imported."""
    if parsed.command not in ("train", "compare"):
        return
    for name, value in settings(parsed).items():
        checked(FIELDS[name], value)
    for name in getattr(parsed, "methods", None) or [getattr(parsed, "method", METHODS[0])]:
        if ":" not in name and not name.lower().endswith(".py"):
            check_choice(option("method"), normal_spelling(name), METHODS)


def _spellings(command: argparse.ArgumentParser, arguments: Sequence[str]) -> dict[str, str]:
    """Each setting's flag, for messages. Of two names for one value, it is the one that the user typed."""
    typed = {argument.partition("=")[0] for argument in arguments}
    return {
        action.dest: next((name for name in names if name in typed and action.nargs != 0), names[0])
        for action in command._actions  # noqa: SLF001
        if (names := action.option_strings)
    }


def settings(parsed: argparse.Namespace) -> dict[str, Any]:
    """The configuration's fields that were given as flags."""
    return {name: value for name, value in vars(parsed).items() if name in FIELDS}


def _add_shipping(commands: Any) -> None:
    adapt = commands.add_parser(
        "adapt",
        help="fit a run or a pretrained backbone to your labelled examples",
        description="Fit a model to labelled examples, estimate how good it is, and save it as one file.",
    )
    adapt.add_argument(
        "source",
        metavar="SOURCE",
        help="a run, a backbone such as facebook/dinov2-small, the word vectors, or a model to add examples to",
    )
    adapt.add_argument(
        "support",
        metavar="SUPPORT",
        help="class folders, a zip, a manifest, a table, JSON Lines or an .npz; for a policy, a task as JSON",
    )
    adapt._negative_number_matcher = re.compile(r"-\.?\d")  # the goal -0.3,0.2 is not a flag  # noqa: SLF001
    adapt.add_argument("--env", metavar="NAME", help=_TEST_FLAGS["--env"][1])
    adapt.add_argument("--out", type=Path, required=True, metavar="MODEL", help="the file to write")
    adapt.add_argument(
        "--method",
        metavar="|".join(ADAPT_HEADS),
        help="a head, or a run's own rule again; by default a run's method, or else auto",
    )
    adapt.add_argument("--steps", type=int, metavar="N", help="gradient steps; by default the run's --test-steps")
    adapt.add_argument(
        "--tune", action=argparse.BooleanOptionalAction, help="tune a pretrained backbone, as by default"
    )
    adapt.add_argument("--text", default="", metavar="COLUMN", help="the column of texts, if it is not the usual one")
    adapt.add_argument("--separator", metavar="MARK", help="what stands between an example's several labels")
    adapt.add_argument("--image-size", type=int, metavar="N", help="for a backbone; by default the model's own")
    adapt.add_argument(
        "--target", default="", metavar="COLUMN", help="the column of answers, if it is not the usual one"
    )
    adapt.add_argument(
        "--classify", action=argparse.BooleanOptionalAction, help="whether labels that are whole numbers are classes"
    )
    adapt.add_argument("--json", action="store_true", help="print one JSON object")

    predict = commands.add_parser(
        "predict",
        help="predict with an adapted model, as CSV",
        description="Write CSV to stdout. An input that gets no prediction is named, and makes the exit status 1.",
    )
    export = commands.add_parser(
        "export",
        help="write an adapted model as ONNX or torch.export",
        description="Write a file that runs without fewstep.",
    )
    for command in (predict, export):
        command.add_argument("model", type=Path, metavar="MODEL", help="a file made by `fewstep adapt`")
    predict.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="images, folders, zips, tables, arrays or lines of text; - for stdin"
    )
    predict.add_argument("--probabilities", action="store_true", help="add a column for each class")
    predict.add_argument("--top", type=int, metavar="K", help="give the K likeliest classes")
    predict.add_argument(
        "--reject", type=float, metavar="RATE", help="leave out strangers, and about this share of true members"
    )
    export.add_argument(
        "--familiarity", action=argparse.BooleanOptionalAction, help="add that output, as ONNX for text or vectors does"
    )
    predict.add_argument("--interval", type=float, metavar="P", help="add low and high, an interval such as 0.9")
    predict.add_argument(
        "--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="copy these columns of a table"
    )
    export.add_argument(
        "--interval", type=float, metavar="P", help="of the outputs low and high; in ONNX 0.9 by default"
    )
    predict.add_argument(
        "--verbatim", action="store_true", help="put no apostrophe before text that starts like a formula"
    )
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx|FILE.pt2", help="the file to write")
    for command in (adapt, predict):
        command.add_argument("--device", default="cpu", metavar="NAME", help="such as cpu (the default) or cuda")
    for command in (adapt, export):
        command.add_argument("--overwrite", action="store_true", help="replace an existing --out")


def _add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a recipe's name or a TOML file (default: sinusoid)"
    )


def _add_settings(parser: argparse.ArgumentParser, first: Any, without: Sequence[str]) -> None:
    """Add a flag for each setting: the common ones to the group `first`, and the rest under their owner's title."""
    remaining = [name for name in FIELDS if name not in without]
    sections = [(None, _COMMON), *GROUPS]
    for title, names in sections:
        group = first if title is None else parser.add_argument_group(title)
        for name in [name for name in names if name in remaining]:
            aliases = ["--episodes"] if name == "test_episodes" and without else []
            _add_field(group, [flag(name), *aliases], name, FIELDS[name].metadata["help"])
            remaining.remove(name)


def _add_field(parser: Any, options: list[str], name: str, text: str) -> None:
    kind: Any = FIELDS[name].type
    word = FIELDS[name].metadata["placeholder"]
    how: dict[str, Any]
    if kind is bool:
        how = {"action": argparse.BooleanOptionalAction}
    elif get_origin(kind) is tuple:
        how = {"nargs": "+", "action": "extend", "metavar": word}
    elif get_origin(kind) is Literal:
        how = {"metavar": "|".join(get_args(kind))}
    else:
        how = {"type": kind, "metavar": {int: "N", float: "X", str: word}[kind]}
    parser.add_argument(*options, dest=name, default=argparse.SUPPRESS, help=text, **how)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
