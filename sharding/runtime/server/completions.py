"""From the body of a completion or a chat to its generations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.inputs.chat import Chat, chat_of
from sharding.runtime.inputs.detokenizer import TextStream
from sharding.runtime.inputs.processor import InputProcessor
from sharding.runtime.server.bodies import ChatBody, Function, Generating, TextBody, Tool, listed
from sharding.runtime.server.choices import ChatChoice, TextChoice
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.tool_calls import MARKS, CallFinder, call_grammar
from sharding.runtime.server.vocabulary import Vocabulary, json_grammar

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
    body: Generating
    choices: dict[Generation, TextChoice | ChatChoice]  # in the order of their `index`


class Completions:
    def __init__(self, processor: InputProcessor) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._sampling = processor.defaults.sampled()
        ends = processor.defaults.ends | self._tokenizer.end_of_turn()
        self._vocabulary = Vocabulary(self._tokenizer, processor.capacity.vocabulary, ends)

    def of_text(self, body: TextBody) -> Order:
        options = replace(
            self._options(body),
            usual_new_tokens=USUAL_COMPLETION_TOKENS,
            logprobs=body.logprobs,
            scores_prompt=body.echo and body.logprobs is not None,
        )
        choices: dict[Generation, TextChoice | ChatChoice] = {}
        for number, prompt in enumerate(listed(body.prompt, "prompt"), start=1):
            for generation in self._processor.prepare(prompt, options, f"prompt {number}", range(body.n)):
                text = prompt if isinstance(prompt, str) else self._written_out(prompt, body)
                choices[generation] = TextChoice(body, text, self._tokenizer, self._vocabulary)
        return Order(body, choices)

    def of_chat(self, body: ChatBody) -> Order:
        if body.top_logprobs and not body.logprobs:
            raise Refusal("`top_logprobs` needs `logprobs: true`", "top_logprobs")
        if reserved := _RESERVED_VARIABLES & body.chat_template_kwargs.keys():
            raise Refusal(f"`chat_template_kwargs` cannot set `{min(reserved)}`", "chat_template_kwargs")
        chat = replace(chat_of(body.messages, body.tools or None), variables=body.chat_template_kwargs)
        options = replace(
            self._options(body),
            max_new_tokens=body.max_tokens
            if body.max_completion_tokens is None
            else body.max_completion_tokens,
            usual_new_tokens=None,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        if functions := _callable(body):
            options = self._for_calling(functions, body, chat, options)
        generations = self._processor.prepare(chat, options, "the conversation", range(body.n))
        return Order(
            body,
            {
                generation: ChatChoice(body, CallFinder(functions) if functions else None, self._vocabulary)
                for generation in generations
            },
        )

    def _options(self, body: Generating) -> Options:
        sampling = self._sampling.but(
            **{name: getattr(body, name) for name in _AS_GIVEN},
            top_p=None if body.top_p is None else max(body.top_p, 1e-9),
            top_k=body.top_k and max(body.top_k, 0),
            seed=body.seed and body.seed % 2**64,
        )
        stop = [it for it in ([body.stop] if isinstance(body.stop, str) else body.stop) if it]
        options = Options(sampling, body.max_tokens, stop=stop, ignore_eos=body.ignore_eos)
        if (form := body.response_format) is None or form.type == "text":
            return options
        if form.type == "json_schema" and form.json_schema is None:
            raise Refusal("`response_format` of type `json_schema` needs a `json_schema`", "response_format")
        grammar = json_grammar(form.json_schema.schema if form.json_schema else {"type": "object"})
        return replace(options, constraint=self._vocabulary.constraint(grammar, "response_format"))

    def _for_calling(
        self, functions: Sequence[Function], body: ChatBody, chat: Chat, options: Options
    ) -> Options:
        if body.tool_choice != "auto":
            return replace(options, constraint=self._vocabulary.constraint(call_grammar(functions), "tools"))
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
