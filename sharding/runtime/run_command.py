"""What `shardc run` does: from a request in words and files to its results."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from sharding.errors import InputError
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.capacity import TooLong, check_decoder
from sharding.runtime.engine.generation import Generation, Options, Part, joined
from sharding.runtime.engine.service import Service
from sharding.runtime.hosting import Host, Setup, host_job
from sharding.runtime.inputs.answers import tool_calls_in
from sharding.runtime.inputs.chat import Chat, Message
from sharding.runtime.inputs.forward import check_inputs, checked_outputs, takes_text
from sharding.runtime.inputs.images import WithImages
from sharding.runtime.inputs.processor import InputProcessor, Prompt
from sharding.runtime.inputs.text_encoder import TextEncoder
from sharding.runtime.inputs.transcription import Transcriber
from sharding.runtime.prompt_files import opened, read_image
from sharding.runtime.tensor_files import check_outputs, read_inputs, write_outputs

NO_TOKEN = -1
BETWEEN_TEXTS = "\n\n"
Show = Callable[[str], None]
ReadPrompts = Callable[[], Sequence[Prompt]]  # under torchrun, only the leader calls it


@dataclass(frozen=True)
class Asked:
    """How to continue the prompts."""

    chat: bool = False
    system: str | None = None
    max_new_tokens: int | None = None
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    sampling: Mapping[str, float | None] = field(default_factory=dict)
    beams: int | None = None
    images: Sequence[Path] = ()
    prompt_name: str | None = None  # of a sentence-transformers folder
    show_reasoning: Show = lambda text: None

    def options(self, processor: InputProcessor) -> Options:
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise InputError(f"--max-new-tokens must be at least 1, not {self.max_new_tokens}")
        if self.prompt_name is not None:
            raise InputError("--prompt-name is for a model that gives embeddings")
        sampling = processor.defaults.greedy().but(**self.sampling)
        beams = 1 if self.beams is None else self.beams
        return Options(sampling, self.max_new_tokens, stop=self.stop, ignore_eos=self.ignore_eos, beams=beams)

    def framed(self, prompt: Prompt) -> Prompt:
        """As a conversation, if one is asked for."""
        images = list(map(read_image, self.images))
        if not self.chat and self.system is None:
            return WithImages(prompt, images) if images and isinstance(prompt, str) else prompt
        if isinstance(prompt, str):
            return Chat.asking(prompt, self.system, images)
        if not isinstance(prompt, Chat):
            raise InputError("--chat and --system do not go with token ids")
        if self.system is None:
            return prompt
        if prompt.messages[0]["role"] == "system":
            raise InputError("the conversation has a system message already", hint="leave out --system")
        return replace(prompt, messages=[{"role": "system", "content": self.system}, *prompt.messages])


@dataclass(frozen=True)
class Completion:
    tokens: list[list[int]]  # the new ones
    texts: list[str] | None
    prefill_seconds: float  # until every row of the first batch had its first token
    decode_tokens_per_second: float  # from then on, over all rows
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning: list[str | None] | None = None  # these two only for conversations
    tool_calls: list[list[dict[str, Any]]] | None = None


def complete(
    setup: Setup, read: ReadPrompts, asked: Asked, outputs: Path | None = None, show: Show | None = None
) -> Completion | None:
    """Continue the prompts, and `show` their texts in order as they come. None in torchrun's followers."""
    check_decoder(setup.bundle.manifest)

    def job(host: Host) -> Completion:
        if outputs:
            check_outputs(outputs)
        processor, prompts = host.processor(), [asked.framed(prompt) for prompt in read()]
        as_text = bool(asked.stop) or any(isinstance(prompt, str | Chat | WithImages) for prompt in prompts)
        options = replace(asked.options(processor), as_text=as_text, keep_logits=outputs is not None)
        rows = processor.prepare_all(prompts, options)
        if (usual := processor.defaults.setting("num_beams", int) or 1) > 1 and asked.beams is None:
            host.warn(f"the checkpoint asks for beam search, which `--beams {usual}` gives")
        lengths = [len(it.request.prompt) + it.request.max_new_tokens for it in rows]
        capacity = processor.capacity.just_for(lengths * options.beams)
        with host.service(capacity, prompts_first=True) as service:
            began = time.perf_counter()
            _generate(service, rows, show if as_text else None, asked.show_reasoning)
        if outputs:
            write_outputs(outputs, _padded(rows))
        texts = [row.text for row in rows] if as_text else None
        speeds = _speeds([row.times for row in rows], began, capacity.batch * host.manifest.replicas, options)
        completion = Completion([row.tokens for row in rows], texts, *speeds, *_drafts(service))
        if not any(isinstance(prompt, Chat) for prompt in prompts):
            return completion
        reasoning = [joined(row.parts, "reasoning") or None for row in rows]
        return replace(completion, reasoning=reasoning, tool_calls=[tool_calls_in(it.parts) for it in rows])

    return host_job(setup, job)


