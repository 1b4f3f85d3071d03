"""From a recipe or a recipe file, a method and the caller's own settings to one configuration."""

import contextlib
import logging
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewstep.errors import FewstepError, check_choice, option
from fewstep.experiments.config import FIELDS, Config, kind_of
from fewstep.experiments.memory import check_memory
from fewstep.experiments.methods import Method, find_method
from fewstep.experiments.migrations import CHANGED_DEFAULTS, FORMER_METHODS
from fewstep.experiments.recipes import RECIPES
from fewstep.experiments.recipes.recipe import Recipe, Settings
from fewstep.experiments.recipes.standard import with_variant
from fewstep.experiments.user_rules import load_rule
from fewstep.inputs.registry import KINDS
from fewstep.models.blueprint import BUILT_IN
from fewstep.models.hub import own_image_size
from fewstep.settings import checked, normal_spelling

log = logging.getLogger("fewstep")

MAX_RECIPE_BYTES = 100_000
IN_MEMORY = "the data in memory"  # what a run records as its `data`, if that was not a path


def configure(recipe: str | None, flags: Mapping[str, Any], earlier: Config | None) -> Config:
    """The configuration of one run to train, once it is known to fit in memory."""
    config = resolve(recipe, flags, earlier=earlier)
    warn_of_unused_settings([config], flags)
    check_memory(config)
    return config


def resolve(recipe: str | None, flags: Mapping[str, Any], quiet: bool = False, earlier: Config | None = None) -> Config:
    """The configuration for a recipe's name or a TOML file, with the method's defaults and then `flags` over it.

    `earlier` is the configuration of a run to resume, which keeps the defaults that it began with.
    """
    recipe, from_file = _name_and_settings(recipe)
    if code := _code_in(from_file, flags):
        raise FewstepError(f"A recipe file runs no code. Give this with the command: {option(code)} {from_file[code]}")
    flags, objects = _separate_objects(_with_folder(flags, Path()))
    changes = from_file | flags
    guessed = recipe is None and "dataset" not in changes
    if recipe is None:
        changes["dataset"] = flags["dataset"] = dataset = _dataset(changes, objects)
        recipe = kind_of(dataset).recipe or dataset
    check_choice("recipe", name := str(recipe).lower(), RECIPES)
    kind = kind_of(RECIPES[name].base()["dataset"])
    if "dataset" in changes and kind_of(changes["dataset"]).reinforcement != kind.reinforcement:
        raise FewstepError(f"The recipe {name} does not suit {option('dataset')} {changes['dataset']}. Leave one out.")
    begun = {key: earlier[key] for key in ("backbone", "rank")} if earlier else {}
    given = ({} if name == "images" else {"backbone": RECIPES[name].base()["backbone"]}) | begun | changes
    chosen = with_variant(RECIPES[name], kind.variant(given, objects.get("data")))
    if earlier and "method" not in changes and earlier.method.name in FORMER_METHODS.get(chosen.base()["method"], ()):
        changes["method"] = flags["method"] = earlier.method.name
    method = _method(changes.get("method", chosen.base()["method"]))
    changes = _for_method(from_file, name, chosen, method) | flags
    config = Config(chosen.settings | chosen.for_method(method) | changes, objects)
    config = config.updated(_dependent_defaults(config, chosen, changes, flags))
    if earlier and all(earlier[key] == config[key] for key in ("dataset", "backbone", "channels")):
        kept = CHANGED_DEFAULTS - changes.keys() - (set() if config.inputs.pretrained else {"image_size"})
        config = config.updated({key: earlier[key] for key in kept})
    elif config.inputs.pretrained and "image_size" in config.in_effect().keys() - changes.keys():
        with contextlib.suppress(FewstepError):  # loading the backbone says what is wrong with it
            config = config.updated({"image_size": own_image_size(config.inputs.backbone)})
    if guessed and config.inputs.data and not quiet:
        how = method.name if config.fits_prior else f"{method.name} on the backbone {config.inputs.backbone}"
        log.info("Using the recipe %s, which suits this data: %s.", name, how)
    return config


def warn_of_unused_settings(configs: Sequence[Config], flags: Mapping[str, Any]) -> None:
    """Name the given settings that none of these runs reads, and a regulariser that is switched off."""
    read = {name for config in configs for name in config.in_effect()}
    if unused := [option(name) for name in flags if name not in read]:
        log.warning("No effect with %s: %s.", ", ".join(config.method.name for config in configs), ", ".join(unused))
    for config in configs:
        if "coefficient" in config.method.settings and not config.learner.coefficient:
            log.warning("%s is 0, so %s trains without its regulariser.", option("coefficient"), config.method.name)


def _name_and_settings(recipe: str | None) -> tuple[str | None, Settings]:
    if recipe is not None and recipe.lower() not in RECIPES:
        path = Path(recipe)
        if path.is_dir() or path.suffix.lower() in (".csv", ".tsv", ".parquet", ".zip"):
            raise FewstepError(
                f"{recipe} is not a recipe. Data goes after {option('data')}, and a run's folder after {option('out')}."
            )
        if path.suffix or path.is_file():
            return _read(path)
    return recipe, {}


