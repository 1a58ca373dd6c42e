"""The language of rules, shared by users' configs and the families' defaults."""

from collections.abc import Iterable
from pathlib import Path

from sharding.config import scalars
from sharding.config.fields import Either, Key, ListOf, MapOf, Named, Record, Values, Word
from sharding.config.text import read_text
from sharding.config.types import EXPERTS, Dimension, Rule
from sharding.config.yaml_tree import Entries, Scalar, parse_tree

MAX_PARTS = 1024


def _parse_dimension(node: Scalar) -> Dimension | None:
    return EXPERTS if node.text.lower() == EXPERTS else scalars.parse_integer(node.text)


_DIMENSION = Word(
    "the number of a dimension, or `experts`",
    _parse_dimension,
    {"anyOf": [{"type": "integer", "minimum": 0}, {"enum": [EXPERTS]}]},
    "dimensions count from 0, in the shape that `shardc inspect` shows",
    options=[EXPERTS],
)
_SPLIT = Record(
    {
        "split": Key(
            _DIMENSION,
            "The stored dimension to cut, or `experts` to give each rank whole experts.",
            required=True,
        ),
        "unit": Key(scalars.SIZE, "Never cut inside a run of this many indices.", 1),
        "parts": Key(
            Either[object](
                scalars.integer(1, MAX_PARTS), ListOf(scalars.SIZE, "[heads * head_dim, kv_heads * head_dim]")
            ),
            "The sections of a fused weight, each split by itself: how many equal ones, or each one's size.",
            1,
        ),
        "follow": Key(
            scalars.text("the end of a weight's key", "down_proj.weight"),
            "Take the same share as this weight of the same layer, rounded outward to `unit`.",
        ),
    },
    "{split: 0}",
)
RULES = MapOf(
    Either[str | Values](
        scalars.choice(["replicate"], "`replicate` or a split such as `{split: 0}`"), _SPLIT
    ),
    '{"*.mlp.down_proj.weight": {split: 0}}',
)


def build_rules(entries: Iterable[Named[str | Values]]) -> tuple[Rule, ...]:
    return tuple(_build_rule(entry) for entry in entries)


def _build_rule(entry: Named[str | Values]) -> Rule:
    if isinstance(split := entry.value, str):
        return Rule(entry.name, None, at=entry.at)
    return Rule(entry.name, split["split"], split["unit"], split["parts"], split["follow"], entry.at)


def parse_rules(path: Path, key: str = "rules") -> tuple[Rule, ...]:
    """The rules under one top-level key of a family's YAML file; none if it lacks the key."""
    root = parse_tree(read_text(path))
    entry = root.entries.get(key) if isinstance(root, Entries) else None
    return build_rules(RULES.read(entry.value, key)) if entry else ()