def _drafts(service: Service) -> tuple[int, int]:
    return service.engine.totals.drafted_tokens, service.engine.totals.accepted_tokens


def _speeds(rows: Sequence[list[float]], began: float, batch: int, options: Options) -> tuple[float, float]:
    """From the times of each row's tokens. Beams give their tokens all at the end, so their time is one."""
    prefilled = began if options.beams > 1 else max(row[0] for row in rows[:batch])
    later = [moment for row in rows for moment in row if moment > prefilled]
    return prefilled - began, len(later) / (max(later) - prefilled) if later else 0.0


def transcribe(
    setup: Setup, files: Sequence[Path], asked: Asked, language: str | None, show: Show | None
) -> Completion | None:
    check_decoder(setup.bundle.manifest)

    def job(host: Host) -> Completion:
        processor = host.processor()
        transcriber, options = Transcriber(processor), asked.options(processor)
        transcriber.check_language(language)
        sounds = [transcriber.listen(partial(opened, path), str(path)) for path in files]
        for sound in sounds:
            list(sound.scan())
        tokens, times = [list[int]() for _ in sounds], []
        with host.service(
            processor.capacity.just_for([processor.capacity.longest] * options.beams)
        ) as service:
            began = time.perf_counter()
            for sound, heard in zip(sounds, tokens, strict=True):
                for window in transcriber.windows(service, sound, options, language):
                    heard += (new := [token for segment in window.segments for token in segment.tokens])
                    times.append(window.times)
                    if show:
                        show(transcriber.text_of(new))
                if show and heard is not tokens[-1]:
                    show(BETWEEN_TEXTS)
        return Completion(
            tokens,
            list(map(transcriber.text_of, tokens)),
            *_speeds(times, began, 1, options),
            *_drafts(service),
        )

    return host_job(setup, job)


def _generate(service: Service, rows: Sequence[Generation], show: Show | None, show_reasoning: Show) -> None:
    unshown: dict[Generation, list[Part]] = {row: [] for row in rows}
    finished, current, last_kind = set(), 0, None
    with closing(service.pieces(rows, streams=show is not None)) as pieces:
        for piece in pieces:
            unshown[piece.generation] += piece.parts
            if piece.finish:
                finished.add(piece.generation)
            while show and current < len(rows):
                row = rows[current]
                for part in unshown[row]:
                    if last_kind == "reasoning" != part.kind:
                        show_reasoning(BETWEEN_TEXTS)
                    elif last_kind and "call" in (last_kind, part.kind):
                        show("\n")
                    (show_reasoning if part.kind == "reasoning" else show)(_written(part))
                    last_kind = part.kind
                unshown[row] = []
                if row not in finished:
                    break
                show(BETWEEN_TEXTS if row is not rows[-1] else "")
                current, last_kind = current + 1, None


def _written(part: Part) -> str:
    return (
        f'{{"name": {json.dumps(part.function)}, "arguments": {part.text}}}' if part.function else part.text
    )


