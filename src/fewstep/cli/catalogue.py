"""The settings and names that the flags are made from, read without importing torch, so that help comes at once.

catalogue.json is a copy of what their owners declare. `python -m fewstep.cli.catalogue` writes it again.
"""

import dataclasses
import inspect
import json
import math
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from fewstep.settings import setting

PATH = Path(__file__).with_suffix(".json")

_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "tuple": tuple[str, ...]}


def current() -> dict[str, Any]:
    """What the file should hold."""
    from fewstep.experiments.config import FIELDS, SETTING_GROUPS
    from fewstep.experiments.methods import METHODS
    from fewstep.heads.choices import ADAPT_HEADS, FINE_TUNERS
    from fewstep.inputs.registry import DATASETS

    def describe(field: Any) -> dict[str, Any]:
        kind = list(get_args(field.type)) if get_origin(field.type) is Literal else field.type.__name__
        limits = [limit for limit in field.metadata["range"] if math.isfinite(limit)]
        return {"type": kind, **field.metadata, "range": limits}

    names: dict[str, Any] = {
        "methods": METHODS,
        "datasets": DATASETS,
        "adapt_heads": ADAPT_HEADS,
        "fine_tuners": FINE_TUNERS,
    }
    return {
        **{key: list(each) for key, each in names.items()},
        "groups": [[owner.__doc__, list(inspect.get_annotations(owner))] for owner in SETTING_GROUPS],
        "settings": {name: describe(field) for name, field in FIELDS.items()},
    }


def _field(name: str, record: dict[str, Any]) -> dataclasses.Field[Any]:
    field, kind = setting(None, record["help"], *record["range"], placeholder=record["placeholder"]), record["type"]
    field.name, field.type = name, Literal[tuple(kind)] if isinstance(kind, list) else _TYPES[kind]
    return field


def _text(record: dict[str, Any]) -> str:
    """JSON with a line for each list, and for each setting."""

    def lines(entries: dict[str, Any]) -> list[str]:
        return [f'"{name}": {json.dumps(value, ensure_ascii=False)}' for name, value in entries.items()]

    settings = '"settings": {\n' + ",\n".join(lines(record.pop("settings"))) + "\n}"
    return "{\n" + ",\n".join([*lines(record), settings]) + "\n}\n"


if __name__ == "__main__":
    PATH.write_text(_text(current()), encoding="utf-8")

RECORD = json.loads(PATH.read_text(encoding="utf-8"))
METHODS, DATASETS, GROUPS = RECORD["methods"], RECORD["datasets"], RECORD["groups"]
ADAPT_HEADS, FINE_TUNERS = RECORD["adapt_heads"], RECORD["fine_tuners"]
FIELDS = {name: _field(name, record) for name, record in RECORD["settings"].items()}
