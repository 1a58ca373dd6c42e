"""`run` and `pack`."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .collection import no_garbage_collection
from .failures import WANTS_JSON
from .terminal import err, inert, json_option, print_json, progress, warn

if TYPE_CHECKING:
    from sharding.runtime.device.loaded import Values
    from sharding.runtime.inputs.processor import Prompt
    from sharding.runtime.run_command import Completion

weights_option = click.option(
    "--weights", metavar="PATH", help="The checkpoint, if it has moved, or a fine-tune of it."
)
adapter_option = click.option(
    "--adapter",
    metavar="PATH",
    help="Merge this PEFT LoRA, from a folder or hf://, in place of the config's.",
)
device_option = click.option(
    "--device",
    "devices",
    metavar="[ID=]URI",
    multiple=True,
    help="Run device ID, or every device, on this IREE device, such as cuda://1. Repeats.",
)
speculate_option = click.option(
    "--speculate",
    metavar="off|ngram|mtp|DRAFT_DIR",
    help="Guess tokens, and check several in one step.  [default: mtp if the bundle has it]",
)
draft_tokens_option = click.option(
    "--draft-tokens", type=int, metavar="K", help="So many guesses for each step.  [default: it adapts]"
)
bundle_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))

_FILE = click.Path(path_type=Path)
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "repetition_penalty")
_GENERATION_ONLY = ("max_new_tokens", "ignore_eos", "stop", "beams", "images", *_SAMPLING)
_SOURCES = ("texts", "tokens", "inputs", "prompts", "messages", "interactive", "sounds")


def prepare_for_text() -> None:
    """Import transformers before torchrun's setup imports torch. Only the leader reads text."""
    from sharding.frontends.tokenizing import import_transformers_without_torch
    from sharding.runtime.distributed.world import LEADER, current_world

    if (world := current_world()) is None or world.process == LEADER:
        with no_garbage_collection():
            import_transformers_without_torch()


def _token_rows(_context: click.Context, _: click.Parameter, rows: tuple[str, ...]) -> list[list[int]]:
    for row in rows:
        if not re.fullmatch(r"\s*-?\d{1,18}\s*(,\s*-?\d{1,18}\s*)*", row):
            raise click.BadParameter(f"`{row}` is not a list of token ids such as 1,2,3")
    return [[int(token) for token in row.split(",")] for row in rows]


