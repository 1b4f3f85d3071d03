"""Opening an adapted model's file."""

import os
from pathlib import Path

from fewstep.deploy.model import Model, rebuilt_model
from fewstep.deploy.policy import rebuilt_policy
from fewstep.errors import FewstepError, advice
from fewstep.training import checkpoints


def load(path: str | os.PathLike[str]) -> Model:
    """Open a file made by `fewstep adapt`, on the CPU. It needs no network and no extra, and runs no code from it."""
    path = Path(path)
    if not path.is_file():
        problem = "is a folder, not an adapted model" if path.is_dir() else "does not exist"
        how = advice("fewstep adapt RUN_OR_BACKBONE SUPPORT --out MODEL", "fewstep.adapt(source, examples).save(path)")
        raise FewstepError(f"{path} {problem}. Make one with: {how}")
    saved = checkpoints.load(path)
    if "model" not in saved.state:
        adapt = advice("fewstep adapt", "fewstep.adapt")
        raise FewstepError(f"{path} is a run's checkpoint, not an adapted model. Give its folder to `{adapt}`.")
    try:
        record = saved.state["model"]
        return (rebuilt_policy if "policy" in record else rebuilt_model)(record, saved.tensors["network"])
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise FewstepError(f"{path} is damaged ({str(error).strip()[:120]}). Restore a copy.") from error
