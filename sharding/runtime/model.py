"""A bundle from Python: `sharding.load`."""

import operator
import os
import warnings
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from sharding.bundle import open_bundle
from sharding.errors import InputError, did_you_mean
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.generation import Generation, Options, joined
from sharding.runtime.engine.pipeline import Stages
from sharding.runtime.engine.service import Service
from sharding.runtime.hosting import Host, Setup
from sharding.runtime.inputs.answers import tool_calls_in
from sharding.runtime.inputs.chat import Message, chat_of
from sharding.runtime.inputs.forward import check_inputs, checked_outputs
from sharding.runtime.inputs.processor import InputProcessor, Prompt
from sharding.runtime.inputs.tokenizer import has_tokenizer
from sharding.theta.layout import Array

Given = str | Sequence[int] | Sequence[Message]  # a text, token ids or a conversation


class Settings(TypedDict, total=False):
    max_new_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    temperature: float
    top_p: float
    top_k: int
    seed: int
    repetition_penalty: float
    beams: int


@dataclass(frozen=True)
class Answer:
    text: str | None  # None if the checkpoint has no tokenizer
    tokens: list[int]  # the new ones
    finish_reason: str  # "stop" or "length"
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as a message has them


def load(
    folder: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    devices: str | Sequence[str] = (),
    cache_tokens: int | None = None,
    speculate: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
) -> "Model":
    """Load a bundle onto its devices. The options are `shardc serve`'s of the same names."""
    setup = Setup(
        open_bundle(Path(folder), None if adapter is None else os.fspath(adapter)),
        None if weights is None else os.fspath(weights),
        [devices] if isinstance(devices, str) else devices,
        warn=warnings.warn,
        speculate=None if speculate is None else os.fspath(speculate),
        draft_tokens=draft_tokens,
    )
    return Model(Host.here(setup), cache_tokens)


class Model:
    """A loaded bundle. Threads may share it, and their requests are then batched together."""

    def __init__(self, host: Host, cache_tokens: int | None) -> None:
        self._host, stack = host, ExitStack()
        self._loaded: tuple[InputProcessor, Service] | Stages | None
        if host.manifest.model.kind == "decoder":
            processor = host.processor(cache_tokens)
            self._loaded = processor, stack.enter_context(host.service(processor.capacity))
        else:
            self._loaded = stack.enter_context(host.launch(PoolSizes()))
        self._unload = weakref.finalize(self, stack.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the devices' memory. Requests that are still running raise an error."""
        self._loaded = None
        self._unload()

    def generate(self, prompts: str | Iterable[Given], **settings: Unpack[Settings]) -> list[Answer]:
        """An answer for each prompt, in order. There may be any number of them."""
        return self._answers(
            [_prompt(it) for it in ([prompts] if isinstance(prompts, str) else prompts)], settings
        )

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **settings: Unpack[Settings],
    ) -> Answer:
        """The assistant's next message. `tools` are as in OpenAI's API."""
        return self._answers([chat_of(messages, tools)], settings)[0]

    def _answers(self, given: Sequence[Prompt], settings: Settings) -> list[Answer]:
        processor, service = self._decoder()
        as_text = bool(settings.get("stop")) or has_tokenizer(processor.files)
        rows = processor.prepare_all(given, _options(processor, settings, as_text))
        with closing(service.pieces(rows, streams=False)) as pieces:
            list(pieces)
        return [
            Answer(
                row.text if as_text else None,
                row.tokens,
                str(row.finish),
                joined(row.parts, "reasoning") or None,
                tool_calls_in(row.parts),
            )
            for row in rows
        ]

    def stream(self, prompt: Given, **settings: Unpack[Settings]) -> Generator[str, None, None]:
        """The text as it comes. Leaving the loop cancels the rest."""
        processor, _ = self._decoder()
        return self._texts(processor.prepare(_prompt(prompt), _options(processor, settings, as_text=True)))

    def forward(self, /, **inputs: ArrayLike) -> dict[str, Array]:
        """The outputs of a model that is no decoder, by name."""
        manifest, loaded = self._host.manifest, self._open()
        if isinstance(loaded, tuple):
            raise InputError(f"this {manifest.model.family} model is a decoder", hint="call `generate`")
        arrays = {name: np.asarray(it) for name, it in inputs.items()}
        if "input_ids" in arrays and any(spec.name == "attention_mask" for spec in manifest.model.inputs):
            arrays.setdefault("attention_mask", np.ones(arrays["input_ids"].shape, np.int32))
        given = check_inputs(manifest, arrays)
        return checked_outputs(manifest.model, given, loaded.submit("forward", given).result(), warnings.warn)

    def _texts(self, rows: Sequence[Generation]) -> Generator[str, None, None]:
        with closing(self._decoder()[1].pieces(rows)) as pieces:
            yield from (piece.text for piece in pieces if piece.text)

    def _open(self) -> tuple[InputProcessor, Service] | Stages:
        if self._loaded is None:
            raise InputError("the model is closed")
        return self._loaded

    def _decoder(self) -> tuple[InputProcessor, Service]:
        if not isinstance(loaded := self._open(), tuple):
            family = self._host.manifest.model.family
            raise InputError(f"this {family} model generates no tokens", hint="call `forward`")
        return loaded


def _prompt(given: Any) -> Prompt:
    if isinstance(given, str):
        return given
    try:
        items = list(given)
        return chat_of(items) if items and isinstance(items[0], Mapping) else list(map(operator.index, items))
    except TypeError:
        raise InputError(
            f"a prompt is a text, a list of token ids or a list of messages, not {given!r:.60}",
            hint="`generate` takes a list of prompts",
        ) from None


def _options(processor: InputProcessor, settings: Settings, as_text: bool) -> Options:
    rest: dict[str, Any] = dict(settings)
    for name in rest.keys() - Settings.__annotations__.keys():
        raise TypeError(
            f"unknown setting `{name}`; {did_you_mean(name, Settings.__annotations__) or 'see Settings'}"
        )
    most, stop, ignore_eos = (rest.pop(name, None) for name in ("max_new_tokens", "stop", "ignore_eos"))
    if most is not None and operator.index(most) < 1:
        raise InputError(f"`max_new_tokens` must be at least 1, not {most}")
    stop = [stop] if isinstance(stop, str) else list(stop or ())
    beams = operator.index(rest.pop("beams", 1))
    sampling = processor.defaults.greedy().but(**rest)
    return Options(sampling, most, stop=stop, ignore_eos=bool(ignore_eos), as_text=as_text, beams=beams)
