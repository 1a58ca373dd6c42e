"""The `shardc` command."""

from importlib import import_module
from typing import Any

import click

from sharding.errors import InputError, did_you_mean

from .failures import WANTS_JSON, reported

# Each command's module, in the order of use. It is imported on demand, so no command pays for another.
COMMANDS = {
    "inspect": "planning",
    "init": "init_command",
    "plan": "planning",
    "export": "exporting",
    "verify": "exporting",
    "run": "running",
    "serve": "serving",
    "bench": "bench_command",
    "pack": "running",
    "push": "publishing",
    "upgrade": "exporting",
    "targets": "housekeeping",
    "cache": "housekeeping",
    "schema": "planning",
}


def load_command(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f".{COMMANDS[name]}", __package__), name)
    return command


class Shardc(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # click would cut each summary at the end of its line.
        with formatter.section("Commands"):
            formatter.write_dl([(name, load_command(name).get_short_help_str(200)) for name in COMMANDS])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            hint = did_you_mean(args[0], COMMANDS) or f"see `{ctx.command_path} --help`"
            raise InputError(f"unknown command `{args[0]}`", hint=hint)
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[WANTS_JSON] = "--json" in args  # also when the rest of the line does not parse
        with reported(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with reported(ctx):
            return super().invoke(ctx)


def print_versions(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted or context.resilient_parsing:
        return
    from importlib import metadata

    own = "shardc-runtime" if any(metadata.distributions(name="shardc-runtime")) else "shardc"
    for package in (own, "torch", "iree-base-compiler", "iree-base-runtime"):
        try:
            click.echo(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            click.echo(f"{package} is not installed")
    context.exit()


@click.group("shardc", cls=Shardc, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=print_versions,
    help="Show the versions of shardc, torch and IREE.",
)
def main() -> None:
    """Turn a safetensors checkpoint and a YAML file into one IREE module per device.

    \b
    Example:
      shardc init hf://HuggingFaceTB/SmolLM2-135M-Instruct --devices 2 -o plan.yaml
      shardc export plan.yaml -o bundle
      shardc run bundle --prompt "The capital of France is"

    \b
    Shell completion (also zsh_source, fish_source):
      eval "$(_SHARDC_COMPLETE=bash_source shardc)"

    Exit status: 0 done; 1 a check failed; 2 bad input; 3 the compiler, the runtime or the system failed.
    """
