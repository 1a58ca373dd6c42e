"""Any other operator, written in the torch dialect for IREE's own front end to lower."""

from dataclasses import replace
from typing import Any

import sympy
import torch

from sharding.compiler.lower.function import Function, UnsupportedError, element_of
from sharding.compiler.mlir import Register, Tensor, float_literal, formals, names, quoted, types
from sharding.ir.graph import Node, Value
from sharding.trace.torch_private import schema_of

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_DTYPE_NUMBERS = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}
_LISTS = {"List[int]": "int", "List[bool]": "bool", "List[float]": "float", "List[Tensor]": "vtensor"}
_LISTS |= {"List[Optional[Tensor]]": "optional<vtensor>"}
_MOVING = {
    *(aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default, aten.cat.default),
    *(aten.index_select.default, aten.slice_scatter.default, aten.select_scatter.default),
    aten._to_copy.default,
}


def lower_with_torch(function: Function, node: Node, name: str) -> tuple[list[Tensor], str]:
    """The node's results, and the definition of a function `name` that the caller now calls for them.

    IREE lowers the torch dialect only inside a `func.func`, and then inlines that.
    """
    if node.op.namespace != "aten":
        raise UnsupportedError(f"`{node.op}` is not supported on these dtypes, or is a custom operator")
    if node.op is aten.select_scatter.default:  # IREE does not count a negative index from the end
        size = node.arguments["self"].shape[node.arguments["dim"]]
        if sympy.sympify(node.arguments["index"]).is_negative:
            node = node.with_arguments(index=node.arguments["index"] + size)
    return _Operation(function, node).write(name)


class _Operation:
    """Arithmetic on 16-bit floats is done in float32, as torch does it."""

    def __init__(self, function: Function, node: Node) -> None:
        self._function, self._node = function, node
        self._code = function.code.sibling()
        self._code.location = function.code.location
        self._given: dict[Tensor | Register, None] = {}  # the caller's values, under the same names

    def write(self, name: str) -> tuple[list[Tensor], str]:
        node, code, function = self._node, self._code, self._function
        operands = [
            self._operand(node.arguments[it.name], str(it.type)) for it in schema_of(node.op).arguments
        ]
        results = [code.fresh(self._type(value)) for value in node.results]
        operator = quoted("torch." + str(node.op).removesuffix(".default"))
        code.line(
            f"{names(results)} = {operator}({names(operands)}) : ({types(operands)}) -> ({types(results)})"
        )
        returned = [self._builtin(result, value) for result, value in zip(results, node.results, strict=True)]
        code.line(f"return {names(returned)} : {types(returned)}")
        given, taken = list(self._given), [replace(tensor, code=function.code) for tensor in returned]
        function.code.line(
            f"{names(taken)} = func.call @{name}({names(given)}) : ({types(given)}) -> ({types(taken)})"
        )
        if taken[1:]:  # a result that nothing reads, as of a sort, would be put on the stack
            for tensor in taken:
                function.code.value(f"util.optimization_barrier {tensor.name} : {tensor.type}", tensor.type)
        converted = [
            function.convert(it, element_of(value.dtype))
            for it, value in zip(taken, node.results, strict=True)
        ]
        return (
            converted,
            f"func.func private @{name}({formals(given)}) -> ({types(taken)}) {{\n{code.text()}\n}}",
        )

    def _working(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype in _HALVES and self._node.op not in _MOVING else dtype

    def _type(self, value: Value) -> str:
        element = element_of(self._working(value.dtype))
        sign = "" if element[0] != "i" or element == "i1" else "s" if value.dtype.is_signed else "u"
        sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in value.shape)
        return f"!torch.vtensor<[{sizes}],{sign}{element}>"

    def _builtin(self, result: Register, value: Value) -> Tensor:
        return self._code.tensor(
            self._function.shape(value),
            element_of(self._working(value.dtype)),
            lambda it: f"torch_c.to_builtin_tensor {result.name} : {result.type} -> {it.type}",
        )

    def _from_caller(self, operation: str, given: Tensor | Register, type: str) -> Register:
        self._given[given] = None
        signature = f" : {given.type} -> {type}" if isinstance(given, Tensor) else ""
        return self._code.value(f"torch_c.{operation} {given.name}{signature}", type)

    def _operand(self, argument: Any, kind: str) -> Register:
        code = self._code
        kind = kind.removeprefix("Optional[").removesuffix("]") if kind.startswith("Optional[") else kind
        if isinstance(argument, Value):
            tensor = self._function.tensor(argument, element_of(self._working(argument.dtype)))
            return self._from_caller("from_builtin_tensor", tensor, self._type(argument))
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
        if kind == "number" and isinstance(argument, bool):
            argument = int(argument)
        return self._number(float(argument) if kind == "float" and isinstance(argument, int) else argument)

    def _number(self, number: Any) -> Register:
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
            size = self._function.code.index(self._function.size(number))
            return self._from_caller("from_i64", size.cast("index_cast", "i64"), "!torch.int")
        return self._from_caller("from_f64", self._function.number(number).from_f32("f64"), "!torch.float")

    def _number_as_tensor(self, number: Any) -> Register:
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
