"""From a prompt in words, messages or ids to a checked request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage, text_input
from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.engine.request import Request, Search
from sharding.runtime.engine.sampling import Sampler
from sharding.runtime.inputs.answer_style import AnswerStyle
from sharding.runtime.inputs.answers import Expected
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.inputs.defaults import Defaults
from sharding.runtime.inputs.detokenizer import MarkedStream, TextStream
from sharding.runtime.inputs.images import ImageProcessor, WithImages
from sharding.runtime.inputs.tokenizer import Tokenizer

MAX_BEAMS = 64


@dataclass(frozen=True)
class Opening:
    """What the decoder starts from."""

    tokens: Sequence[int]
    source: EncoderInput | None = None
    images: Sequence[PromptImage] = ()
    expected: Expected | None = None  # of the answer to a conversation


Prompt = str | Chat | Sequence[int] | WithImages | Opening


class InputProcessor:
    def __init__(self, files: SideFiles, capacity: Capacity) -> None:
        self.chat_template: str | None = None  # in place of the checkpoint's; set it before any use
        self.files, self.capacity, self.defaults = files, capacity, Defaults(files)
        self.takes = capacity.encoder.takes if capacity.encoder else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files, self.chat_template)

    @cached_property
    def style(self) -> AnswerStyle:
        return AnswerStyle(self.tokenizer, self.defaults.ends, self.capacity.vocabulary)

    @cached_property
    def image_processor(self) -> ImageProcessor:
        if self.takes != "image":
            hint = "export a model that has a vision tower with `inputs: [text, image]`"
            raise InputError("this bundle takes no images", hint=hint)
        return ImageProcessor(self.files, self.capacity, self.tokenizer)

    def prepare_all(self, prompts: Sequence[Prompt], options: Options) -> list[Generation]:
        """Each prompt draws other random numbers."""
        return [self.prepare(it, options, f"prompt {n + 1}", [n])[0] for n, it in enumerate(prompts)]

    def prepare(
        self, prompt: Prompt, options: Options, name: str = "the prompt", streams: Sequence[int] = (0,)
    ) -> list[Generation]:
        """One generation for each stream of random numbers."""
        self._check(options)
        opening = self.opening(prompt, name, options.kept_tokens)
        tokens, usual = list(opening.tokens), options.usual_new_tokens
        least = 1 if options.max_new_tokens is None else options.max_new_tokens
        self.capacity.check(tokens, min(least, 1) if options.fits_context else least, name)
        budget, room = options.max_new_tokens, self.capacity.longest - len(tokens)
        if budget is None:
            own = self.defaults.new_tokens(len(tokens)) if self.takes == "text" else None
            budget = min(room, own or usual or room)
        elif options.fits_context:
            budget = min(budget, room)
        own_ends = self.style.ends if opening.expected else self.defaults.ends
        ends = frozenset(options.stop_token_ids).union(() if options.ignore_eos else own_ends)
        sampling = options.sampling
        shown = self.tokenizer.special_ids - ends if options.keeps_special else frozenset()

        def generation(stream: int) -> Generation:
            constraint = options.constraint() if options.constraint else None
            sampler = Sampler(sampling, tokens, stream, ends, constraint, budget, options.rule)
            search = Search(options.beams, sampling.length_penalty, sampling.early_stopping)
            request = Request(
                tokens,
                budget,
                sampler,
                ends,
                options.scores_prompt,
                name,
                opening.source,
                opening.images,
                search if options.beams > 1 else None,
                logprobs=options.logprobs,
                keeps_logits=options.keep_logits,
                prediction=options.prediction,
                cache_salt=options.cache_salt,
            )
            if not options.as_text:
                return Generation(request, options, None, constraint)
            if (expected := opening.expected) is None:
                text = TextStream(self.tokenizer, () if opening.source else tokens, shown, options.stop)
                return Generation(request, options, text, constraint)
            # A message stands by itself, where a continuation may begin with a space.
            before = tokens if expected.continues else ()
            marked = MarkedStream(self.tokenizer, self.style.marks, before, shown, options.stop)
            reader = self.style.reader(replace(expected, keeps_special=options.keeps_special), tokens)
            return Generation(request, options, marked, constraint, reader)

        return list(map(generation, streams))

    def _check(self, options: Options) -> None:
        if "" in options.stop:
            raise InputError("a stop string cannot be empty")
        self.capacity.check_tokens(options.sampling.logit_bias, "`logit_bias`")
        self.capacity.check_tokens(options.stop_token_ids, "`stop_token_ids`")
        if not 1 <= options.beams <= MAX_BEAMS:
            raise InputError(f"the beams must be from 1 to {MAX_BEAMS}, not {options.beams}")
        if options.beams > 1 and (options.sampling.temperature or options.stop):
            raise InputError("beam search does not go with sampling or with stop strings")
        if options.scores_prompt and self.takes == "text":
            raise InputError("an encoder's input has no log-probabilities", hint="leave `echo` out")

    def opening(self, prompt: Prompt, name: str, kept_tokens: int | None = None) -> Opening:
        """With `kept_tokens`, a longer prompt loses its beginning."""
        if isinstance(prompt, Opening):
            return prompt
        if self.takes == "audio":
            hint = "use `run --audio FILE`, or /v1/audio/transcriptions"
            raise InputError("this model transcribes sound, and takes no prompt", hint=hint)
        if not isinstance(prompt, Chat):
            return self._started(*self._tokens(prompt, name, kept_tokens), name)
        template = self.image_processor.template if self.takes == "image" else self.tokenizer.template
        opening = self._started(*self._tokens(template.adapted(prompt), name, kept_tokens), name)
        return replace(opening, expected=self.style.expected(prompt, opening.tokens))

    def _started(self, tokens: list[int], images: Sequence[PromptImage], name: str) -> Opening:
        if self.takes != "text":
            return Opening(tokens, images=images)
        self.capacity.check_source(tokens, name)
        return Opening([self.defaults.decoder_start()], text_input(tokens))

    def _tokens(
        self, prompt: str | Chat | Sequence[int] | WithImages, name: str, kept: int | None
    ) -> tuple[list[int], Sequence[PromptImage]]:
        images: Sequence[PromptImage] = ()
        if isinstance(prompt, WithImages) or (
            isinstance(prompt, Chat) and (prompt.images or self.takes == "image")
        ):
            tokens, images = self.image_processor.read(prompt, name)
        elif isinstance(prompt, str | Chat):
            tokens = self.tokenizer.encode(prompt, name, None if kept else self.capacity)
        else:
            tokens = list(prompt)
        if kept and len(tokens) > kept:
            if images:
                raise InputError(f"{name} has images, so it cannot be cut", hint="leave out its oldest turns")
            del tokens[:-kept]
        return tokens, images
