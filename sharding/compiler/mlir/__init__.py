"""A small writer of MLIR text."""

from sharding.compiler.mlir.code import Code
from sharding.compiler.mlir.values import (
    FLOAT8,
    ON_THE_DEVICE,
    Number,
    Register,
    Size,
    Tensor,
    float_literal,
    formals,
    names,
    quoted,
    shaped,
    static,
    types,
)

__all__ = [
    "FLOAT8",
    "ON_THE_DEVICE",
    "Code",
    "Number",
    "Register",
    "Size",
    "Tensor",
    "float_literal",
    "formals",
    "names",
    "quoted",
    "shaped",
    "static",
    "types",
]
