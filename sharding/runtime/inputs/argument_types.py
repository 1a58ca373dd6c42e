"""What a tool's schema says of an argument, for the formats that write texts without quotes."""

import ast
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

Schema = Mapping[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"}
    | {"$comment", "$schema", "$defs", "definitions"}
)
_LONGEST_LITERAL = 2**16  # characters for Python's parser, which stops all other threads
_MOST_ALTERNATIVES = 256


def referenced(reference: str, root: Schema) -> Any:
    """None if it is not within the schema."""
    start, *names = reference.split("/")
    found: Any = root if start == "#" else None
    for name in names:
        found = found.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of at most one type each. A value fits the schema if it fits one of them."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):
        if not waiting:
            return found
        part = waiting.pop(0)
        own = {key: part[key] for key in part if key not in ANNOTATIONS} if isinstance(part, dict) else {}
        match own:
            case {"$ref": str(name)} if len(own) == 1 and (target := referenced(name, root)) is not None:
                waiting.append(target)
            case {"anyOf": [*parts]} | {"allOf": [_] as parts} if len(own) == 1:
                waiting += parts
            case {"type": [*kinds]}:
                waiting += [own | {"type": kind} for kind in kinds]
            case _:
                found.append(own)
    return [schema]


def literals(schema: Schema) -> list[Any] | None:
    """Its values, if it lists them."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def is_plain_text(schema: Schema) -> bool:
    """Whether any text of the right length fits. A grammar has all other texts written with quotes."""
    return schema.get("type") == "string" and schema.keys() <= {"type", "minLength", "maxLength"}


def member_schemas(kinds: list[Schema], key: str, root: Schema) -> list[Schema]:
    """The alternatives for this key of an object, or for an item of a list."""
    found = []
    for kind in kinds:
        properties = kind.get("properties")
        own = properties.get(key) if isinstance(properties, dict) else None
        found += alternatives(own or kind.get("items") or kind.get("additionalProperties"), root)
        if len(found) > _MOST_ALTERNATIVES:
            break
    return found


def typed(text: str, kinds: list[Schema]) -> Any:
    """The value that was written bare."""
    if any(text in (literals(kind) or ()) for kind in kinds):
        return text
    types = [kind.get("type") for kind in kinds]
    if not text.strip() and "string" not in types and ("array" in types or "object" in types):
        return [] if "array" in types else {}
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        value = _decoded(text)
        if isinstance(value, str):
            return text if any(map(is_plain_text, kinds)) else value
        if "string" not in types or any(name in types for name in _type_names(value)):
            return value
    return text


def _decoded(text: str) -> Any:
    """JSON, or a list, an object or a constant as Jinja prints them. Some templates teach the model those."""
    try:
        return model_json.decode(text)
    except ValueError:
        if len(text) > _LONGEST_LITERAL or not text.lstrip().startswith(("[", "{", "True", "False", "None")):
            raise
    return model_json.decode(json.dumps(ast.literal_eval(text.strip())))


def _type_names(value: Any) -> tuple[str, ...]:
    names = {bool: ("boolean",), int: ("integer", "number"), float: ("number",), list: ("array",)}
    return ("null",) if value is None else names.get(type(value), ("object",))


def _nearest_finite(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"JSON has no {text}")


# Models do write newlines into texts as they are.
model_json = json.JSONDecoder(parse_float=_nearest_finite, parse_constant=_refuse, strict=False)
