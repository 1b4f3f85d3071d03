"""`fewstep adapt`, from a policy's run and one task."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from fewstep import rl
from fewstep.errors import FewstepError
from fewstep.experiments.reinforcement.tasks import OwnEnvironment, tasks_of_run
from fewstep.experiments.run import Run
from fewstep.learners.maml import MAML

MAX_TASK_BYTES = 1_000_000


def adapt_policy(run: Run, task: Any, steps: int | None, environment: OwnEnvironment) -> rl.Policy:
    steps = run.config.updated({} if steps is None else {"test_steps": steps}).learner.test_steps
    with tasks_of_run(run, environment) as tasks:
        learner = run.learner()[0]
        assert isinstance(learner, MAML)
        policy = rl.adapt(learner, tasks, _read(task) if isinstance(task, str | os.PathLike) else task, steps=steps)
    policy.summary["method"] = run.config.method.name
    return policy


def _read(given: str | os.PathLike[str]) -> Any:
    """A .json file, JSON, numbers as one would type them, or else the text itself."""
    text = os.fspath(given).strip()
    if text.lower().endswith(".json"):
        if Path(text).stat().st_size > MAX_TASK_BYTES:
            raise FewstepError(f"{text} is over {MAX_TASK_BYTES:,} bytes, too large for a task.")
        return _json(Path(text).read_bytes(), text)
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError):
        numbers = [float(word) for word in re.split(r"[\s,;]+", text.replace("−", "-").strip("()[] "))]
        return numbers if numbers[1:] else numbers[0]
    return _json(text, "The task") if text.startswith(("{", "[")) else text


def _json(contents: str | bytes, name: str) -> Any:
    try:
        return json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise FewstepError(f'{name} is not JSON: {error}. It reads like [0.3, -0.2] or {{"mass": 2}}.') from None
