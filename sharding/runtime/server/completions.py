"""From the body of a completion or a chat to its generations."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from sharding.errors import InputError
from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.inputs.chat import Chat, chat_of
from sharding.runtime.inputs.detokenizer import TextStream
from sharding.runtime.inputs.processor import InputProcessor, Prompt
from sharding.runtime.server.admission import Lease
from sharding.runtime.server.bodies import ChatBody, Function, Generating, TextBody, Tool, count_of, listed
from sharding.runtime.server.choices import ChatChoice, SharedPrompt, TextChoice
from sharding.runtime.server.cost import Cost, check_conversation
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.grammar import Grammar
from sharding.runtime.server.limits import check_schema_size, check_texts
from sharding.runtime.server.schemas import call_grammar, json_grammar
from sharding.runtime.server.tool_calls import MARKS, CallFinder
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
# Only switches of the template may be set, not how it is rendered.
_RESERVED_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
}


@dataclass(frozen=True)
class Order:
    """A request that is ready for the engine."""

    body: Generating
    choices: dict[Generation, TextChoice | ChatChoice]  # in the order of their `index`
    logprobs_per_token: int
    scorers: dict[Generation, Generation] = field(default_factory=dict)  # who scores the prompt for each


class Completions:
    def __init__(self, processor: InputProcessor) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._sampling = processor.defaults.sampled()
        ends = processor.defaults.ends | self._tokenizer.end_of_turn()
        self._vocabulary = Vocabulary(self._tokenizer, processor.capacity.vocabulary, ends)
        self._context = processor.capacity.longest

    def warm_up(self) -> None:
        """Load what would stop all threads for seconds. A failure is left to the request that needs it."""
        with suppress(InputError, ValueError):
            _ = self._vocabulary.for_grammars
        with suppress(InputError, ImportError):
            _ = self._processor.image_processor

    def of_text(self, body: TextBody, lease: Lease) -> Order:
        lease.admit(count_of(body.prompt) * body.n)
        prompts = listed(body.prompt, "prompt")
        check_texts([len(text) for text in prompts if isinstance(text, str)], self._context, "prompt")
        options = replace(
            self._options(body, lease),
            usual_new_tokens=USUAL_COMPLETION_TOKENS,
            logprobs=body.logprobs,
            scores_prompt=body.echo and body.logprobs is not None,
        )
        cost = Cost(body, options, len(prompts), self._context, lease)
        # Those that are likeliest to be refused go first: the empty and the long.
        places = sorted(range(len(prompts)), key=lambda at: (len(prompts[at]) > 0, -len(prompts[at])))
        groups = {at: self._generations(prompts[at], f"prompt {at + 1}", body, cost) for at in places}
        order = Order(body, {}, cost.logprobs_per_token)
        for at, prompt in enumerate(prompts):
            shared = SharedPrompt(prompt if isinstance(prompt, str) else self._written_out(prompt, body))
            if body.echo:
                cost.add_echo(shared.text)
            for generation in groups[at]:
                order.choices[generation] = TextChoice(body, shared, self._tokenizer, self._vocabulary)
            if options.scores_prompt:
                order.scorers.update(dict.fromkeys(groups[at][1:], groups[at][0]))
        return order

    def of_chat(self, body: ChatBody, lease: Lease) -> Order:
        lease.admit(body.n)
        check_conversation(body, self._context)
        if body.top_logprobs and not body.logprobs:
            raise Refusal("`top_logprobs` needs `logprobs: true`", "top_logprobs")
        if reserved := _RESERVED_VARIABLES & body.chat_template_kwargs.keys():
            raise Refusal(f"`chat_template_kwargs` cannot set `{min(reserved)}`", "chat_template_kwargs")
        chat = replace(chat_of(body.messages, body.tools or None), variables=body.chat_template_kwargs)
        options = replace(
            self._options(body, lease),
            max_new_tokens=body.max_tokens
            if body.max_completion_tokens is None
            else body.max_completion_tokens,
            usual_new_tokens=None,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        if functions := _callable(body):
            options = self._for_calling(functions, body, chat, options, lease)
        cost = Cost(body, options, 1, self._context, lease)
        choices: dict[Generation, TextChoice | ChatChoice] = {
            generation: ChatChoice(body, CallFinder(functions) if functions else None, self._vocabulary)
            for generation in self._generations(chat, "the conversation", body, cost)
        }
        return Order(body, choices, cost.logprobs_per_token)

    def _generations(self, prompt: Prompt, name: str, body: Generating, cost: Cost) -> list[Generation]:
        """Each choice keeps a copy of the prompt. Where those could be large, the first is measured alone."""
        at_first = 1 if cost.options.scores_prompt or cost.may_be_large else body.n
        generations = self._processor.prepare(prompt, cost.options, name, range(at_first))
        cost.add_prompt(generations[0].request)
        if at_first < body.n:
            unscored = replace(cost.options, scores_prompt=False)
            generations += self._processor.prepare(prompt, unscored, name, range(at_first, body.n))
        return generations

    def _options(self, body: Generating, lease: Lease) -> Options:
        sampling = self._sampling.but(
            **{name: getattr(body, name) for name in _AS_GIVEN},
            top_p=None if body.top_p is None else max(body.top_p, 1e-9),
            top_k=body.top_k and max(body.top_k, 0),
            seed=body.seed and body.seed % 2**64,
        )
        stop = [it for it in ([body.stop] if isinstance(body.stop, str) else body.stop) if it]
        options = Options(sampling, body.max_tokens, stop=stop, ignore_eos=body.ignore_eos)
        if body.prediction:
            check_texts([len(text := body.prediction.text)], self._context, "prediction")
            # An answer is no longer than the context, so the rest could never match.
            tokens = self._tokenizer.encode(text, "`prediction`", add_special_tokens=False)[: self._context]
            options = replace(options, prediction=tokens)
        if (form := body.response_format) is None or form.type == "text":
            return options
        if form.type == "json_schema" and form.json_schema is None:
            raise Refusal("`response_format` of type `json_schema` needs a `json_schema`", "response_format")
        schema = form.json_schema.schema if form.json_schema else {"type": "object"}
        check_schema_size(len(msgspec.json.encode(schema)), "response_format")
        return self._held_to(json_grammar(schema), "response_format", options, lease)

    def _held_to(self, source: str, param: str, options: Options, lease: Lease) -> Options:
        grammar = Grammar(self._vocabulary.for_grammars, source, param, lease)
        return replace(options, constraint=grammar.guide)

    def _for_calling(
        self, functions: Sequence[Function], body: ChatBody, chat: Chat, options: Options, lease: Lease
    ) -> Options:
        if body.tool_choice != "auto":
            return self._held_to(call_grammar(functions), "tools", options, lease)
        force = "force a call with `tool_choice`"
        if options.constraint:
            raise Refusal(f"`response_format` would rule out every call; leave it out, or {force}", "tools")
        if any(function.strict for function in functions):
            raise Refusal(f"`strict` holds only for a forced call; leave it out, or {force}", "tools")
        plain = (
            replace(chat, messages=[{**it, "content": ""} for it in chat.messages]) if chat.images else chat
        )
        if self._tokenizer.render(plain) == self._tokenizer.render(replace(plain, tools=None)):
            raise Refusal(f"this model's chat template ignores `tools`; leave them out, or {force}", "tools")
        return replace(options, shown=self._marks)

    @cached_property
    def _marks(self) -> set[int]:
        return {token for token in self._tokenizer.special_ids if self._tokenizer.word(token) in MARKS}

    def _written_out(self, tokens: list[int], body: TextBody) -> str:
        if not body.echo and body.logprobs is None:
            return ""
        stream = TextStream(self._tokenizer)
        return "".join(map(stream.add, tokens)) + stream.rest()


def _callable(body: ChatBody) -> list[Function]:
    """The functions that the answer may call."""
    try:
        functions = [tool.function for tool in msgspec.convert(body.tools, list[Tool])]
    except msgspec.ValidationError as error:
        raise Refusal(f"cannot use `tools`: {error}", "tools") from None
    if isinstance(choice := body.tool_choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise Refusal("`tool_choice` asks for a function that is not among `tools`", "tool_choice")
    return [] if choice == "none" else functions
