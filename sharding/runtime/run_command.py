"""What `shardc run` does: from a request in words and files to its results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from sharding.bundle import Bundle
from sharding.bundle.manifest import Manifest
from sharding.bundle.side_files import SideFiles
from sharding.frontends.fit import weights_unless_packed
from sharding.ir.paging import Room
from sharding.runtime.device.assignment import parse_device_map
from sharding.runtime.device.loaded import Values
from sharding.runtime.distributed.world import current_world
from sharding.runtime.engine.chat import Chat
from sharding.runtime.engine.defaults import read_defaults
from sharding.runtime.engine.forward import forward
from sharding.runtime.engine.generate import Generation, Request, check_decoder, generate
from sharding.runtime.engine.pipeline import Launch, Pipeline, load_pipeline
from sharding.runtime.engine.text import Codec, TextStream
from sharding.runtime.tensor_files import check_outputs, read_inputs, write_outputs
from sharding.theta import Theta

T = TypeVar("T")
Progress = Callable[[], AbstractContextManager[Callable[[str], None]]]  # yields what names the current step


@dataclass(frozen=True)
class Setup:
    bundle: Bundle
    weights: str | None = None  # in place of the bundle's own
    devices: Sequence[str] = ()  # as `--device` takes them
    outputs: Path | None = None
    progress: Progress = lambda: nullcontext(lambda step: None)
    warn: Callable[[str], None] = lambda message: None


@dataclass(frozen=True)
class Prompts:
    """Texts or rows of tokens, and how to continue them."""

    texts: Sequence[str] = ()
    tokens: Sequence[Sequence[int]] = ()
    chat: bool = False
    max_new_tokens: int | None = None
    ignore_eos: bool = False
    sampling: Mapping[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Completion:
    generation: Generation
    texts: list[str] | None


def complete(setup: Setup, prompts: Prompts, show: Callable[[str], None] | None = None) -> Completion | None:
    """Continue the prompts, and `show` the first one's text as it comes. None in torchrun's followers."""
    check_decoder(setup.bundle.manifest)

    def job(theta: Theta | None, launch: Launch) -> Completion:
        if setup.outputs:
            check_outputs(setup.outputs)
        files = SideFiles(setup.bundle, theta)
        codec, defaults = Codec(files) if prompts.texts else None, read_defaults(files)
        for message in defaults.warnings:
            setup.warn(message)
        rows = _encode(codec, prompts.texts, prompts.chat) if codec else prompts.tokens
        stop = defaults.ends.union(codec.end_of_turn() if codec and prompts.chat else ())
        sampling = defaults.greedy.but(**prompts.sampling)
        request = Request(
            rows,
            prompts.max_new_tokens,
            () if prompts.ignore_eos else stop,
            sampling,
            setup.outputs is not None,
        )
        streams = [TextStream(codec, () if prompts.chat else row) for row in rows] if codec else []
        texts = [""] * len(streams)

        def add(row: int, text: str) -> None:
            texts[row] += text
            if show and row == 0:
                show(text)

        generation = generate(
            setup.bundle,
            request,
            launch,
            lambda row, token: add(row, streams[row].add(token)) if streams else None,
        )
        for row, stream in enumerate(streams):
            add(row, stream.rest())
        if setup.outputs and generation.logits is not None:
            write_outputs(setup.outputs, {"tokens": generation.padded_tokens(), "logits": generation.logits})
        return Completion(generation, texts or None)

    return _do(setup, job)


def _encode(codec: Codec, texts: Sequence[str], chat: bool) -> list[list[int]]:
    return [codec.encode(Chat.asking(it) if chat else it, f"prompt {n}") for n, it in enumerate(texts, 1)]


def takes_text(manifest: Manifest) -> bool:
    """Whether it has a `forward` that --prompt can call."""
    return manifest.model.kind == "forward" and any(it.name == "input_ids" for it in manifest.model.inputs)


def run_inputs(
    setup: Setup, inputs: Path | None, texts: Sequence[str] = (), chat: bool = False
) -> Values | None:
    """Call `forward` on a file's tensors, or on texts. Under torchrun, only the leader has results."""

    def job(theta: Theta | None, launch: Launch) -> Values:
        if setup.outputs:
            check_outputs(setup.outputs, inputs)
        if inputs:
            given = read_inputs(inputs)
        else:
            codec = Codec(SideFiles(setup.bundle, theta))
            encoded = codec.padded(_encode(codec, texts, chat))
            given = {
                it.name: encoded[it.name] for it in setup.bundle.manifest.model.inputs if it.name in encoded
            }
        results = forward(setup.bundle, given, launch, setup.warn)
        if setup.outputs:
            write_outputs(setup.outputs, results)
        return results

    return _do(setup, job)


def _do(setup: Setup, job: Callable[[Theta | None, Launch], T]) -> T | None:
    def announced(theta: Theta | None, launch: Launch) -> T:
        for message in theta.checkpoint.warnings if theta is not None else ():
            setup.warn(message)
        return job(theta, partial(_with_progress, setup.progress, launch))

    bundle = setup.bundle
    device_map = parse_device_map(setup.devices, bundle.manifest)
    if world := current_world():
        world.device_ids(bundle.manifest)  # a wrong size need not wait for torch
        from sharding.runtime.distributed.cluster import run_in_world

        return run_in_world(world, bundle, setup.weights, device_map, announced)
    theta = weights_unless_packed(bundle, setup.weights)
    return announced(theta, partial(load_pipeline, bundle, theta, device_map))


@contextmanager
def _with_progress(progress: Progress, launch: Launch, room: Room) -> Iterator[Pipeline]:
    with ExitStack() as loaded:
        with progress() as report:
            report("loading the model")
            pipeline = loaded.enter_context(launch(room))
        yield pipeline
