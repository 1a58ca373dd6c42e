"""Any other operator, written in the torch dialect for IREE's own front end to lower."""

from typing import Any

import sympy
import torch

from sharding.compiler.function import Function, UnsupportedError, element_of
from sharding.compiler.mlir import Tensor, float_literal, names, quoted, types
from sharding.compiler.mlir import Value as Scalar
from sharding.graph.program import Node, Value

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_DTYPE_NUMBERS = {
    **{torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4},
    **{torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bool: 11, torch.bfloat16: 15},
}
_LISTS = {"List[int]": "int", "List[bool]": "bool", "List[float]": "float", "List[Tensor]": "vtensor"}
_LISTS |= {"List[Optional[Tensor]]": "optional<vtensor>"}
_MOVING = {
    *(aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default, aten.cat.default),
    *(aten.index_select.default, aten.slice_scatter.default, aten.select_scatter.default),
    aten._to_copy.default,
}


def lower_with_torch(function: Function, node: Node) -> list[Tensor]:
    if node.op.namespace != "aten":
        raise UnsupportedError(f"`{node.op}` is a custom operator, which IREE cannot compile")
    return _Operation(function, node).write()


class _Operation:
    """Arithmetic on 16-bit floats is done in float32, as torch does it."""

    def __init__(self, function: Function, node: Node) -> None:
        self._function, self._code, self._node = function, function.code, node

    def write(self) -> list[Tensor]:
        node, code = self._node, self._code
        operands = [self._operand(node.arguments[it.name], str(it.type)) for it in node.op._schema.arguments]
        results = [code.fresh(self._type(value)) for value in node.results]
        name = quoted("torch." + str(node.op).removesuffix(".default"))
        code.line(f"{names(results)} = {name}({names(operands)}) : ({types(operands)}) -> ({types(results)})")
        return [self._builtin(result, value) for result, value in zip(results, node.results, strict=True)]

    def _working(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype in _HALVES and self._node.op not in _MOVING else dtype

    def _type(self, value: Value) -> str:
        element = element_of(self._working(value.dtype))
        sign = "" if element[0] != "i" or element == "i1" else "s" if value.dtype.is_signed else "u"
        sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in value.shape)
        return f"!torch.vtensor<[{sizes}],{sign}{element}>"

    def _builtin(self, result: Scalar, value: Value) -> Tensor:
        tensor = self._code.tensor(
            self._function.shape(value),
            element_of(self._working(value.dtype)),
            lambda it: f"torch_c.to_builtin_tensor {result.name} : {result.type} -> {it.type}",
        )
        return self._code.convert(tensor, element_of(value.dtype))

    def _from_builtin(self, tensor: Tensor, value: Value) -> Scalar:
        tensor, type = self._code.convert(tensor, element_of(self._working(value.dtype))), self._type(value)
        return self._code.value(f"torch_c.from_builtin_tensor {tensor.name} : {tensor.type} -> {type}", type)

    def _operand(self, argument: Any, kind: str) -> Scalar:
        code = self._code
        kind = kind.removeprefix("Optional[").removesuffix("]") if kind.startswith("Optional[") else kind
        if isinstance(argument, Value):
            return self._from_builtin(self._function.tensor(argument), argument)
        if argument is None or isinstance(argument, torch.device | torch.layout | torch.memory_format):
            return code.value("torch.constant.none", "!torch.none")
        if isinstance(argument, list):
            items, type = [self._operand(item, "") for item in argument], f"!torch.list<{_LISTS[kind]}>"
            return code.value(f"torch.prim.ListConstruct {names(items)} : ({types(items)}) -> {type}", type)
        if isinstance(argument, str):
            return code.value(f"torch.constant.str {quoted(argument)}", "!torch.str")
        if isinstance(argument, torch.dtype):
            element_of(argument)
            return self._number(_DTYPE_NUMBERS[self._working(argument)])
        if kind == "Tensor":
            return self._number_as_tensor(argument)
        return self._number(float(argument) if kind == "float" and isinstance(argument, int) else argument)

    def _number(self, number: Any) -> Scalar:
        code = self._code
        if isinstance(number, bool):
            return code.value(f"torch.constant.bool {str(number).lower()}", "!torch.bool")
        if isinstance(number, int):
            return code.value(f"torch.constant.int {number}", "!torch.int")
        if isinstance(number, float):
            return code.value(f"torch.constant.float {float_literal(number)}", "!torch.float")
        if not isinstance(number, sympy.Expr):
            raise UnsupportedError(f"`{self._node.op}` takes {number!r}, which a module cannot hold")
        if number.is_integer:
            size = code.index(self._function.size(number)).cast("index_cast", "i64")
            return code.value(f"torch_c.from_i64 {size.name}", "!torch.int")
        return code.value(
            f"torch_c.from_f64 {self._function.number(number).cast('extf', 'f64').name}", "!torch.float"
        )

    def _number_as_tensor(self, number: Any) -> Scalar:
        """torch lets a Python number stand for a tensor, of the dtype that the operation works in."""
        example = (1 if number.is_integer else 1.0) if isinstance(number, sympy.Expr) else number
        other = torch.empty(1, dtype=self._node.operands[0].dtype, device="meta")
        value = Value((), self._working(torch.result_type(other, example)))
        none = self._operand(None, "")
        operands = [self._number(number), self._operand(value.dtype, ""), none, none, none]
        type = self._type(value)
        return self._code.value(
            f'"torch.aten.scalar_tensor"({names(operands)}) : ({types(operands)}) -> {type}', type
        )
