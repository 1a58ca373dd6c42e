"""huggingface_hub's exceptions, as messages that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError

from huggingface_hub import errors
from huggingface_hub.utils import httpx

from sharding.errors import InputError, ShardcError

FAILURES = (OSError, httpx.HTTPError, JSONDecodeError, errors.XetDownloadError)

_LOGIN = "run `hf auth login` or set HF_TOKEN"


class UnreachableError(ShardcError):
    """The Hub gave no answer about the repository, so what is cached may stand in."""


@contextmanager
def explained(where: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        # A failed download is reported as a file that is not in the cache, with the real reason as its cause.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise _explain(cause or error, where) from error


def _explain(error: BaseException, where: str) -> ShardcError:
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_status(error, where)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UnreachableError(
            f"{where} is not in the cache, and offline mode is on",
            hint="unset HF_HUB_OFFLINE and run this once with a connection",
        )
    if isinstance(error, errors.FileMetadataError | JSONDecodeError):
        return UnreachableError(
            f"the server for {where} does not answer as the Hugging Face Hub does",
            hint="check HF_ENDPOINT and your proxy",
        )
    if isinstance(error, httpx.HTTPError | errors.XetDownloadError):
        return UnreachableError(
            f"the connection to the Hugging Face Hub failed for {where}: {error}",
            hint="check the network and try again; finished downloads are kept",
        )
    return ShardcError(f"cannot download {where}: {error}", hint="check the free space and rights in HF_HOME")


def _explain_status(error: errors.HfHubHTTPError, where: str) -> ShardcError:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{where} is in a gated repository",
            hint=f"accept its terms on its page on the Hub, then {_LOGIN}",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f"{where} names a revision that does not exist", hint="after @ goes a branch, tag or commit"
        )
    if status == 429:
        wait = error.response.headers.get("Retry-After", "")
        return UnreachableError(
            f"the Hugging Face Hub is rate-limiting requests for {where}",
            hint=f"try again in {f'{wait} seconds' if wait.isdecimal() else 'a few minutes'}; "
            f"for a higher limit, {_LOGIN}",
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return InputError(
            f"{where} does not exist, or is private", hint=f"check the spelling; if it is private, {_LOGIN}"
        )
    if status in (401, 403):
        return InputError(
            f"the Hugging Face Hub denied access to {where} (HTTP {status})",
            hint=f"check the name, and that your token is valid and may read it: {_LOGIN}",
        )
    return UnreachableError(
        f"the Hugging Face Hub answered HTTP {status} for {where}", hint="try again later"
    )
