import doctest
import importlib
import inspect
import re
import subprocess
import sys
from functools import partial

import pytest
from helpers import ROOT

import fewstep
from fewstep import estimator, measures
from fewstep.cli.arguments import flag
from fewstep.experiments.config import FIELDS
from fewstep.experiments.methods import METHODS
from fewstep.experiments.recipes import RECIPES
from fewstep.heads import ridge
from fewstep.learners import head_learner, maml
from fewstep.rules import gap


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def test_version():
    assert python("-m", "fewstep", "--version") == f"fewstep {fewstep.__version__}\n"


def test_the_python_interface_loads_none_of_the_command_lines_libraries():
    """Only `train`, `compare` and `adapt` draw progress, and only the estimator needs scikit-learn."""
    names = ", ".join(
        name
        for name in fewstep.__all__
        if name not in ("train", "compare", "ComparisonResult", "adapt", "FewShotClassifier")
    )
    loaded = python("-c", f"import sys, fewstep.testing; from fewstep import {names}; print(*sys.modules)").split()
    assert {
        "rich",
        "matplotlib",
        "jinja2",
        "pooch",
        "pytest",
        "gymnasium",
        "mujoco",
        "transformers",
        "sklearn",
    }.isdisjoint(loaded)


def test_the_names_that_load_late_are_those_that_type_checkers_see():
    source = (ROOT / "src" / "fewstep" / "__init__.py").read_text(encoding="utf-8")
    typed = re.findall(r"from (fewstep[\w.]*) import (\w+) as \2", source)
    assert sorted(name for _, name in typed) == fewstep.__all__
    for module, name in typed:
        assert inspect.unwrap(getattr(fewstep, name)) is inspect.unwrap(getattr(importlib.import_module(module), name))
    assert set(fewstep.__all__) <= set(dir(fewstep))
    assert not hasattr(fewstep, "Trainor")


@pytest.mark.parametrize("module", [maml, gap, head_learner, ridge, measures, estimator])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_python_runs(page, tmp_path, monkeypatch):
    """As written, but for three plain iterations of each fit."""
    fit = fewstep.Trainer.fit

    def short_fit(self, iterations, **options):
        return fit(self, 3, **options | {"validation_episodes": 2})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fewstep.Trainer, "fit", short_fit)
    monkeypatch.setitem(fewstep.Trainer.__init__.__kwdefaults__, "engine", "plain")
    small = {"iterations": 3, "engine": "plain", "test_episodes": 3, "validation_episodes": 2}
    for name in ("train", "compare"):
        monkeypatch.setattr(
            fewstep,
            name,
            partial(lambda call, *given, **options: call(*given, **options | small), getattr(fewstep, name)),
        )
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)), names)
    assert names["predictions"].isfinite().all()


def test_the_manual_shows_the_tested_preconditioner():
    example = (ROOT / "examples" / "row_scale.py").read_text(encoding="utf-8")
    shown = re.search(r"class RowScale.*?\* gradient\n", example, re.DOTALL).group()
    assert shown in (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


def test_the_manual_lists_every_flag_recipe_and_public_name():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    names = [*map(flag, FIELDS), *RECIPES, *fewstep.__all__, *fewstep.data.__all__, *fewstep.models.__all__]
    names += [*fewstep.heads.__all__, *measures.__all__, *(f"rl.{name}" for name in fewstep.rl.__all__), *METHODS]
    assert [name for name in names if name not in manual] == []
