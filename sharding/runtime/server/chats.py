"""From the body of a chat to what the model is given, and to the grammar of its answer."""

from dataclasses import replace
from typing import Any

import msgspec

from sharding.runtime.engine.capacity import TooLong
from sharding.runtime.engine.generation import Options
from sharding.runtime.inputs.answers import Expected
from sharding.runtime.inputs.chat import Chat, chat_of
from sharding.runtime.inputs.processor import InputProcessor, Opening
from sharding.runtime.server.answer_grammar import AnswerGrammar, held_formats
from sharding.runtime.server.bodies import AllowedTools, ChatBody, Function, Tool
from sharding.runtime.server.cost import check_conversation
from sharding.runtime.server.failures import Refusal

NAME = "the conversation"
_CALL_TOKENS = 256  # about the most that a forced call takes
# Only switches of the template may be set, not how it is rendered.
_RESERVED_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
}


class Conversation:
    """A checked chat."""

    def __init__(self, body: ChatBody, processor: InputProcessor) -> None:
        check_conversation(body, processor.capacity.longest)
        self._body, self._processor = body, processor
        self._functions, self._is_forced = _callable(body)
        self.chat = _chat_in(body)
        has_schema = body.response_format is not None and body.response_format.type != "text"
        self._is_held = has_schema or self._is_forced or any(function.strict for function in self._functions)
        if self._functions and self._is_held and not self._is_forced:
            habits = processor.tokenizer.template.habits
            if habits.shows_tools and not habits.call_formats:
                self.chat = habits.instructed(self.chat)

    def opening(self, options: Options) -> tuple[Opening, Expected]:
        processor, chat = self._processor, self.chat
        is_optional = self._is_forced and not processor.tokenizer.template.habits.shows_tools
        try:
            opening = processor.opening(chat, NAME, options.kept_tokens)
            if is_optional:
                room = options.max_new_tokens or min(_CALL_TOKENS, processor.capacity.longest // 2)
                processor.capacity.check(opening.tokens, min(room, _CALL_TOKENS), NAME)
        except TooLong:
            if not is_optional:
                raise
            # The list of functions is shardc's addition to this prompt, and the grammar holds without it.
            opening = processor.opening(replace(chat, tools=None), NAME, options.kept_tokens)
        assert opening.expected
        schemas = {function.name: function.parameters or {} for function in self._functions}
        is_single_call = self._is_forced or not self._body.parallel_tool_calls
        return opening, replace(opening.expected, schemas=schemas, is_single_call=is_single_call)

    def grammar(self, expected: Expected, schema: dict[str, Any] | None) -> tuple[str | None, Expected]:
        """None if the answer is free. `schema` is that of its content."""
        functions, style = self._functions, self._processor.style
        if not self._is_held:
            return None, expected
        expected = replace(expected, formats=held_formats(style, self._is_forced) if functions else ())
        end_words = [str(self._processor.tokenizer.word(token)) for token in style.ends]
        return AnswerGrammar(style, expected, end_words).text(functions, self._is_forced, schema), expected


def _chat_in(body: ChatBody) -> Chat:
    if reserved := _RESERVED_VARIABLES & body.chat_template_kwargs.keys():
        raise Refusal(f"`chat_template_kwargs` cannot set `{min(reserved)}`", "chat_template_kwargs")
    chat = chat_of(body.messages, body.tools or None)
    if body.continue_final_message and (
        body.add_generation_prompt or chat.messages[-1]["role"] != "assistant"
    ):
        message = (
            "`continue_final_message` needs the assistant's message last, and no `add_generation_prompt`"
        )
        raise Refusal(message, "continue_final_message")
    variables = body.chat_template_kwargs
    if effort := body.reasoning_effort:
        variables = {"reasoning_effort": effort, **thinking_switches(effort != "none"), **variables}
    awaits_answer = body.add_generation_prompt is not False
    return replace(
        chat, variables=variables, awaits_answer=awaits_answer, continues=body.continue_final_message
    )


def thinking_switches(thinks: bool) -> dict[str, Any]:
    """Under the names that templates have for it. Each template is given only those that it reads."""
    return {
        "enable_thinking": thinks,
        "thinking": thinks,
        "thinking_mode": "enabled" if thinks else "disabled",
    }


def _callable(body: ChatBody) -> tuple[list[Function], bool]:
    """The functions that the answer may call, and whether it must."""
    try:
        functions = [tool.function for tool in msgspec.convert(body.tools, list[Tool])]
    except msgspec.ValidationError as error:
        raise Refusal(f"cannot use `tools`: {error}", "tools") from None
    match body.tool_choice:
        case Tool(function=named):
            functions, mode = [it for it in functions if it.name == named.name], "required"
        case AllowedTools(allowed_tools=allowed):
            names = {tool.function.name for tool in allowed.tools}
            functions, mode = [it for it in functions if it.name in names], allowed.mode
        case _:
            mode = str(body.tool_choice)
    if not functions and mode == "required":
        raise Refusal("`tool_choice` asks for a function that is not among `tools`", "tool_choice")
    return [] if mode == "none" else functions, mode == "required"
