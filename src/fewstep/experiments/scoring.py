"""A run's score on each test task, kept in its folder so that no command measures the same thing twice."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Sequence

from fewstep.data.episode import Episode
from fewstep.data.meta_dataset.mixture import Mixture
from fewstep.experiments.datasets import Data
from fewstep.experiments.methods import FINE_TUNERS
from fewstep.experiments.runs import SCORES, Run
from fewstep.learners.base import Learner
from fewstep.training.distributed.team import ALONE, Team
from fewstep.training.evaluation import TaskScores, score_heads, score_share, take_share
from fewstep.version import __version__

OWN = "own"


def test_tasks(data: Data, most: int | None = None, pixels: bool = False) -> "itertools.islice[Episode]":
    episodes = data.config.test_episodes
    return itertools.islice(data.tasks("test", pixels), min(episodes, most or episodes))


def test_scores(
    run: Run, learner: Learner, data: Data, ways_to_adapt: Sequence[str], team: Team = ALONE
) -> dict[str, TaskScores]:
    """Scores of the best checkpoint, which `learner` holds, under "own" or a fine-tuner's name."""
    key = team.from_leader(lambda: _key(run, data))
    kept = team.from_leader(lambda: _kept(run, key, learner.normalization))
    missing = [name for name in ways_to_adapt if name not in kept]
    if OWN in missing:
        share = take_share(team, data.tasks("test"), data.config.test_episodes)
        kept[OWN] = score_share(team, learner, share, run.config.test_steps)
    if tuners := [name for name in missing if name != OWN]:
        heads = [FINE_TUNERS[name]() for name in tuners]
        kept |= zip(tuners, score_heads(learner, test_tasks(data), heads), strict=True)
    if missing and team.leads:
        # As text, since JSON has no NaN.
        scores = {name: {"metric": each.metric, "values": list(map(repr, each.values))} for name, each in kept.items()}
        run.save_scores({"key": key, "scores": scores})
    return {name: kept[name] for name in ways_to_adapt}


def _kept(run: Run, key: str, normalization: str) -> dict[str, TaskScores]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # then they are measured again
        saved = json.loads((run.folder / SCORES).read_bytes())
        if saved["key"] == key:
            return {
                name: TaskScores(scores["metric"], [float(value) for value in scores["values"]], normalization)
                for name, scores in saved["scores"].items()
            }
    return {}


def _key(run: Run, data: Data) -> str:
    config, groups = data.config, data.groups
    classes = None if groups is None else [groups.fingerprints()[name] for name in groups.split["test"]]
    if classes and isinstance(groups, Mixture):  # whose fingerprints hold only each class's first image
        classes += [hashlib.sha256(groups.identities(name).tobytes()).hexdigest() for name in groups.split["test"]]
    tasks = (config.ways, config.shots, config.test_queries, config.test_episodes, classes)
    varying = (config.max_ways, config.max_support, config.max_queries, groups and groups.split["test"])
    own = (run.config.test_steps, run.config.normalization, run.config.head, run.config.inner_lr)
    weights = hashlib.sha256(run.checkpoint("best").read_bytes()).hexdigest()
    return hashlib.sha256(
        repr((__version__, weights, own, (tasks, varying) if config.varying else tasks)).encode()
    ).hexdigest()
