"""Schemas that cost llguidance far more than their size suggests."""

INTEGER = {"type": "integer"}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


def _linked(count, link):
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(count)}
    return {"$defs": definitions | {f"d{count}": {"type": "object"}}, "$ref": "#/$defs/d0"}


def chain(count):
    return _linked(count, lambda reference: reference)


def optional(count):
    properties = {f"property_{at}": INTEGER for at in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _doubling(reference):
    return {"type": "object", "properties": {key: {"type": "object", **reference} for key in "ab"}}


TOO_COSTLY = {
    "12,000 references in a chain": chain(12_000),
    "references that double 40 times": _linked(40, _doubling),
    "5,000 optional properties": optional(5000),
    "one of 500 properties at least": optional(500) | {"minProperties": 1},
    "1,000 patterns of properties": {"patternProperties": {f"^a{at}x": INTEGER for at in range(1000)}},
    "a constant of 400 KB": {"const": "ab" * 200_000},
    "a constant of 1 MB": {"const": "ab" * 500_000},
}

# It compiles at once. The cost comes in the middle of the answer.
SLOW_MASK = {
    "type": "array",
    "prefixItems": [{"type": "boolean"}, {"type": "string", "pattern": "^(a{1000}){1000}$"}],
    "minItems": 2,
}
