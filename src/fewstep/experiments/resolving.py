"""From a recipe or a recipe file, a method and flags to one configuration."""

import contextlib
import dataclasses
import logging
import tomllib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from fewstep.data.benchmarks import cifar, finding, omniglot
from fewstep.data.images import manifest
from fewstep.data.meta_dataset.finding import has_records
from fewstep.data.tables.table_files import is_table
from fewstep.data.tables.table_set import holds_numbers
from fewstep.errors import FewstepError, check_choice
from fewstep.experiments import method_defaults
from fewstep.experiments.config import Config, Environment, flag, is_pretrained
from fewstep.experiments.datasets import roles_of
from fewstep.experiments.method_defaults import Settings
from fewstep.experiments.methods import METHODS
from fewstep.experiments.recipe import Recipe
from fewstep.experiments.recipes import CLASSES_AS_TASKS, PRETRAINED, RECIPES, SHARED_CLASSES
from fewstep.models.blueprint import BUILT_IN
from fewstep.models.hub import own_image_size

log = logging.getLogger("fewstep")

MAX_RECIPE_BYTES = 100_000


# The settings whose defaults differ between releases. The command that began a run must still resume it.
_REVISED_DEFAULTS = {"inner_loss", "standardize", "image_size"}


def resolve(recipe: str | None, flags: Mapping[str, Any], quiet: bool = False, earlier: Config | None = None) -> Config:
    """The configuration for a recipe's name or a TOML file, with the method's defaults and then the flags over it.

    `earlier` is that of a run to resume, which keeps the defaults that it began with.
    """
    from_file: dict[str, Any] = {}
    if recipe is not None and recipe.lower() not in RECIPES:
        path = Path(recipe)
        if path.is_dir() or path.suffix.lower() in (".csv", ".tsv", ".parquet", ".zip"):
            raise FewstepError(f"{recipe} is not a recipe. Data goes after --data, and a run's folder after --out.")
        if path.suffix or path.is_file():
            recipe, from_file = _read(path)
    if from_file.get("env") and "env" not in flags:
        raise FewstepError(f"A recipe file runs no code. Give its environment as a flag: --env {from_file['env']}")
    flags = _with_folder(flags, Path())
    changes = from_file | flags
    name = _default(changes) if recipe is None else str(recipe).lower()
    check_choice("recipe", name, RECIPES)
    chosen = _suited(RECIPES[name], changes)
    method = _method(changes.get("method", chosen.config.method))
    if _is_environment(changes.get("dataset", chosen.config.dataset)) != chosen.config.reinforcement:
        raise FewstepError(f"The recipe {name} does not suit --dataset {changes['dataset']}. Leave one out.")
    changes = _for_method(from_file, name, chosen, method) | dict(flags)
    defaults = chosen.methods.get(method, {})
    config = chosen.config.updated(defaults | changes)
    if METHODS[method].family != "classical":  # a default may make training tasks larger than test tasks, not smaller
        floors = {"train_ways": config.ways, "train_shots": config.shots, "inner_batch": config.ways}
        config = config.updated({k: max(v, defaults[k]) for k, v in floors.items() if k in defaults.keys() - changes})
    if config.reinforcement and "test_steps" not in flags and ("steps" in flags or "test_steps" not in changes):
        config = config.updated({"test_steps": config.steps})
    if config.dataset == "sinusoid" and (config.data or "ways" in flags or config.ways != Config.ways):
        raise FewstepError("Sinusoids take neither --data nor --ways. Use the recipe omniglot, images or table.")
    if config.dataset in ("images", "table") and not {"queries", "test_queries", "uneven"} & changes.keys():
        config = config.updated({"uneven": True})  # queries that were asked for are insisted on
    if earlier and all(getattr(earlier, key) == getattr(config, key) for key in ("dataset", "backbone", "channels")):
        revised = _REVISED_DEFAULTS - changes.keys() - (set() if config.pretrained else {"image_size"})
        config = config.updated({key: getattr(earlier, key) for key in revised})
    elif config.pretrained and "image_size" not in changes:
        with contextlib.suppress(FewstepError):  # loading the backbone says what is wrong with it
            config = config.updated({"image_size": own_image_size(config.backbone)})
    if recipe is None and config.data and "dataset" not in changes and not quiet:
        log.info("Using the recipe %s, which suits this data: %s on the backbone %s.", name, method, config.backbone)
    return dataclasses.replace(config, data=str(Path(config.data).expanduser().absolute())) if config.data else config


