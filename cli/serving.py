"""`serve`."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import click

from .failures import SIGNALLED
from .running import (
    adapter_option,
    bundle_argument,
    device_option,
    draft_tokens_option,
    prepare_for_text,
    speculate_option,
    weights_option,
)

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")


def _origins(_context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> list[str]:
    """As a browser sends them."""
    origins = [
        re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", it.strip().lower().rstrip("/"))
        for it in given
    ]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise click.BadParameter(
                f"`{origin}` is not an origin such as https://example.com or http://localhost:3000"
            )
    return origins


@click.command()
@bundle_argument
@click.option("--host", default="127.0.0.1", show_default=True, metavar="H", help="The address to listen on.")
@click.option(
    "--port",
    default=8000,
    show_default=True,
    type=click.IntRange(0, 65535),
    metavar="P",
    help="0 takes a free one.",
)
@click.option(
    "--api-key",
    envvar="SHARDC_API_KEY",
    show_envvar=True,
    metavar="K",
    help="Refuse requests without this key.",
)
@click.option("--name", metavar="MODEL", help="What clients call the model.  [default: DIR's name]")
@click.option(
    "--cache-tokens",
    type=click.IntRange(1),
    metavar="N",
    help="The size of the cache that all requests share.  [default: as planned]",
)
@click.option(
    "--max-requests",
    default=2048,
    show_default=True,
    type=click.IntRange(1),
    metavar="N",
    help="Refuse requests while so many run or wait.",
)
@click.option(
    "--shutdown-timeout",
    default=20,
    show_default=True,
    type=click.IntRange(0),
    metavar="S",
    help="After a signal, open requests have so many seconds to finish.",
)
@click.option(
    "--fit-max-tokens",
    is_flag=True,
    help="Give a request that asks for more new tokens than fit as many as do, and no error.",
)
@click.option(
    "--chat-template",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A Jinja template in place of the checkpoint's.",
)
@click.option(
    "--cors",
    "origins",
    metavar="ORIGIN",
    multiple=True,
    callback=_origins,
    help="Let pages of this origin, or with * of any, call it from a browser. Repeats.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="Of the lines on stderr.",
)
@speculate_option
@draft_tokens_option
@weights_option
@adapter_option
@device_option
@click.pass_context
def serve(
    context: click.Context,
    folder: Path,
    host: str,
    port: int,
    api_key: str | None,
    name: str | None,
    cache_tokens: int | None,
    max_requests: int,
    shutdown_timeout: int,
    fit_max_tokens: bool,
    chat_template: Path | None,
    origins: list[str],
    log_format: str,
    speculate: str | None,
    draft_tokens: int | None,
    weights: str | None,
    adapter: str | None,
    devices: tuple[str, ...],
) -> None:
    """Answer OpenAI's and Anthropic's HTTP APIs with a bundle.

    \b
    Example:
      shardc serve bundle --name smol
      torchrun --nproc-per-node 4 --no-python shardc serve bundle
    """
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        context.fail("--api-key must be one word of ASCII characters")

    from sharding.bundle import open_bundle
    from sharding.runtime.hosting import Setup
    from sharding.runtime.prompt_files import read_template
    from sharding.runtime.server import serving
    from sharding.runtime.server.app import Policy
    from sharding.runtime.server.logs import log, logging_to_stderr

    def progress() -> "nullcontext[Callable[[str], None]]":
        return nullcontext(lambda step: log("loading", step))

    def prepare() -> Setup:
        bundle = open_bundle(folder, adapter)
        prepare_for_text()
        return Setup(bundle, weights, devices, progress, serving.warn, speculate, draft_tokens)

    template = read_template(chat_template) if chat_template else None
    policy = Policy(
        name or folder.resolve().name,
        api_key,
        max_requests,
        shutdown_timeout,
        origins,
        template,
        fit_max_tokens,
    )
    with logging_to_stderr(as_json=log_format == "json"):
        signal = serving.serve(prepare, serving.Address(host, port), policy, cache_tokens)
    if signal:
        context.exit(SIGNALLED + signal)
