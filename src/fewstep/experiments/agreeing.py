"""Checking that every process of a job was given the same settings and the same data."""

import dataclasses
import hashlib

from fewstep.experiments.config import flag
from fewstep.experiments.datasets import Data
from fewstep.training.distributed.team import Team

_LOCAL = ("data", "device", "env")  # each machine has its own


def check_same_job(team: Team, data: Data) -> None:
    if team.size == 1:
        return
    settings = {flag(name): value for name, value in dataclasses.asdict(data.config).items() if name not in _LOCAL}
    team.check_same(settings, "Give the same command on every machine.")
    if data.groups is not None:
        contents = repr((sorted(data.groups.split.items()), sorted(data.groups.fingerprints().items())))
        digest = hashlib.sha256(contents.encode()).hexdigest()[:12]
        team.check_same({"the data's hash": digest}, "Give every machine the same data with --data.")