def _code_in(from_file: Settings, flags: Mapping[str, Any]) -> str | None:
    """The setting, if any, by which a recipe file alone would have a user's code run."""
    names_code = {"env": bool(from_file.get("env")), "method": ":" in str(from_file.get("method"))}
    return next((name for name, code in names_code.items() if code and name not in flags), None)


def _separate_objects(flags: Settings) -> tuple[Settings, dict[str, Any]]:
    """Replace Python objects by the text that a run records of them. A user's rule is loaded here."""
    flags, objects = dict(flags), {}
    if not isinstance(method := flags.get("method", ""), str) or ":" in method:
        flags["method"], objects["method"] = load_rule(method)
    if callable(environment := flags.get("env")):
        name = getattr(environment, "__name__", type(environment).__name__)
        flags["env"], objects["env"] = f"{getattr(environment, '__module__', '')}:{name}", environment
    if not isinstance(data := flags.get("data", ""), str | os.PathLike):
        flags["data"], objects["data"] = IN_MEMORY, data
    elif data:
        flags["data"] = str(Path(data).expanduser().absolute())
    return flags, objects


def _dataset(changes: Mapping[str, Any], objects: Mapping[str, Any]) -> str:
    """The `dataset` that was given, or else the one that the data is recognised as."""
    if "dataset" in changes:
        return str(normal_spelling(changes["dataset"]))
    if not changes.get("data") and not changes.get("env"):
        return "sinusoid"
    data = objects.get("data", Path(str(changes.get("data", ""))))
    return next(name for kind in KINDS if (name := kind.recognize(data, changes)))


def _dependent_defaults(config: Config, recipe: Recipe, changes: Settings, flags: Settings) -> Settings:
    """The defaults that follow from other settings."""
    inputs, defaults, found = config.inputs, recipe.for_method(config.method), {}
    if config.method.family != "classical":  # a default may make training tasks larger than test tasks, not smaller
        floors = {"train_ways": inputs.ways, "train_shots": inputs.shots, "inner_batch": inputs.ways}
        found = {
            name: max(floor, defaults[name]) for name, floor in floors.items() if name in defaults.keys() - changes
        }
    elif config["backbone"] == "conv4-pooled" and "head" not in changes:
        found["head"] = "prototypes"  # the best head for features of one length, and the worst for others
    if inputs.reinforcement and "test_steps" not in flags and ("steps" in flags or "test_steps" not in changes):
        found["test_steps"] = config.learner.steps
    for_muon = "muon" in (recipe.settings.get("optimizer"), defaults.get("optimizer"))
    if for_muon and config["optimizer"] != "muon" and "weight_decay" not in changes:
        found["weight_decay"] = 0.0  # Muon's would be far too strong for Adam or SGD, which add it to the gradient
    if inputs.is_users_data and not {"queries", "test_queries", "uneven"} & changes.keys():
        found["uneven"] = True  # queries that were asked for are insisted on
    return found


def _for_method(from_file: Settings, name: str, recipe: Recipe, method: Method) -> Settings:
    """The file's settings. Changing the method resets those that were left at the old method's defaults."""
    own, base = _method(from_file["method"]) if "method" in from_file else method, recipe.base()
    if own.name != method.name:
        theirs = base | recipe.for_method(own)
        return {key: value for key, value in from_file.items() if key not in theirs or value != theirs[key]}
    if stale := [key for key, value in recipe.for_method(method).items() if from_file.get(key) == base[key] != value]:
        text = "The file sets %s as for %s. `fewstep recipes %s --method %s` prints this method's defaults."
        log.warning(text, ", ".join(stale), base["method"], name, method.name)
    return from_file


def _method(name: object) -> Method:
    return find_method(checked(FIELDS["method"], name))


def _read(path: Path) -> tuple[str | None, dict[str, Any]]:
    """The recipe that a file starts from, if it names one, and its settings."""
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise FewstepError(
            f"{path} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe. Data goes in {option('data')}."
        )
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FewstepError(f'{path} is not TOML in UTF-8: {error}. A line reads like: method = "gap"') from None
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise FewstepError(f"{path} gives a setting twice, in two spellings. Keep one.")
    if isinstance(data := settings.get("data"), str) and data:
        settings["data"] = str((path.parent / Path(data).expanduser()).absolute())
    return settings.pop("recipe", None), _with_folder(settings, path.parent)


def _with_folder(settings: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Make absolute the path of a backbone that is a folder, and of a run to start from, which may be gone by now."""
    settings = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in settings.items()}
    init = settings.get("init")
    if isinstance(init, str) and init and (not init.startswith("timm/") or (base / init).is_dir()):
        settings = {**settings, "init": str((base / Path(init).expanduser()).absolute())}
    name = settings.get("backbone")
    if isinstance(name, str) and name.lower() not in ("", *BUILT_IN) and (base / Path(name).expanduser()).is_dir():
        return {**settings, "backbone": str((base / Path(name).expanduser()).absolute())}
    return dict(settings)
