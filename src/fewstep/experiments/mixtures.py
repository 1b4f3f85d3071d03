"""From a configuration to Meta-Dataset's sources and tasks."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from fewstep.data.meta_dataset.finding import list_sources, read_source
from fewstep.data.meta_dataset.mixture import Mixture, source_of
from fewstep.data.meta_dataset.records import Records
from fewstep.data.meta_dataset.sampler import Sampler
from fewstep.data.meta_dataset.tasks import Augmentation, MixtureBatches, MixtureTasks
from fewstep.data.stream import Split, TaskStream
from fewstep.errors import FewstepError, check_choice
from fewstep.experiments.config import Config
from fewstep.experiments.methods import METHODS
from fewstep.resizing import Resize

log = logging.getLogger("fewstep")


def load_mixture(config: Config, resize: Resize | None) -> Mixture:
    """Whichever of the two lists of sources is not given takes all that the other leaves."""
    available = _available(config)
    for name in (*config.train_sources, *config.test_sources):
        check_choice("source", name, available)
    training = set(config.train_sources or available.keys() - config.test_sources)
    mixture = _mixture(config, available, training, config.test_sources or available, resize)
    if idle := [name for name in config.train_sources if name not in mixture.seen]:
        raise FewstepError(f"The source {idle[0]} has no training classes. Move it to --test-sources, or add classes.")
    return mixture


def held_out_mixture(config: Config, recorded: Mapping[str, Mapping[str, str]], resize: Resize | None) -> Mixture:
    """The sources that a run is tested on. `recorded` is the run's split."""
    available = _available(config)
    tested = [name for name in config.test_sources if name in available]
    training = available.keys() & map(source_of, recorded["train"])
    if (missing := [name for name in config.test_sources if name not in available]) and (tested or training):
        log.warning("Leaving out %s: %s has only %s.", ", ".join(missing), config.data, ", ".join(available))
    mixture = _mixture(config, available, training, tested or available, resize)
    present, trained = mixture.fingerprints(), set(recorded["train"].values())
    mixture.seen |= {source_of(name) for name, fingerprint in present.items() if fingerprint in trained}
    return mixture


def mixture_tasks(mixture: Mixture, config: Config, split: Split) -> TaskStream:
    sampler = Sampler(config.ways, config.max_ways, config.max_support, config.max_queries)
    if split != "train":
        return MixtureTasks(mixture, split, sampler, Augmentation(), 0)
    augment = Augmentation(config.noise, config.crop)
    if METHODS[config.method].family != "classical":
        return MixtureTasks(mixture, split, sampler, augment, config.seed)
    ways, shots = config.train_ways or config.ways, config.train_shots or config.shots
    return MixtureBatches(mixture, ways, shots, config.queries, augment, config.seed)


def _available(config: Config) -> dict[str, Path]:
    if not config.data:
        raise FewstepError(
            "This recipe needs sources. Give --data a folder with a folder for each: Meta-Dataset's records, or class "
            "folders."
        )
    return list_sources(Path(config.data))


def _mixture(
    config: Config, paths: Mapping[str, Path], training: Collection[str], tested: Collection[str], resize: Resize | None
) -> Mixture:
    size, channels = config.image_size, config.channels
    sources = {name: read_source(paths[name], size, channels, resize) for name in sorted({*training, *tested})}
    if any(isinstance(images, Records) for source in sources.values() for images in source.classes.values()):
        log.info("Records are identified once, to keep those that train out of the tests. On ImageNet that is slow.")
    return Mixture(sources, training, size, channels, config.split_seed, config.ways, resize)