def warn_of_idle_settings(configs: Sequence[Config], flags: Mapping[str, Any]) -> None:
    """Name the flags that none of these runs reads, and a regulariser that is switched off."""
    read = {name for config in configs for name in config.in_effect()}
    if idle := [flag(name) for name in flags if name not in read]:
        log.warning("No effect with %s: %s.", ", ".join(config.method for config in configs), ", ".join(idle))
    for config in configs:
        if "coefficient" in METHODS[config.method].settings and not config.coefficient:
            log.warning("--coefficient is 0, so %s trains without its regulariser.", config.method)


def _suited(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """The recipe as it is for this kind of table, or under a pretrained backbone."""
    base = recipe.config
    if base.dataset == "table" and changes.get("data"):
        table = _roles(changes)
        path = Path(table.data).expanduser()
        if not table.task:
            base = base.updated(CLASSES_AS_TASKS)
        elif changes.get("classify", not holds_numbers(path, roles_of(table))):
            base = base.updated(SHARED_CLASSES | {"classify": True})
    elif (
        base.dataset not in ("sinusoid", "table")
        and not base.reinforcement
        and is_pretrained(str(changes.get("backbone", "")))
    ):
        kept = {
            name: getattr(base, name) for name in ("dataset", "ways", "shots", "max_ways", "max_support", "max_queries")
        }
        base = RECIPES["images"].config.updated(kept | PRETRAINED)
        return Recipe(recipe.summary, base, method_defaults.PRETRAINED)
    return Recipe(recipe.summary, base, recipe.methods)


def _roles(changes: Mapping[str, Any]) -> Config:
    """The settings that say how a table is read, checked."""
    names = ("data", "target", "task", "ignore", "categorical", "classify")
    return Config(dataset="table").updated({name: changes[name] for name in names if name in changes})


def _for_method(from_file: Settings, name: str, recipe: Recipe, method: str) -> Settings:
    """A printed recipe spells out one method's defaults, which must not pass to another unnoticed."""
    own = _method(from_file.get("method", method))
    base = dataclasses.asdict(recipe.config)
    if own != method:
        theirs = base | recipe.methods.get(own, {})
        return {key: value for key, value in from_file.items() if key not in theirs or value != theirs[key]}
    if stale := [
        key for key, value in recipe.methods.get(method, {}).items() if from_file.get(key) == base[key] != value
    ]:
        log.warning(
            "The file sets %s as for %s. `fewstep recipes %s --method %s` prints this method's defaults.",
            *(", ".join(stale), recipe.config.method, name, method),
        )
    return from_file


def _is_environment(dataset: object) -> bool:
    return str(dataset).lower().replace("_", "-") in get_args(Environment)


def _method(name: object) -> str:
    return Config(dataset="images").updated({"method": name}).method


def _default(changes: Mapping[str, Any]) -> str:
    if "dataset" in changes:
        return str(changes["dataset"]).lower().replace("_", "-")
    if changes.get("env"):
        return "environment"
    if not changes.get("data"):
        return "sinusoid"
    path = Path(str(changes["data"])).expanduser()
    if has_records(path) or changes.get("train_sources") or changes.get("test_sources"):
        return "meta-dataset"
    if finding.find(path):
        return "omniglot" if finding.holds_omniglot(path) else "images"
    if is_table(path) or ("target" in changes and path.is_file() and not zipfile.is_zipfile(path)):
        roles = roles_of(_roles(changes))
        return "table" if roles.task or roles.ignore or manifest.path_column(roles.open(path)) is None else "images"
    return "omniglot" if omniglot.find(path) else cifar.find(path) or "images"


def _read(path: Path) -> tuple[str | None, dict[str, Any]]:
    """The recipe that a file starts from, if it names one, and its settings."""
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise FewstepError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe. Data goes in --data.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FewstepError(f'{path} is not TOML in UTF-8: {error}. A line reads like: method = "gap"') from None
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise FewstepError(f"{path} gives a setting twice, in two spellings. Keep one.")
    if isinstance(data := settings.get("data"), str) and data:
        settings["data"] = str(path.parent / Path(data).expanduser())
    return settings.pop("recipe", None), _with_folder(settings, path.parent)


def _with_folder(settings: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """A backbone that is a folder gets its absolute path. So does a run to start from, which may be gone by now."""
    init = settings.get("init")
    if isinstance(init, str) and init and (not init.startswith("timm/") or (base / init).is_dir()):
        settings = {**settings, "init": str((base / Path(init).expanduser()).absolute())}
    name = settings.get("backbone")
    if isinstance(name, str) and name.lower() not in ("", *BUILT_IN) and (base / Path(name).expanduser()).is_dir():
        return {**settings, "backbone": str((base / Path(name).expanduser()).absolute())}
    return dict(settings)
