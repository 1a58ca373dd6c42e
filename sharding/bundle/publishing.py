"""`push`: a bundle as one commit of a repository on the Hugging Face Hub."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors
from huggingface_hub.utils import validate_repo_id

from sharding.bundle import side_files
from sharding.bundle.manifest import MANIFEST
from sharding.bundle.reading import Bundle
from sharding.bundle.reference import REFERENCE
from sharding.errors import InputError
from sharding.theta.hub_errors import explained
from sharding.theta.source import HUB_PREFIX

_ADDRESS = re.compile(rf"{HUB_PREFIX}([^/@]+/[^/@]+)(?:@(\S+?))?/?")
_OF_A_DEVICE = re.compile(r"device\d+\.(vmfb|irpa)")
_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md", "LICENSE"}


def push(
    bundle: Bundle, address: str, public: bool, report: Callable[[str], None], warn: Callable[[str], None]
) -> str:
    """Gives the address of the commit. Only the files that the manifest lists are sent."""
    repository, branch = _parsed(address)
    _check_complete(bundle)
    report("checking the bundle's files")
    paths = {file.name: bundle.checked(file) for file in bundle.manifest.all_files}
    paths[MANIFEST] = bundle.folder / MANIFEST
    api = HfApi(library_name="shardc")
    with explained(address), _needing_write_access(address):
        api.create_repo(repository, private=not public, exist_ok=True)
        info = api.model_info(repository)
        if info.private is False and not public:
            hint = "pass --public if anyone may have these weights, or choose another name"
            raise InputError(f"{HUB_PREFIX}{repository} exists and is public", hint=hint)
        if info.private and public:
            warn(
                f"{HUB_PREFIX}{repository} exists and stays private; its settings on the hub can change that"
            )
        _check_replaceable(address, info)
        if branch:
            api.create_branch(repository, branch=branch, exist_ok=True)
            _check_replaceable(address, info := api.model_info(repository, revision=branch))
        own = (
            it for it in _names(info) if _OF_A_DEVICE.fullmatch(it) or it in (*side_files.NAMES, REFERENCE)
        )
        stale = [CommitOperationDelete(name) for name in sorted(own) if name not in paths]
        report(f"uploading {len(paths)} files")
        added = [CommitOperationAdd(name, path) for name, path in paths.items()]
        message = f"Bundle of {bundle.manifest.model.family} by shardc {bundle.manifest.shardc}"
        commit = api.create_commit(repository, [*added, *stale], commit_message=message, revision=branch)
    return f"{HUB_PREFIX}{repository}@{commit.oid}"


def _parsed(address: str) -> tuple[str, str | None]:
    found = _ADDRESS.fullmatch(address)
    try:
        validate_repo_id(found[1] if found else "")
    except errors.HFValidationError:
        hint = f"write {HUB_PREFIX}org/name, or {HUB_PREFIX}org/name@branch"
        raise InputError(f"{address} is not the address of a repository", hint=hint) from None
    assert found
    return found[1], None if found[2] == "main" else found[2]


def _check_complete(bundle: Bundle) -> None:
    """Whoever fetches it has none of this machine's files."""
    weights = bundle.manifest.weights
    if bundle.packed:
        if lacking := [it.id for it in bundle.manifest.devices if not it.archive]:
            hint = "pack all the devices together; each host then fetches only its own"
            raise InputError(f"{bundle.folder} holds no weights for device {lacking[0]}", hint=hint)
    elif not all(it.startswith(HUB_PREFIX) for it in (weights.location or "", weights.adapter or HUB_PREFIX)):
        hint = f"push the result of `shardc pack {bundle.folder} -o DIR`"
        raise InputError(f"{bundle.folder} needs weights that are only on this machine", hint=hint)


def _names(info: ModelInfo) -> set[str]:
    return {it.rfilename for it in info.siblings or ()}


def _check_replaceable(address: str, info: ModelInfo) -> None:
    names = _names(info) - _IN_A_NEW_REPOSITORY
    if names and not (MANIFEST in names and any(map(_OF_A_DEVICE.fullmatch, names))):
        message = f"{address} holds `{min(names)}` and is not a bundle, so it is kept"
        raise InputError(message, hint="choose a new or empty repository")


@contextmanager
def _needing_write_access(address: str) -> Iterator[None]:
    try:
        yield
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in (401, 403):
            raise
        raise InputError(
            f"the Hugging Face Hub does not let you write to {address} (HTTP {error.response.status_code})",
            hint="run `hf auth login` or set HF_TOKEN, with a token that may write there",
        ) from None
