"""A small writer of MLIR text."""

from sharding.compiler.mlir.code import Code
from sharding.compiler.mlir.values import (
    ON_THE_DEVICE,
    Number,
    Size,
    Tensor,
    Value,
    float_literal,
    formals,
    names,
    quoted,
    shaped,
    static,
    types,
)

__all__ = [
    "ON_THE_DEVICE",
    "Code",
    "Number",
    "Size",
    "Tensor",
    "Value",
    "float_literal",
    "formals",
    "names",
    "quoted",
    "shaped",
    "static",
    "types",
]