def _padded(rows: Sequence[Generation]) -> Values:
    tokens = np.full((len(rows), max(len(row.tokens) for row in rows)), NO_TOKEN, np.int64)
    logits = np.zeros((*tokens.shape, len(rows[0].logits[0])), np.float32)
    for place, row in enumerate(rows):
        tokens[place, : len(row.tokens)] = row.tokens
        np.stack(row.logits, out=logits[place, : len(row.logits)])
    return {"tokens": tokens, "logits": logits}


def converse(setup: Setup, lines: Iterable[str], asked: Asked, show: Show) -> None:
    """Answer each line in turn: as one conversation, or without a chat template each by itself."""
    check_decoder(setup.bundle.manifest)

    def job(host: Host) -> None:
        processor = host.processor()
        options, turns = asked.options(processor), list[Message]()
        is_chat = asked.chat or asked.system is not None or processor.tokenizer.has_template
        if is_chat:
            options = replace(options, usual_new_tokens=None)
            processor.tokenizer.encode(Chat.asking("", asked.system))  # a template's refusal need not wait

        def prepare(line: str) -> Generation:
            while True:
                chat = asked.framed(Chat([*turns, {"role": "user", "content": line}]))
                try:
                    return processor.prepare(chat if is_chat else line, options)[0]
                except TooLong:
                    if not turns:
                        raise
                    del turns[:2]
                    host.warn("the conversation is past the context, so its oldest turn is forgotten")

        with host.service(processor.capacity.just_for([processor.capacity.longest], snapshots=2)) as service:
            for line in filter(str.strip, lines):
                before = list(turns)
                try:
                    row = prepare(line)
                except InputError as error:
                    turns[:] = before
                    host.warn(f"{error.message}; the line is left out")
                    continue
                _generate(service, [row], show, asked.show_reasoning)
                show("\n")
                if is_chat:
                    turns += [{"role": "user", "content": line}, {"role": "assistant", "content": row.text}]

    host_job(setup, job)


def run_forward(setup: Setup, source: Path | ReadPrompts, asked: Asked, outputs: Path) -> Values | None:
    """Call `forward` on a file's tensors, or on texts. Under torchrun, only the leader has results."""

    def job(host: Host) -> Values:
        check_outputs(outputs, source if isinstance(source, Path) else None)
        if isinstance(source, Path):
            calls: list[Values] = [check_inputs(host.manifest, read_inputs(source))]
        else:
            calls = _text_calls(host, [asked.framed(it) for it in source()], asked.prompt_name)
        with host.launch(PoolSizes()) as pipeline:
            futures = [pipeline.submit("forward", inputs) for inputs in calls]
            parts = [future.result() for future in futures]
        whole = (
            parts[0]
            if len(parts) == 1
            else {name: np.concatenate([it[name] for it in parts]) for name in parts[0]}
        )
        results = checked_outputs(host.manifest.model, calls[0], whole, host.warn)
        write_outputs(outputs, results)
        return results

    return host_job(setup, job)


def _text_calls(host: Host, prompts: Sequence[Prompt], prompt_name: str | None) -> list[Values]:
    """All are padded alike, so that their results can be joined."""
    manifest, encoder = host.manifest, TextEncoder(host.files)
    assert takes_text(manifest)
    rows = [
        encoder.encode(cast(str | Chat | list[int], prompt), f"prompt {number}", prompt_name)
        for number, prompt in enumerate(prompts, start=1)
    ]
    if cut := [number for number, row in enumerate(rows, start=1) if row.was_cut]:
        which = f"prompt {cut[0]} and {len(cut) - 1} more are" if cut[1:] else f"prompt {cut[0]} is"
        host.warn(f"{which} cut to the model's `max_seq_length` of {encoder.max_length} tokens")
    by_row = all(spec.shape[:1] == ("batch",) for spec in manifest.model.outputs)
    size, width = manifest.limits["batch"] if by_row else len(rows), max(len(row.tokens) for row in rows)
    return [encoder.inputs(rows[at : at + size], width) for at in range(0, len(rows), size)]
