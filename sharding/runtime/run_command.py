"""What `shardc run` does: from a request in words and files to its results."""

from collections.abc import Callable, Iterator, Sequence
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
from sharding.runtime.engine.forward import forward
from sharding.runtime.engine.generate import Generation, Request, check_decoder, generate
from sharding.runtime.engine.pipeline import Launch, Pipeline, load_pipeline
from sharding.runtime.engine.sampling import Sampling
from sharding.runtime.engine.text import Codec, end_tokens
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
    sampling: Sampling = field(default_factory=Sampling)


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
        codec = Codec(files, chat=prompts.chat) if prompts.texts else None
        rows = codec.encode(prompts.texts) if codec else prompts.tokens
        stop = () if prompts.ignore_eos else end_tokens(files).union(codec.end_of_turn() if codec else ())
        request = Request(rows, prompts.max_new_tokens, stop, prompts.sampling, setup.outputs is not None)
        if codec and show:
            stream = codec.stream()
            generation = generate(
                setup.bundle,
                request,
                launch,
                lambda row, token: show(stream.add(token)) if row == 0 else None,
            )
            show(stream.rest())
        else:
            generation = generate(setup.bundle, request, launch)
        if setup.outputs and generation.logits is not None:
            write_outputs(setup.outputs, {"tokens": generation.padded_tokens(), "logits": generation.logits})
        return Completion(generation, [codec.decode(row) for row in generation.tokens] if codec else None)

    return _do(setup, job)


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
            encoded = Codec(SideFiles(setup.bundle, theta), chat=chat).encode_padded(texts)
            given = {
                it.name: encoded[it.name] for it in setup.bundle.manifest.model.inputs if it.name in encoded
            }
        results = forward(setup.bundle, given, launch)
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
