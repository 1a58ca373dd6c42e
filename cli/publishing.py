"""`push`, and a bundle as `inspect` shows it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .running import bundle_argument
from .terminal import json_option, out, plain_table, print_json, progress, warn

if TYPE_CHECKING:
    from sharding.bundle import Bundle


@click.command()
@bundle_argument
@click.argument("address", metavar="hf://ORG/NAME")
@click.option("--public", is_flag=True, help="Let anyone fetch it.  [default: private]")
@json_option
def push(folder: Path, address: str, public: bool, as_json: bool) -> None:
    """Publish a bundle on the Hugging Face Hub, and print the address of its commit.

    \b
    Example:
      shardc push packed hf://my-org/my-bundle
      shardc serve hf://my-org/my-bundle
    """
    from sharding.bundle import open_bundle, publishing

    with progress() as report:
        pushed = publishing.push(open_bundle(folder), address, public, report, warn)
    if as_json:
        print_json({"bundle": pushed})
    else:
        out.print(pushed)


def print_bundle(bundle: "Bundle", as_json: bool) -> None:
    from sharding.config.memory import format_bytes
    from sharding.frontends.bundle_facts import bundle_document

    facts = bundle_document(bundle)
    if as_json:
        print_json(facts)
        return
    weights, limits = facts["weights"], ", ".join(f"{name} {it}" for name, it in facts["limits"].items())
    held = "packed" if facts["packed"] else "read from the checkpoint"
    lines = {
        "bundle": f"{facts['bundle']}, by shardc {facts['shardc']} for IREE {facts['iree']}",
        "model": f"{facts['family']}, {facts['layers']} layers, {facts['dtype']}, {limits}",
        "weights": f"{format_bytes(facts['weight_bytes'])}, {held}",
        "replicas": facts["replicas"] > 1 and f"{facts['replicas']}, each with these weights and devices",
        "checkpoint": weights["location"],
        "adapter": weights["adapter"],
        "quantize": weights["quantize"] and json.dumps(weights["quantize"]).strip('"'),
        "identity": weights["identity"] or "unknown, since the checkpoint is not at hand",
        "reference": facts["reference"] and "recorded, so `verify` needs no checkpoint",
    }
    for name, text in lines.items():
        if text:
            out.print(f"{name:<12}{text}")
    figures = ["device", "weights", "module"]
    table = plain_table(["stage", "layers", "target", *figures, "packed"], figures)
    groups = (
        (name, group)
        for index, stage in enumerate(facts["stages"])
        for name, group in ((str(index), stage), (f"{index}, experts", stage["experts"]))
        if group
    )
    for name, stage in groups:
        about = [name, "{}-{}".format(*stage["layers"]), stage["target"]]
        for rank, device in enumerate(stage["devices"]):
            sizes = (
                format_bytes(it) if it else "" for it in (device["weight_bytes"], device["module_bytes"])
            )
            packed = "yes" if device["packed"] else "no"
            table.add_row(*([""] * len(about) if rank else about), str(device["id"]), *sizes, packed)
    out.print()
    out.print(table)
