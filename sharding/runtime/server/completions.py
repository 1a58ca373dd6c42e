"""From the body of a completion or a chat to its generations."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from sharding.errors import InputError
from sharding.runtime.engine.capacity import TooLong
from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.inputs.detokenizer import TextStream
from sharding.runtime.inputs.processor import InputProcessor, Prompt
from sharding.runtime.server.admission import Lease
from sharding.runtime.server.bodies import ChatBody, Generating, TextBody, count_of, listed
from sharding.runtime.server.chats import NAME, Conversation
from sharding.runtime.server.choices import ChatChoice, SharedPrompt, TextChoice
from sharding.runtime.server.cost import Cost
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.grammar import Grammar
from sharding.runtime.server.limits import check_schema_size, check_texts
from sharding.runtime.server.schemas import json_grammar
from sharding.runtime.server.vocabulary import Vocabulary

USUAL_COMPLETION_TOKENS = 16  # OpenAI's default; a chat has none
_AS_GIVEN = (
    "temperature",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
)


@dataclass(frozen=True)
class Order:
    """A request that is ready for the engine."""

    body: Generating
    choices: dict[Generation, TextChoice | ChatChoice]  # in the order of their `index`
    logprobs_per_token: int
    scorers: dict[Generation, Generation] = field(default_factory=dict)  # who scores the prompt for each


class Completions:
    def __init__(self, processor: InputProcessor, fits_max_tokens: bool = False) -> None:
        self._fits_max_tokens = fits_max_tokens
        self.processor, self._tokenizer = processor, processor.tokenizer
        self._sampling = processor.defaults.sampled()
        self._vocabulary = Vocabulary(self._tokenizer, processor.capacity.vocabulary, processor.style.ends)
        self._context = processor.capacity.longest

    def warm_up(self) -> None:
        """Load what would stop all threads for seconds. A failure is left to the request that needs it."""
        with suppress(InputError, ValueError):
            _ = self._vocabulary.for_grammars
        with suppress(InputError, ImportError):
            _ = self.processor.image_processor
        _ = self._tokenizer.template.habits

    def order(self, body: TextBody | ChatBody, lease: Lease) -> Order:
        return self._of_text(body, lease) if isinstance(body, TextBody) else self._of_chat(body, lease)

    def _of_text(self, body: TextBody, lease: Lease) -> Order:
        lease.admit(count_of(body.prompt) * body.n)
        prompts = listed(body.prompt, "prompt")
        check_texts([len(text) for text in prompts if isinstance(text, str)], self._context, "prompt")
        options = replace(
            self._options(body, body.max_tokens),
            usual_new_tokens=USUAL_COMPLETION_TOKENS,
            logprobs=body.logprobs,
            scores_prompt=body.echo and body.logprobs is not None,
        )
        if (schema := _schema_of(body)) is not None:
            options = self._held_to(json_grammar(schema), "response_format", options, lease)
        cost = Cost(body, options, len(prompts), self._context, lease)
        # Those that are likeliest to be refused go first: the empty and the long.
        places = sorted(range(len(prompts)), key=lambda at: (len(prompts[at]) > 0, -len(prompts[at])))
        groups = {at: self._generations(prompts[at], f"prompt {at + 1}", body, cost) for at in places}
        order = Order(body, {}, cost.logprobs_per_token)
        for at, prompt in enumerate(prompts):
            if options.kept_tokens:
                prompt = list(groups[at][0].request.prompt)
            shared = SharedPrompt(prompt if isinstance(prompt, str) else self._written_out(prompt, body))
            if body.echo:
                cost.add_echo(shared.text)
            for generation in groups[at]:
                order.choices[generation] = TextChoice(body, shared, self._tokenizer, self._vocabulary)
            if options.scores_prompt:
                order.scorers.update(dict.fromkeys(groups[at][1:], groups[at][0]))
        return order

    def _of_chat(self, body: ChatBody, lease: Lease) -> Order:
        lease.admit(body.n)
        conversation = Conversation(body, self.processor)
        if body.top_logprobs and not body.logprobs:
            raise Refusal("`top_logprobs` needs `logprobs: true`", "top_logprobs")
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        logprobs = body.top_logprobs if body.logprobs else None
        options = replace(self._options(body, most), usual_new_tokens=None, logprobs=logprobs)
        schema = _schema_of(body)
        opening, expected = conversation.opening(options)
        grammar, expected = conversation.grammar(expected, schema)
        if grammar:
            options = self._held_to(
                grammar, "tools" if expected.schemas else "response_format", options, lease
            )
        cost = Cost(body, options, 1, self._context, lease)
        generations = self._generations(replace(opening, expected=expected), NAME, body, cost)
        choices: dict[Generation, TextChoice | ChatChoice] = {
            generation: ChatChoice(body, self._vocabulary) for generation in generations
        }
        return Order(body, choices, cost.logprobs_per_token)

    def _generations(self, prompt: Prompt, name: str, body: Generating, cost: Cost) -> list[Generation]:
        """Each choice keeps a copy of the prompt. Where those could be large, the first is measured alone."""
        at_first = 1 if cost.options.scores_prompt or cost.may_be_large else body.n
        prompt = self.processor.opening(prompt, name, cost.options.kept_tokens)
        try:
            generations = self.processor.prepare(prompt, cost.options, name, range(at_first))
        except TooLong as error:
            if len(prompt.tokens) >= self._context:
                raise
            hint = f"{error.hint}; `serve --fit-max-tokens` gives as many as fit"
            raise TooLong(error.message, hint=hint) from None
        cost.add_prompt(generations[0].request)
        if at_first < body.n:
            unscored = replace(cost.options, scores_prompt=False)
            generations += self.processor.prepare(prompt, unscored, name, range(at_first, body.n))
        return generations

    def _options(self, body: Generating, most: int | None) -> Options:
        if most is not None and (body.min_tokens or 0) > most:
            raise Refusal("`min_tokens` is above `max_tokens`", "min_tokens")
        sampling = self._sampling.but(
            **{name: getattr(body, name) for name in _AS_GIVEN},
            top_p=None if body.top_p is None else max(body.top_p, 1e-9),
            top_k=body.top_k and max(body.top_k, 0),
            seed=body.seed and body.seed % 2**64,
            min_new_tokens=body.min_tokens,
        )
        stop = [it for it in ([body.stop] if isinstance(body.stop, str) else body.stop) if it]
        options = Options(
            sampling,
            most,
            stop=stop,
            ignore_eos=body.ignore_eos,
            keeps_special=not body.skip_special_tokens,
            stop_token_ids=frozenset(body.stop_token_ids),
            kept_tokens=self._kept_tokens(body.truncate_prompt_tokens, most),
            fits_context=self._fits_max_tokens,
            cache_salt=hashlib.sha256(body.cache_salt.encode()).digest() if body.cache_salt else b"",
        )
        if body.prediction:
            check_texts([len(text := body.prediction.text)], self._context, "prediction")
            # An answer is no longer than the context, so the rest could never match.
            tokens = self._tokenizer.encode(text, "`prediction`", add_special_tokens=False)[: self._context]
            options = replace(options, prediction=tokens)
        return options

    def _kept_tokens(self, asked: int | None, new_tokens: int | None) -> int | None:
        """-1 keeps as many as leave room for the answer."""
        return max(1, self._context - (new_tokens or 1)) if asked == -1 else asked

    def _held_to(self, source: str, param: str, options: Options, lease: Lease) -> Options:
        grammar = Grammar(self._vocabulary.for_grammars, source, param, lease)
        return replace(options, constraint=grammar.guide)

    def _written_out(self, tokens: list[int], body: TextBody) -> str:
        if not body.echo and body.logprobs is None:
            return ""
        stream = TextStream(self._tokenizer)
        return "".join(map(stream.add, tokens)) + stream.rest()


def _schema_of(body: Generating) -> dict[str, Any] | None:
    if (form := body.response_format) is None or form.type == "text":
        return None
    if form.type == "json_schema" and form.json_schema is None:
        raise Refusal(
            "a format of type `json_schema` needs a `json_schema` with a `schema`", "response_format"
        )
    schema = form.json_schema.schema if form.json_schema else {"type": "object"}
    check_schema_size(len(msgspec.json.encode(schema)), "response_format")
    return schema