def _device_ids(_context: click.Context, _: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = [re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", item) for item in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise click.BadParameter(f"`{text}` is not a list of devices such as 0,1 or 0-7")
    return [id for ids in ranges for id in ids]


@click.command()
@bundle_argument
@click.option(
    "--prompt",
    "texts",
    metavar="TEXT",
    multiple=True,
    help="A text to continue, or to encode. Repeats for a batch.",
)
@click.option(
    "--tokens", metavar="1,2,3", multiple=True, callback=_token_rows, help="Token ids. Repeats for a batch."
)
@click.option("--prompts", metavar="FILE", help="Prompts as JSON lines; - is stdin.")
@click.option("--messages", metavar="FILE", help="A conversation to answer, as JSON; - is stdin.")
@click.option("--interactive", is_flag=True, help="Hold a conversation, a line at a time.")
@click.option("--audio", "sounds", type=_FILE, multiple=True, metavar="FILE", help="Transcribe it. Repeats.")
@click.option(
    "--language", metavar="CODE", help="That of the sound, such as en.  [default: the model finds it]"
)
@click.option("--image", "images", type=_FILE, multiple=True, metavar="FILE", help="With --prompt. Repeats.")
@click.option("--inputs", type=click.Path(path_type=Path), metavar="FILE", help="Named inputs of `forward`.")
@click.option(
    "--outputs",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write tokens and logits, or the results of `forward`, as safetensors.",
)
@click.option("--chat", is_flag=True, help="Put each prompt into the checkpoint's chat template.")
@click.option("--system", metavar="TEXT", help="The system message. Implies --chat.")
@click.option(
    "--prompt-name", metavar="NAME", help="Which of an embedding model's prompts precedes each text."
)
@click.option("--max-new-tokens", type=int, metavar="N", help="Stop after N tokens.  [default: 64]")
@click.option("--stop", metavar="TEXT", multiple=True, help="Stop before this text. Repeats.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end-of-text token.")
@click.option("--temperature", type=float, metavar="T", help="Sample at this temperature.  [default: greedy]")
@click.option("--top-p", type=float, metavar="P", help="Sample among the likeliest tokens that add up to P.")
@click.option("--top-k", type=int, metavar="K", help="Sample among the K likeliest tokens.")
@click.option(
    "--repetition-penalty",
    type=float,
    metavar="R",
    help="Above 1, avoid tokens that came before.  [default: the checkpoint's]",
)
@click.option("--beams", type=int, metavar="N", help="Search with N beams.")
@click.option("--seed", type=int, metavar="N", help="Make sampling repeatable.")
@speculate_option
@draft_tokens_option
@weights_option
@adapter_option
@device_option
@json_option
def run(
    folder: Path,
    texts: tuple[str, ...],
    tokens: list[list[int]],
    prompts: str | None,
    messages: str | None,
    interactive: bool,
    sounds: tuple[Path, ...],
    language: str | None,
    images: tuple[Path, ...],
    beams: int | None,
    inputs: Path | None,
    outputs: Path | None,
    chat: bool,
    system: str | None,
    prompt_name: str | None,
    max_new_tokens: int | None,
    stop: tuple[str, ...],
    ignore_eos: bool,
    speculate: str | None,
    draft_tokens: int | None,
    weights: str | None,
    adapter: str | None,
    devices: tuple[str, ...],
    as_json: bool,
    **sampling: float | None,
) -> None:
    """Run a bundle: generate text or tokens, or call `forward` on a file of inputs.

    \b
    Example:
      shardc run bundle --chat --prompt "Why is the sky blue?"
      shardc run bundle --interactive --system "Answer briefly."
      shardc run bundle --prompt "What is this?" --image cat.jpg
      shardc run bundle --audio talk.mp3
      shardc run bundle --prompts prompts.jsonl --json
      shardc run bundle --tokens 1,2,3 --tokens 4,5 --outputs logits.safetensors
      shardc run bundle --inputs in.safetensors --outputs out.safetensors
      torchrun --nproc-per-node 4 --no-python shardc run bundle --prompt Hello
    """
    from sharding.runtime.distributed.world import LEADER, current_world

    context = click.get_current_context()
    if (world := current_world()) and world.process != LEADER:
        context.meta[WANTS_JSON] = False  # stdout is the leader's, also on a failure
    _check_usage(context)
    if stop or not (tokens or inputs) or (speculate and Path(speculate).is_dir()):
        prepare_for_text()

    from sharding.bundle import open_bundle
    from sharding.runtime.hosting import Setup
    from sharding.runtime.inputs.forward import takes_text
    from sharding.runtime.prompt_files import read_messages, read_prompts
    from sharding.runtime.run_command import Asked, complete, converse, run_forward, transcribe

    def read() -> Sequence["Prompt"]:
        return (
            read_prompts(prompts) if prompts else [read_messages(messages)] if messages else texts or tokens
        )

    setup = Setup(open_bundle(folder, adapter), weights, devices, progress, warn, speculate, draft_tokens)
    asked = Asked(
        chat, system, max_new_tokens, ignore_eos, stop, sampling, beams, images, prompt_name, _print_reasoning
    )
    show = None if as_json else _print_text
    if sounds:
        if completion := transcribe(setup, sounds, asked, language, show):
            _print_completion(completion, as_json)
    elif interactive:
        converse(setup, _typed_lines(), asked, _print_text)
    elif outputs and (inputs or (not tokens and takes_text(setup.bundle.manifest))):
        _refuse_generation_options(context, "a model that generates nothing")
        if results := run_forward(setup, inputs or read, asked, outputs):
            _print_results(results, as_json)
    elif completion := complete(setup, read, asked, outputs, show):
        _print_completion(completion, as_json)


def _check_usage(context: click.Context) -> None:
    given = context.params
    if sum(bool(given[name]) for name in _SOURCES) != 1:
        context.fail(
            "give one of --prompt, --tokens and --inputs, or --prompts, --messages, --interactive or --audio"
        )
    if given["images"] and not given["texts"]:
        context.fail("--image needs --prompt")
    if given["prompt_name"] is not None and not (given["texts"] or given["prompts"]):
        context.fail("--prompt-name needs --prompt or --prompts")
    if given["language"] and not given["sounds"]:
        context.fail("--language needs --audio")
    if given["sounds"] and any(given[name] for name in ("chat", "system", "stop", "outputs")):
        context.fail("--audio does not go with --chat, --system, --stop or --outputs")
    if given["inputs"]:
        if not given["outputs"]:
            context.fail("--inputs needs --outputs")
        _refuse_generation_options(context, "--inputs")
    if (given["chat"] or given["system"] is not None) and (given["tokens"] or given["inputs"]):
        context.fail(f"--{'chat' if given['chat'] else 'system'} needs --prompt")
    if given["interactive"] and (given["outputs"] or given["as_json"]):
        context.fail("--interactive does not go with --outputs or --json")


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def _refuse_generation_options(context: click.Context, other: str) -> None:
    for name in _GENERATION_ONLY:
        if context.params[name] not in (None, ()) and context.params[name] is not False:
            context.fail(f"--{name.replace('_', '-').replace('images', 'image')} does not go with {other}")


def _print_text(text: str) -> None:
    click.echo(inert(text), nl=False)


def _print_reasoning(text: str) -> None:
    err.print(text, style="dim", end="")


def _print_completion(completion: "Completion", as_json: bool) -> None:
    texts, seconds, speed = completion.texts, completion.prefill_seconds, completion.decode_tokens_per_second
    if as_json:
        parts = {"text": texts, "reasoning": completion.reasoning, "tool_calls": completion.tool_calls}
        words = {name: part for name, part in parts.items() if part is not None}
        print_json(
            {
                "tokens": completion.tokens,
                **words,
                "prefill_seconds": seconds,
                "decode_tokens_per_second": speed,
                "drafted_tokens": completion.drafted_tokens,
                "accepted_tokens": completion.accepted_tokens,
            }
        )
        return
    if texts is None:
        click.echo("\n".join(",".join(map(str, row)) for row in completion.tokens))
    else:
        click.echo()  # the texts have been streamed
    notes = [f"prefill {seconds:.2f} s", *[f"decode {speed:.1f} tokens/s"] * bool(speed)]
    if completion.drafted_tokens:
        notes.append(f"{completion.accepted_tokens} of {completion.drafted_tokens} drafts accepted")
    err.print(", ".join(notes), style="dim")


def _print_results(results: "Values", as_json: bool) -> None:
    if as_json:
        print_json(
            {"outputs": {name: {"dtype": it.dtype.name, "shape": it.shape} for name, it in results.items()}}
        )
    else:
        for name, array in results.items():
            _print_text(f"{name}: {array.dtype.name}{list(array.shape)}\n")


@click.command()
@bundle_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR2",
    help="The packed bundle.",
)
@click.option("--devices", "ids", metavar="0,1", callback=_device_ids, help="Pack only these, for one host.")
@click.option("--reference", type=_FILE, metavar="FILE", help="Carry this file of `verify --record` along.")
@weights_option
@adapter_option
def pack(
    folder: Path,
    output: Path,
    ids: list[int] | None,
    reference: Path | None,
    weights: str | None,
    adapter: str | None,
) -> None:
    """Make a bundle that needs nothing outside itself: modules, weights and tokenizer.

    \b
    Example:
      shardc pack bundle -o packed
      shardc pack bundle --devices 8-15 -o second-host
    """
    from sharding.bundle import open_bundle
    from sharding.config.memory import format_bytes
    from sharding.export.pack import pack as pack_bundle

    with progress() as report:
        size = pack_bundle(open_bundle(folder, adapter), output, weights, ids, report, warn, reference)
    err.print(f"packed {format_bytes(size)} into {output}")
