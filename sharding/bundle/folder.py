"""Writing a bundle's folder so that it is always the old bundle or the new one, whole."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sharding.bundle.encoding import encode
from sharding.bundle.manifest import MANIFEST, Manifest
from sharding.bundle.swap import exchange, flush, locked
from sharding.errors import InputError, ShardcError
from sharding.files import unwritable_parent

_GENERATED = re.compile(r"manifest\.json|device\d+\.(vmfb|irpa|mlir)")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ELSEWHERE = "choose a new or empty folder with -o"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_bytes(encode(manifest))


def check_destination(destination: Path, protect: Iterable[Path]) -> None:
    """Refuse a place where a bundle would destroy something, or cannot be written.

    The bundle may neither hold nor lie within any of the files and folders in `protect`. But a checkpoint's
    folder that has other inputs in it, such as the config, is the user's project, and may gain a subfolder.
    """
    real = Path(os.path.realpath(destination))
    places = {place: path for path in protect for place in _places(path)}
    projects = {folder for it in places if it.suffix != ".safetensors" for folder in it.parents}
    for place, path in places.items():
        if place.is_relative_to(real) or (real.is_relative_to(place) and place not in projects):
            raise InputError(
                f"writing the bundle to {destination} would change {path}, which is an input",
                hint="choose a folder apart from the checkpoint and the other inputs",
            )
    if os.path.lexists(real):
        _check_replaceable(destination, real)
    if parent := unwritable_parent(real):
        raise InputError(f"cannot make {destination}: {parent} is not a writable folder", hint=_ELSEWHERE)


def _places(path: Path) -> set[Path]:
    """A file in a Hugging Face cache is a symlink: both the link and its target count."""
    link = {Path(os.path.realpath(path.parent), path.name)} if path.is_symlink() else set()
    return {Path(os.path.realpath(path)), *link}


def _check_replaceable(destination: Path, real: Path) -> None:
    if not real.is_dir():
        raise InputError(f"{destination} exists and is not a folder", hint=_ELSEWHERE)
    if any(real.iterdir()) and _listed_files(real) is None:
        raise InputError(f"{destination} is not empty and is not a bundle, so it is kept", hint=_ELSEWHERE)
    if os.path.ismount(real) or Path.cwd().is_relative_to(real):
        what = "is a mount point" if os.path.ismount(real) else "holds the current directory"
        raise InputError(
            f"{destination} {what}, and a bundle's folder is replaced as a whole",
            hint=f"choose a folder inside it, such as {destination / 'bundle'}",
        )


def _listed_files(folder: Path) -> set[str] | None:
    """The extra files that the folder's manifest lists, whatever its version. None if it is no bundle."""
    with suppress(OSError, ValueError, RecursionError, TypeError, KeyError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if isinstance(manifest, dict) and {"version", "shardc", "stages"} <= set(manifest):
            return {file["name"] for file in manifest.get("files", ())}
    return None


@contextmanager
def writing(destination: Path, protect: Iterable[Path]) -> Iterator[Path]:
    """Yield an empty folder, which becomes `destination` in one step if the block ends well.

    A second writer waits for the first. Files that the user put into the old bundle stay.
    """
    protect = tuple(protect)
    check_destination(destination, protect)
    real = Path(os.path.realpath(destination))
    lock, new, old = (real.with_name(f".{real.name}.shardc-{role}") for role in ("lock", "new", "old"))
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with locked(lock):
            _tidy(real, new, old)
            try:
                new.mkdir()
                yield new
                check_destination(destination, protect)  # a long export gives it time to change
                _publish(real, new, old)
            finally:
                _tidy(real, new, old)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise ShardcError(
            f"cannot write the bundle {destination}: {os.strerror(error.errno).lower()}",
            hint="free some space, or choose another disk with -o; what was there is unchanged",
        ) from None


def _publish(real: Path, new: Path, old: Path) -> None:
    for path in (*new.iterdir(), new):
        flush(path)
    if real.exists():
        _keep_users_files(real, new)
        shutil.copymode(real, new)
        if not exchange(real, new):
            real.rename(old)
            new.rename(real)
    else:
        new.rename(real)
    flush(real.parent)


def _keep_users_files(real: Path, new: Path) -> None:
    listed = _listed_files(real) or set()
    for entry in real.iterdir():
        if entry.name in listed or _GENERATED.fullmatch(entry.name):
            continue
        if os.path.lexists(new / entry.name):
            raise InputError(f"the new bundle would overwrite {entry}", hint="move that file away first")
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=_link)
        else:
            _link(entry, new / entry.name)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _tidy(real: Path, new: Path, old: Path) -> None:
    """Remove what a writer left, and undo a swap that stopped between its two renames."""
    if old.exists() and not real.exists():
        old.rename(real)
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
