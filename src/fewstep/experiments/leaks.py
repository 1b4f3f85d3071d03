"""A run's record of what it and the runs that it started from have seen, and its data without that."""

import dataclasses
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewstep.data.groups import Groups
from fewstep.data.seen import EARLIER, LeftOut, Seen, name_keys, overlap, synset_of
from fewstep.data.stream import Split
from fewstep.data.tables.column_identities import COLUMN
from fewstep.errors import FewstepError, option
from fewstep.experiments.data import Data, load_data
from fewstep.experiments.run import Run, open_run
from fewstep.files import cache_folder, remove, write_whole
from fewstep.training import checkpoints

log = logging.getLogger("fewstep")

SEEN = "seen.safetensors"

PRETRAINED_ON_IMAGENET = (
    "These classes are ImageNet's, which most published backbones were pretrained on. Unless {} was not, this is no "
    "score on unseen classes."
)


def has_record(run: Run) -> bool:
    """Whether the run has a record. One of format version 1 has none."""
    if run.recorded and not (run.folder / SEEN).exists():
        raise FewstepError(
            f"{run.folder / SEEN} is missing, and it keeps what the run has seen out of its tests. Restore a copy."
        )
    return (run.folder / SEEN).exists()


def write_record(run: Run, seen: Sequence[Seen]) -> Run:
    if not seen:
        remove(run.folder / SEEN)
        return run
    tensors = {
        "identities": {str(number): torch.from_numpy(part.identities) for number, part in enumerate(seen)},
        "columns": {str(number): torch.tensor(part.columns.view(np.uint8)) for number, part in enumerate(seen)},
    }
    write_whole(run.folder / SEEN, checkpoints.encode(tensors, {"parts": list(map(_header, seen))}))
    (run := dataclasses.replace(run, recorded=True)).save()
    return run


def distinct(seen: Iterable[Seen]) -> list[Seen]:
    """The records without repeats, which runs on the same data give."""
    by_content = {(json.dumps(_header(part)), part.identities.tobytes(), part.columns.tobytes()): part for part in seen}
    return list(by_content.values())


def seen_by(run: Run) -> list[Seen]:
    if not has_record(run):
        return [part for each in _lineage(run) for part in (seen_by if has_record(each) else _reconstructed)(each)]
    record = checkpoints.load(run.folder / SEEN)
    try:
        identities, columns = record.tensors["identities"], record.tensors["columns"]
        return [
            Seen(**header, identities=identities[str(at)].numpy(), columns=columns[str(at)].numpy().view(COLUMN))
            for at, header in enumerate(record.state["parts"])
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise FewstepError(f"{record.path} is damaged ({error}). Restore a copy.") from error


def find_overlap(data: Data, split: Split, seen: Sequence[Seen]) -> LeftOut:
    assert data.groups is not None
    return overlap(data.groups, split, seen, data.config.inputs.least_examples)


def leave_out(data: Data, found: Iterable[LeftOut]) -> Data:
    """A copy of the data without what was found. What remains must be enough for tasks."""
    for each in filter(None, found):
        assert data.groups is not None
        groups = data.groups.without(each.split, each.groups, each.examples)
        data = dataclasses.replace(data, groups=groups, left_out={**data.left_out, each.split: each})
        try:
            data.tasks(each.split)
        except FewstepError as error:
            remedy = f" If the run of {option('init')} had this data, give its {option('split_seed')}."
            raise FewstepError(
                f"{each} Too little remains. {error}{remedy if data.config.inputs.init else ''}"
            ) from None
    return data


def caveats_of(run: Run, data: Data, split: Split = "test") -> list[str]:
    """What a score on this split must say about the run, and about what it has seen."""
    said = list(run.caveats())
    if left_out := data.left_out.get(split):
        said.append(str(left_out))
    if run.config.inputs.pretrained and data.groups is not None and _is_imagenet(data.groups, split):
        said.append(PRETRAINED_ON_IMAGENET.format(Path(run.config.inputs.backbone).name))
    if kept := data.kept_in.get(split):
        said.append(
            f"A run of format version 1 keeps its tasks. This one has seen some of "
            f"them: {kept.listed()}. Train a new run for a score without those."
        )
    return said


def _header(part: Seen) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if name not in ("identities", "columns")}


def _is_imagenet(groups: Groups, split: Split) -> bool:
    return any(synset_of(name, groups.synsets) or "-imagenet/" in name for name in groups.split[split])


def _lineage(run: Run) -> list[Run]:
    """The run and those that it started from, as far as the first that has a record or is gone."""
    runs = [open_run(run.folder)]  # with the data that it was trained on, not that of this test
    while not has_record(runs[-1]) and (init := runs[-1].config.inputs.init):
        if Path(init).resolve() in [each.folder.resolve() for each in runs]:
            break
        try:
            runs.append(open_run(Path(init)))
        except FewstepError:
            break
    return runs


def _reconstructed(run: Run) -> list[Seen]:
    """A record for a run that has none, from its names and fingerprints, and from its data if that is still there."""
    if not run.config.inputs.noun:
        return []
    recorded, groups = run.split(), _training_data(run)
    parts = []
    for split in EARLIER["test"]:
        part = Seen(split, run.config.inputs.noun)
        if groups is not None:
            part = Seen.of(groups, split, [name for name in recorded[split] if name in groups.rows])
        keys = {*part.keys, *(key for name in recorded[split] for key in name_keys(name, {}))}
        parts.append(dataclasses.replace(part, keys=sorted(keys), fingerprints=list(recorded[split].values())))
    return parts


def _training_data(run: Run) -> Groups | None:
    """The run's data, if it can be read without a download."""
    downloaded = cache_folder() / ("omniglot" if run.config.inputs.dataset == "omniglot" else "cifar100")
    try:
        return load_data(run.config.updated({"data": run.config.inputs.data or str(downloaded)}), run.layout()).groups
    except (FewstepError, OSError):
        log.info("The data of %s cannot be read, so only its whole classes or tasks are recognised.", run.folder)
        return None
