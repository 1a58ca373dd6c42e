"""`extends` and `--set`: several trees of YAML as one. Every value keeps the place where it was written."""

import os.path
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

from sharding.config.text import as_text, read_text
from sharding.config.yaml_tree import Entries, Entry, Items, Node, Scalar, parse_tree
from sharding.errors import InputError, Position

MAX_FILES = 16
_EXCLUDING = {"parallel": "stages", "stages": "parallel"}
_WITH_FREE_KEYS = {("rules",), ("model", "rename"), ("quantize", "rules")}  # whose keys may hold dots


def read_extended(path: Path, seen: tuple[Path, ...] = ()) -> tuple[Node, tuple[Path, ...]]:
    """A config's tree over those that it extends, with paths as seen from its folder; and all their files."""
    root = parse_tree(read_text(path))
    if not isinstance(root, Entries) or "extends" not in root.entries:
        return root, (path,)
    named = root.entries["extends"].value
    if not isinstance(named, Scalar) or named.is_null:
        raise InputError(
            "`extends` must be the path of one config", at=named.at, hint="`extends: ../base.yaml`"
        )
    base, seen = path.parent / os.path.expanduser(named.text), (*seen, path.resolve())
    if base.resolve() in seen or len(seen) == MAX_FILES:
        fault = (
            "leads back to a config that extends it"
            if base.resolve() in seen
            else f"makes over {MAX_FILES} files"
        )
        raise InputError(f"`extends: {named.text}` {fault}", at=named.at, hint="remove it from one of them")
    try:
        below, files = read_extended(base, seen)
    except InputError as error:
        error.at = error.at or named.at
        raise
    if not isinstance(below, Entries):
        raise InputError(f"{base} is no mapping, so it cannot be extended", at=below.at)
    own = Entries(root.at, {key: it for key, it in root.entries.items() if key != "extends"})
    below = cast(Entries, _seen_from(below, os.path.dirname(os.path.expanduser(named.text))))
    return _over(below, own), (path, *files)


def with_settings(root: Node, settings: Iterable[str], folder: Path) -> Node:
    """Each is `KEY=VALUE`, with dots in the key and YAML for a value. Paths are from the working folder."""
    for setting in settings if isinstance(root, Entries) else ():
        key, equals, value = setting.partition("=")
        at = Position("--set", 1, 1, len(key), setting if setting.isprintable() else "")
        if not (key.strip() and equals and value.strip()):
            raise InputError("--set takes KEY=VALUE", at=at, hint="for example `--set parallel.tensor=4`")
        # With blanks for the key, so that columns count from the start of the whole.
        node = _with_line(parse_tree(as_text(" " * len(key + equals) + value, Path("--set"))), setting)
        assert isinstance(root, Entries)
        own = _nested(root, (), key.strip().split("."), node, at)
        root = _over(root, _seen_from(own, os.path.relpath(os.curdir, folder.resolve())))
    return root


def _nested(old: Node | None, above: tuple[str, ...], keys: list[str], value: Node, at: Position) -> Node:
    """What to lay over `old`, so that it has the value under these keys."""
    if not keys:
        return value
    key, *rest = [".".join(keys)] if above in _WITH_FREE_KEYS else keys
    if not isinstance(old, Items):
        inner = old.entries[key].value if isinstance(old, Entries) and key in old.entries else None
        return Entries(at, {key: Entry(at, _nested(inner, (*above, key), rest, value, at))})
    if not re.fullmatch("[0-9]{1,6}", key) or int(key) >= len(old.items):
        hint = f"its items are numbered from 0 to {len(old.items) - 1}"
        raise InputError(f"`{'.'.join(above)}` is a list, and has no item `{key}`", at=at, hint=hint)
    items = list(old.items)
    items[int(key)] = _merged(items[int(key)], _nested(items[int(key)], (*above, key), rest, value, at))
    return Items(old.at, tuple(items))


def _with_line(node: Node, line: str) -> Node:
    at = replace(node.at, text=line)
    if isinstance(node, Entries):
        return Entries(
            at,
            {
                key: Entry(replace(it.key_at, text=line), _with_line(it.value, line))
                for key, it in node.entries.items()
            },
        )
    return (
        Items(at, tuple(_with_line(it, line) for it in node.items))
        if isinstance(node, Items)
        else replace(node, at=at)
    )


def _over(below: Entries, above: Node) -> Node:
    given = above.entries if isinstance(above, Entries) else {}
    kept = {key: it for key, it in below.entries.items() if _EXCLUDING.get(key) not in given}
    return _merged(Entries(below.at, kept), above)


def _merged(below: Node, above: Node) -> Node:
    """Mappings merge; anything else replaces. Order decides between rules, so what is above comes last."""
    if not isinstance(below, Entries) or not isinstance(above, Entries):
        return above
    own = {
        key: replace(it, value=_merged(_long_form(key, below.entries[key].value), it.value))
        if key in below.entries
        else it
        for key, it in above.entries.items()
    }
    return Entries(below.at, {key: it for key, it in below.entries.items() if key not in own} | own)


def _long_form(key: str, node: Node) -> Node:
    """So that `quantize.group` can be laid over `quantize: int4`."""
    is_short = key == "quantize" and isinstance(node, Scalar)
    return Entries(node.at, {"format": Entry(node.at, node)}) if is_short else node


def _seen_from(tree: Node, folder: str, above: tuple[str, ...] = ()) -> Node:
    """With `folder` before its relative paths."""
    if isinstance(tree, Entries) and above in ((), ("model",)):
        moved = {
            key: replace(it, value=_seen_from(it.value, folder, (*above, key)))
            for key, it in tree.entries.items()
        }
        return Entries(tree.at, moved)
    if not isinstance(tree, Scalar) or tree.is_null or "://" in tree.text or tree.text.startswith("~"):
        return tree
    is_path = above in (("weights",), ("adapter",)) or (
        above == ("model", "factory") and re.search(r"\.py\s*:", tree.text)
    )
    return replace(tree, text=os.path.join(folder, tree.text)) if is_path else tree
