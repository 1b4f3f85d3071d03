"""What each command does with its arguments, and what it prints."""

import argparse
import contextlib
import errno
import functools
import json
import sys
from collections.abc import Sequence

from rich.console import Console

from fewstep.cli import deploy_commands
from fewstep.cli.arguments import parse, settings
from fewstep.cli.main import BROKEN_PIPE
from fewstep.cli.processes import cooperating, current_process_group
from fewstep.cli.progress import messages, watch_training
from fewstep.cli.streams import checked_stdout
from fewstep.cli.tables import aligned, comparison_text, diagnosis_text, result_text
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import FewstepError, command_line
from fewstep.experiments.memory import is_out_of_memory, out_of_memory_text
from fewstep.experiments.procedure import TestOptions, procedure_for
from fewstep.experiments.recipes import RECIPES
from fewstep.experiments.resolve import configure, resolve
from fewstep.experiments.resuming import earlier_config
from fewstep.experiments.run import REPORT, open_run
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.distributed.process_group import LostProcessError


def run(arguments: Sequence[str] | None) -> int:
    """Run a command, report what goes wrong, and return the exit status."""
    with messages() as console, contextlib.ExitStack() as until_reported:
        try:
            processes = until_reported.enter_context(cooperating(console))
            with checked_stdout(), processes.synchronized():
                parsed = parse(arguments)
                until_reported.enter_context(command_line(parsed.flags))
                _check_can_run(parsed.command, processes.size)
                keep_freed_memory()
                _COMMANDS[parsed.command](parsed, console)
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            return BROKEN_PIPE
        except Exception as error:
            if (text := _explanation(error)) is None:
                raise
            if isinstance(error, LostProcessError):
                console.quiet = False  # the process that prints may be the one that is lost
            console.print(f"Error: {text}", style="red")
            return 1
    return 0


def _check_can_run(command: str, process_count: int) -> None:
    if process_count > 1 and command not in ("train", "evaluate"):
        raise FewstepError(f"Only train and evaluate share out work. Run {command} without torchrun.")
    if sys.stdout is None and command in ("evaluate", "predict", "recipes"):
        raise FewstepError(f"The results of {command} go to stdout, which is closed. Send it to a file or a pipe.")


def _explanation(error: Exception) -> str | None:
    """None for a fault of fewstep's own, whose traceback is needed."""
    if isinstance(error, FewstepError | LostProcessError):
        return str(error)
    if is_out_of_memory(error):
        return out_of_memory_text()
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Check the path and its permissions"
        return f"{where}{error.strerror or error}. {remedy}."
    return None


def _train(parsed: argparse.Namespace, console: Console) -> None:
    from fewstep.report.table_sections import baselines_table  # it brings matplotlib, which most commands do without

    earlier = None if parsed.estimate else current_process_group().from_main(lambda: earlier_config(parsed.out))
    config = configure(parsed.recipe, settings(parsed), earlier)
    procedure = procedure_for(config)
    if parsed.estimate:
        with console.status("timing a few iterations"):
            seconds = procedure.estimate_seconds(config)
        print(_estimate_text(seconds))
        return
    published = (recipe := RECIPES.get(str(parsed.recipe).lower())) and recipe.published
    on_estimate = (lambda seconds: console.print(_estimate_text(seconds))) if published else None
    with watch_training(console, config, parsed.out) as on_step:
        result = procedure.train(config, parsed.out, on_step, current_process_group(), on_estimate)
    text = result_text(result)
    print(f"{text.rstrip()}\n" if result.baselines else text)
    if result.baselines:
        print(aligned(baselines_table(result.score, result.baselines)) + "\n")
    print(f"report: {parsed.out / REPORT}")


def _estimate_text(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    word, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"Estimated time: {seconds / size:,.{1 if seconds < 10 * size else 0}f} {word} on this machine."


def _evaluate(parsed: argparse.Namespace, console: Console) -> None:
    if parsed.run.is_file() or (parsed.run.suffix == ".fewstep" and not parsed.run.exists()):
        deploy_commands.evaluate(parsed, console)
        return
    if parsed.out is not None:
        raise FewstepError("A run has its own report.html. Leave out --out, which is for an adapted classifier.")
    options = TestOptions(
        settings(parsed), parsed.split, parsed.checkpoint, parsed.fine_tuner, parsed.without_preconditioner
    )
    with console.status("evaluating"):
        run = open_run(parsed.run).with_rule(parsed.rule)
        result = procedure_for(run.config).evaluate(run, options, current_process_group())
    print(json.dumps(result.record()) if parsed.json else result_text(result))


def _diagnose(parsed: argparse.Namespace, console: Console) -> None:
    from fewstep.experiments.diagnose import diagnose

    runs = [run for run in (parsed.run, parsed.other) if run]
    with console.status("diagnosing"):
        found = diagnose(runs, settings(parsed), parsed.out, parsed.cost, parsed.rules or ())
    text = diagnosis_text(found.diagnoses, found.cka, found.conditions)
    print(json.dumps(finite_or_null(found.record())) if parsed.json else f"{text}\n\nreport: {found.report}")


def _compare(parsed: argparse.Namespace, console: Console) -> None:
    from fewstep.experiments.compare import compare, plan

    planned = plan(parsed.recipe, settings(parsed), parsed.methods, parsed.seeds or [0, 1, 2], parsed.out)
    comparison = compare(planned, parsed.out, parsed.fine_tuner, functools.partial(watch_training, console))
    text = f"{comparison_text(comparison)}\nreport: {parsed.out / REPORT}"
    print(json.dumps(finite_or_null(comparison.record())) if parsed.json else text)


def _recipes(parsed: argparse.Namespace, console: Console) -> None:
    if parsed.recipe is None and not settings(parsed):
        width = max(map(len, RECIPES))
        for name, recipe in RECIPES.items():
            print(f"{name:{width}}  {recipe.summary}")
        return
    if str(parsed.recipe).lower() in RECIPES:
        print(f'recipe = "{parsed.recipe.lower()}"')
    for name, value in resolve(parsed.recipe, settings(parsed)).values.items():
        print(f"{name} = {json.dumps(value, ensure_ascii=False)}")  # these values are spelt alike in JSON and TOML


_COMMANDS = {
    "train": _train,
    "evaluate": _evaluate,
    "diagnose": _diagnose,
    "compare": _compare,
    "adapt": deploy_commands.adapt,
    "predict": deploy_commands.predict,
    "export": deploy_commands.export,
    "recipes": _recipes,
}
