"""Which rule decides each weight."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from sharding.config.types import Rule
from sharding.errors import InputError, did_you_mean
from sharding.ir.outline import Outline, Weight


def matcher(pattern: str) -> Callable[[str], object]:
    """Tests a key against a glob. A key also matches itself, whatever brackets it holds."""
    return re.compile(rf"{re.escape(pattern)}\Z|{fnmatch.translate(pattern)}").match


def match_defaults(names: Sequence[str], rules: Iterable[Rule]) -> dict[str, Rule]:
    """The last of a family's rules that matches each weight's name."""
    decided: dict[str, Rule] = {}
    for rule in rules:
        matches = matcher(rule.pattern)
        decided |= dict.fromkeys(filter(matches, names), rule)
    return decided


def match_overrides(outline: Outline, rules: Iterable[Rule]) -> dict[str, Rule]:
    """The last of the user's rules that matches each weight's name or keys."""
    decided: dict[str, Rule] = {}
    for rule in rules:
        matches = matcher(rule.pattern)
        matched = [it.name for it in outline.weights if _matches_whole(rule, matches, it)]
        if not matched:
            raise _matches_nothing(rule, outline)
        decided |= dict.fromkeys(matched, rule)
    return decided


def _matches_whole(rule: Rule, matches: Callable[[str], object], weight: Weight) -> bool:
    # A rule for BERT holds with or without a head, which puts a prefix before the encoder's names.
    if matches(weight.name) or matches(weight.name.removeprefix("bert.")):
        return True
    missed = [key for key in weight.keys if not matches(key)]
    if weight.stacked and 0 < len(missed) < len(weight.keys):
        raise InputError(
            f"the rule `{rule.pattern}` matches some of a layer's experts, but not `{missed[0]}`",
            at=rule.at,
            hint="the experts of a layer are all cut alike: put a `*` for the expert's number",
        )
    return len(missed) < len(weight.keys)


def _matches_nothing(rule: Rule, outline: Outline) -> InputError:
    message = f"the rule `{rule.pattern}` matches no weight"
    if unused := next(filter(matcher(rule.pattern), outline.unused), None):
        message += f" that the model reads, only `{unused}`"
    return InputError(message, at=rule.at, hint=nearest_keys(rule.pattern, outline.weights))


@lru_cache(maxsize=4096)
def generalise(key: str) -> str:
    """A glob for the same weight in every layer and expert."""
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", key)


def nearest_keys(pattern: str, weights: Iterable[Weight]) -> str:
    """A hint with the keys that `pattern` was most likely meant to match."""
    keys = [weight.keys[0] for weight in weights]
    candidates = sorted(set(keys if generalise(pattern) != pattern else map(generalise, keys)))
    within = [key for key in candidates if matcher(f"*{pattern}*")(key)]
    if within:
        return f"a pattern matches a whole key: did you mean {' or '.join(f'`{key}`' for key in within[:3])}?"
    # A pattern often gives only the end of a key, so it is also compared with ends of the same length.
    words = pattern.count(".") or 1
    ends = {"*." + ".".join(key.split(".")[-words:]) for key in candidates if key.count(".") >= words}
    options = ends if pattern.startswith("*") and ends else candidates
    return did_you_mean(pattern, options, 2) or "`shardc inspect` lists the checkpoint's keys"
