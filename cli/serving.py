"""`serve`."""

from pathlib import Path

import click

from .failures import SIGNALLED
from .running import (
    bundle_argument,
    device_option,
    draft_tokens_option,
    prepare_for_text,
    speculate_option,
    weights_option,
)
from .terminal import err, progress, warn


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
@speculate_option
@draft_tokens_option
@weights_option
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
    speculate: str | None,
    draft_tokens: int | None,
    weights: str | None,
    devices: tuple[str, ...],
) -> None:
    """Answer OpenAI's HTTP API with a bundle.

    \b
    Example:
      shardc serve bundle --name smol
      torchrun --nproc-per-node 4 --no-python shardc serve bundle
    """
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        context.fail("--api-key must be one word of ASCII characters")
    prepare_for_text()

    from sharding.bundle import open_bundle
    from sharding.runtime.hosting import Setup
    from sharding.runtime.server import serving
    from sharding.runtime.server.app import Policy

    setup = Setup(open_bundle(folder), weights, devices, progress, warn, speculate, draft_tokens)
    policy = Policy(name or folder.resolve().name, api_key, max_requests, shutdown_timeout)
    signal = serving.serve(
        setup,
        serving.Address(host, port),
        policy,
        cache_tokens,
        lambda url: err.print(f"serving `{policy.name}` at {url}"),
    )
    if signal:
        context.exit(SIGNALLED + signal)
