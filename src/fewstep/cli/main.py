"""The `fewstep` command."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from rich.console import Console

from fewstep.cli.arguments import parse, settings
from fewstep.cli.progress import messages, training_bar
from fewstep.errors import FewstepError
from fewstep.workflows.evaluate import evaluate_run
from fewstep.workflows.recipes import RECIPES, resolve
from fewstep.workflows.runs import REPORT


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for a mistake, 130 for Ctrl-C."""
    with messages() as console:
        try:
            parsed = parse(arguments)
            {"train": _train, "evaluate": _evaluate, "recipes": _recipes}[parsed.command](parsed, console)
        except FewstepError as error:
            console.print(f"Error: {error}", style="red")
            return 1
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            console.print(f"Error: {where}{error.strerror or error}. Check the path and its permissions.", style="red")
            return 1
        except KeyboardInterrupt:
            return 130
    return 0


def _train(parsed: argparse.Namespace, console: Console) -> None:
    from fewstep.workflows.train import train  # it brings matplotlib, which the other commands can do without

    config = resolve(parsed.recipe, settings(parsed))
    console.print(f"Training {config.method} on {config.dataset} for {config.iterations:,} iterations, in {parsed.out}")
    try:
        with training_bar(console, config.iterations) as on_step:
            result = train(config, parsed.out, on_step)
    except KeyboardInterrupt:
        console.print("Stopped. The same command resumes from the latest checkpoint.")
        raise
    print(result)
    print(f"report: {parsed.out / REPORT}")


def _evaluate(parsed: argparse.Namespace, console: Console) -> None:
    with console.status("evaluating"):
        result = evaluate_run(parsed.run, settings(parsed), parsed.split, parsed.checkpoint)
    print(json.dumps(result.record()) if parsed.json else result)


def _recipes(parsed: argparse.Namespace, console: Console) -> None:
    if parsed.recipe is None:
        width = max(map(len, RECIPES))
        for name, recipe in RECIPES.items():
            print(f"{name:{width}}  {recipe.summary}")
        return
    for name, value in dataclasses.asdict(resolve(parsed.recipe, {})).items():
        print(f"{name} = {json.dumps(value, ensure_ascii=False)}")  # these values are spelt alike in JSON and TOML
