"""The C++ expression of each operator that works element by element. generated.h defines the functions."""

import math
from typing import Any

import torch

aten = torch.ops.aten

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
}

_FUNCTIONS = ("abs", "cos", "erf", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tanh")

# These call the C library for one element at a time.
SCALAR = {getattr(aten, name) for name in (*_FUNCTIONS, "sigmoid")} - {aten.abs, aten.sqrt}

# The operands are converted to the result's type, and each appears once and in order.
ARITHMETIC: dict[Any, str] = {
    **{getattr(aten, name): f"std::{name}({{}})" for name in _FUNCTIONS},
    **dict.fromkeys((aten.clone, aten._to_copy, aten.lift_fresh_copy), "{}"),  # noqa: SLF001
    aten.add: "({} + {})",
    aten.sub: "({} - {})",
    aten.mul: "({} * {})",
    aten.div: "({} / {})",
    aten.neg: "(-{})",
    aten.pow: "power({}, {})",
    aten.reciprocal: "(1 / {})",
    aten.rsqrt: "(1 / std::sqrt({}))",
    aten.sigmoid: "(1 / (1 + std::exp(-{})))",
    aten.sign: "sign({})",
    aten.relu: "relu({})",
    aten.maximum: "maximum({}, {})",
    aten.minimum: "minimum({}, {})",
    aten.logical_not: "(!{})",
    aten.logical_and: "({} & {})",
    aten.logical_or: "({} | {})",
    aten.bitwise_and: "({} & {})",
    aten.bitwise_or: "({} | {})",
}

# The operands are converted to the type that they promote to.
COMPARISONS: dict[Any, str] = {
    getattr(aten, name): f"({{}} {sign} {{}})"
    for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
}


def literal(number: float) -> str:
    """Spell a Python number in C++, exactly."""
    if isinstance(number, int):
        return f"int64_t({int(number)}ULL)"
    if math.isnan(number):
        return "NAN"
    return number.hex() if math.isfinite(number) else f"{math.copysign(1, number)} * INFINITY"
