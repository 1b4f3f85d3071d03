"""The tasks that a finished run is tested on, from its own data or from other data."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewstep.data.groups import Groups
from fewstep.data.seen import Seen, with_seen_content
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, option
from fewstep.experiments.data import Data
from fewstep.experiments.leaks import find_overlap, has_record, leave_out, seen_by
from fewstep.experiments.resolve import IN_MEMORY
from fewstep.experiments.run import Run

log = logging.getLogger("fewstep")


def open_for_testing(run: Run, changes: Mapping[str, Any]) -> Run:
    """The run with `changes` to its settings, on the CPU unless they say otherwise."""
    folder, before = run.folder, run.config.inputs
    if before.reinforcement:
        raise FewstepError(f"{folder} is a policy, and has no features of classes. See its report, or evaluate it.")
    if for_policies := [option(name) for name in ("rollouts", "env") if name in changes]:
        raise FewstepError(f"{folder} is not a policy. Leave out {for_policies[0]}.")
    config = run.config.updated({"device": "cpu", **changes})
    inputs = config.inputs
    if inputs.varying and (inputs.shots, inputs.test_queries) != (before.shots, before.test_queries):
        raise FewstepError(
            f"{inputs.title}'s tasks differ in shots and queries. Use {option('max_support')} and "
            f"{option('max_queries')}."
        )
    if inputs.data == IN_MEMORY and inputs.in_memory is None:
        raise FewstepError(f"This run was trained on data in memory. Save it, and give its path with {option('data')}.")
    if inputs.data and inputs.in_memory is None and "data" not in changes and not Path(inputs.data).exists():
        raise FewstepError(f"This run's data is no longer at {inputs.data}. Say where it is with {option('data')}.")
    return dataclasses.replace(run, config=config)


def held_out_data(run: Run, split: Split) -> Data:
    """The data narrowed to what the run has not seen, whatever has been added or taken since."""
    inputs, layout = run.config.inputs, run.layout()
    if (groups := inputs.open_held_out(layout, split, run.split)) is None:
        return Data(run.config)
    recorded, present, seen = run.split(), groups.fingerprints(), seen_by(run)
    own = _is_own(groups, recorded, split, seen)
    data = Data(run.config, groups, layout, own=own)
    if not inputs.varying:
        _choose_groups(groups, recorded, split, own)
    found = find_overlap(data, split, seen)
    if not has_record(run) and {name: present[name] for name in groups.split[split]} == recorded[split]:
        return dataclasses.replace(data, kept_in={split: found})
    noun = "classes" if inputs.episode_ways else "tasks"
    if own and not recorded[split].items() <= present.items():
        log.warning("Some of the run's %s %s hold other %ss than when it was trained.", split, noun, inputs.noun)
    elif not own and not inputs.varying:
        text = "This is other data: using %d of its %s, and leaving out %d that the run has seen, by name or contents."
        log.warning(text, len(groups.split[split]) - len(found.groups), noun, len(found.groups))
    if own and not inputs.varying and (added := sorted(set(groups.rows).difference(*recorded.values()))):
        text = "Using the run's own %s %s, and leaving out %d added since, such as %r. Give those alone to score them."
        log.warning(text, split, noun, len(added), added[0])
    return leave_out(data, [found])


def _is_own(groups: Groups, recorded: Mapping[str, Mapping[str, str]], split: Split, seen: Sequence[Seen]) -> bool:
    """Whether the data has the run's held-out names, and most of the run's names still stand for the same examples."""
    present = groups.fingerprints()
    if not recorded[split].keys() <= present.keys():
        return False
    if 2 * len(recorded[split].items() & present.items()) > len(recorded[split]):
        return True
    trained = [name for name in recorded["train"] if name in present]
    return 2 * len(with_seen_content(groups, trained, seen)) > len(trained)


def _choose_groups(groups: Groups, recorded: Mapping[str, Mapping[str, str]], split: Split, own: bool) -> None:
    """The run's `own` split. Of other data, its test split if it has one, or else all of it.

    Settings are chosen on validation tasks, so those never take what may be new examples of the run's test groups.
    """
    if own:
        groups.split = {part: [name for name in recorded[part] if name in groups.rows] for part in SPLITS}
    elif not groups.split_is_given:
        names = groups.rows.keys()
        if split == "val" and recorded["val"].keys() <= names and (tested := names & recorded["test"].keys()):
            log.warning(
                "Keeping %d for the test, such as %r, since the run tests on those names.", len(tested), min(tested)
            )
            groups.split = {"train": [], "val": sorted(names - tested), "test": sorted(tested)}
        else:
            groups.split = {part: sorted(names) if part == split else [] for part in SPLITS}
