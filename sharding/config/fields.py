"""The kinds of value that a config holds. Each reads a YAML node, and describes itself as JSON Schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

from sharding.config.text import typing_slip
from sharding.config.yaml_tree import Entries, Items, Node, Scalar
from sharding.errors import InputError, Position, did_you_mean

Schema = dict[str, Any]
T = TypeVar("T", covariant=True)


class Field(Protocol[T]):
    def read(self, node: Node, name: str) -> T:
        """The meaning of `node`, which errors call `name`."""

    def schema(self) -> Schema: ...


def _mismatch(node: Node, name: str, wanted: str, hint: str) -> InputError:
    if isinstance(node, Scalar) and node.is_null:
        return InputError(f"`{name}` has no value", at=node.at, hint=f"give it {wanted}, or remove it")
    found = (
        f"`{node.text}`" if isinstance(node, Scalar) else "a list" if isinstance(node, Items) else "a mapping"
    )
    if isinstance(node, Scalar):
        hint = typing_slip(node.text) or hint
    return InputError(f"`{name}` must be {wanted}, not {found}", at=node.at, hint=hint)


def _is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_null


@dataclass(frozen=True)
class Word(Generic[T]):
    """A scalar. `parse` gives its meaning, or None if it has none."""

    wanted: str
    parse: Callable[[Scalar], T | None]
    json: Schema
    hint: str
    options: Sequence[str] = ()

    def read(self, node: Node, name: str) -> T:
        if not isinstance(node, Scalar) or node.is_null:
            raise _mismatch(node, name, self.wanted, self.hint)
        value = self.parse(node)
        if value is None:
            raise _mismatch(
                node, name, self.wanted, did_you_mean(node.text.lower(), self.options) or self.hint
            )
        return value

    def schema(self) -> Schema:
        return self.json


@dataclass(frozen=True)
class ListOf(Generic[T]):
    item: Field[T]
    example: str
    may_be_empty: bool = False

    def read(self, node: Node, name: str) -> tuple[T, ...]:
        if self.may_be_empty and _is_null(node):
            return ()
        if not isinstance(node, Items):
            raise _mismatch(node, name, "a list", f"for example `{name}: {self.example}`")
        if not node.items and not self.may_be_empty:
            raise InputError(f"`{name}` is empty", at=node.at, hint=f"for example `{name}: {self.example}`")
        return tuple(self.item.read(item, f"{name}[{index}]") for index, item in enumerate(node.items))

    def schema(self) -> Schema:
        kind = {"type": ["array", "null"]} if self.may_be_empty else {"type": "array", "minItems": 1}
        return kind | {"items": self.item.schema()}


@dataclass(frozen=True)
class Named(Generic[T]):
    """A value under a key, and where that key is."""

    name: str
    value: T
    at: Position


@dataclass(frozen=True)
class MapOf(Generic[T]):
    """A mapping whose keys the user chooses. `known` describes some of them, for editors."""

    item: Field[T]
    example: str
    known: Mapping[str, str] | None = None

    def read(self, node: Node, name: str) -> tuple[Named[T], ...]:
        if _is_null(node):
            return ()
        if not isinstance(node, Entries):
            raise _mismatch(node, name, "a mapping", f"for example `{name}: {self.example}`")
        return tuple(
            Named(key, self.item.read(entry.value, key), entry.key_at) for key, entry in node.entries.items()
        )

    def schema(self) -> Schema:
        item = self.item.schema()
        known = {key: {"description": about} | item for key, about in (self.known or {}).items()}
        return {"type": ["object", "null"], "properties": known, "additionalProperties": item}


@dataclass(frozen=True)
class Either(Generic[T]):
    """A scalar or a collection, told apart by which of the two is written."""

    scalar: Field[T]
    collection: Field[T]

    def read(self, node: Node, name: str) -> T:
        return (self.scalar if isinstance(node, Scalar) else self.collection).read(node, name)

    def schema(self) -> Schema:
        return {"anyOf": [self.scalar.schema(), self.collection.schema()]}


@dataclass(frozen=True)
class Key:
    field: Field[Any]
    about: str
    default: object = None
    required: bool = False


@dataclass(frozen=True)
class Values:
    """What a `Record` read: every key's value or default, and the places of those that were written."""

    node: Entries
    by_key: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.by_key[key]

    def __contains__(self, key: str) -> bool:
        return key in self.node.entries

    def at(self, key: str) -> Position | None:
        if key not in self:
            return None
        entry = self.node.entries[key]
        return entry.value.at if isinstance(entry.value, Scalar) else entry.key_at


@dataclass(frozen=True)
class Record:
    """A mapping with fixed keys."""

    keys: Mapping[str, Key]
    example: str

    def read(self, node: Node, name: str) -> Values:
        if not isinstance(node, Entries):
            raise _mismatch(node, name, "a mapping", f"for example `{self.example}`")
        values = {key: definition.default for key, definition in self.keys.items()}
        for key, entry in node.entries.items():
            if key not in self.keys:
                raise InputError(f"unknown key `{key}`", at=entry.key_at, hint=self._advice(key))
            values[key] = self.keys[key].field.read(entry.value, key)
        for key, definition in self.keys.items():
            if definition.required and key not in node.entries:
                at = replace(node.at, length=1)
                raise InputError(f"`{key}` is missing", at=at, hint=f"for example `{self.example}`")
        return Values(node, values)

    def _advice(self, unknown: str) -> str:
        if slip := typing_slip(unknown):
            return slip
        if ":" in unknown or "=" in unknown:
            return "write `key: value`, with a space after the colon"
        schemas = {key: definition.field.schema() for key, definition in sorted(self.keys.items())}
        if homes := [
            key for key, it in schemas.items() if unknown in it.get("items", it).get("properties", ())
        ]:
            return f"it belongs under {' or '.join(f'`{key}`' for key in homes)}"
        return did_you_mean(unknown.lower(), self.keys) or f"the keys here are {', '.join(self.keys)}"

    def schema(self) -> Schema:
        return {
            "type": "object",
            "properties": {
                key: {"description": it.about} | it.field.schema() for key, it in self.keys.items()
            },
            "required": [key for key, it in self.keys.items() if it.required],
            "additionalProperties": False,
        }
