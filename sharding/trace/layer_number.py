"""A layer's own number, which tells it from the other layers only if its code reads it."""

from typing import Any


class LayerNumber:
    def __init__(self, number: int) -> None:
        self._number = number
        self.was_read = False

    def __index__(self) -> int:
        self.was_read = True
        return self._number


def _as_for_an_int(name: str) -> Any:
    def method(self: LayerNumber, *others: Any) -> Any:
        number = float(self.__index__()) if others and isinstance(others[0], float) else self.__index__()
        return getattr(number, name)(*others)

    return method


_BINARY = ("add", "sub", "mul", "mod", "floordiv", "truediv", "pow")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "int", "float", "neg", "format", "str")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(LayerNumber, f"__{_name}__", _as_for_an_int(f"__{_name}__"))
