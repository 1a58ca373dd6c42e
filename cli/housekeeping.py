"""Commands about this installation rather than about a model."""

from dataclasses import asdict

import click
from rich.table import Table

from sharding.targets import NAMES, PRODUCTS, all_targets

from .terminal import json_option, out, print_json

LIST_WIDTH = 80


@click.command()
@json_option
def targets(as_json: bool) -> None:
    """List the targets, and the devices and NUMA nodes found here.

    Any target compiles on any machine. A device is needed only to run a bundle.

    \b
    Example:
      shardc targets
    """
    from sharding.runtime.device.discovery import find_devices, find_nodes

    devices, nodes = find_devices(), find_nodes()
    if as_json:
        found = {"devices": list(map(asdict, devices)), "nodes": list(map(asdict, nodes))}
        print_json({"targets": [str(it) for it in all_targets()], **found})
        return

    table = _table("target", "NAME", "also")
    for kind, names in NAMES.items():
        form = f"{kind}:NAME" if all(names) else f"{kind}[:NAME]" if any(names) else kind
        products = [name for of, group in PRODUCTS.items() if of.startswith(f"{kind}:") for name in group]
        table.add_row(form, " ".join(filter(None, names)), " ".join(products))
    out.print(table, width=min(out.width, LIST_WIDTH))

    table = _table("runs", "device found here", "")
    for device in devices:
        table.add_row(device.kind, device.uri, device.description)
    out.print()
    out.print(table)

    table = _table("NUMA node", "cores", "CPUs")
    for node in nodes:
        table.add_row(str(node.node), str(node.cores), node.cpus)
    out.print()
    out.print(table)


@click.command()
@click.option("--clear", is_flag=True, help="Delete the cache's own files, and nothing else in its folder.")
@json_option
def cache(clear: bool, as_json: bool) -> None:
    """Show or clear the compile cache.

    SHARDC_CACHE names its folder. When it is full, the entries used longest ago go first.

    \b
    Example:
      shardc cache --clear
    """
    from sharding.cache import CompileCache
    from sharding.config.memory import format_bytes

    store = CompileCache()
    if clear:
        store.clear()
    usage = store.usage()
    if as_json:
        print_json({**asdict(usage), "folder": str(usage.folder)})
        return
    out.print(f"folder   {usage.folder}")
    out.print(f"entries  {usage.entries}")
    out.print(f"size     {format_bytes(usage.bytes)} of at most {format_bytes(usage.limit)}")


def _table(*headers: str) -> Table:
    table = Table(*headers, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    return table
