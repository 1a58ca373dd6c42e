"""/tokenize and /detokenize in vLLM's shape, and the counting of a chat's tokens."""

from collections.abc import Callable
from typing import Any

import msgspec

from sharding.runtime.inputs.processor import InputProcessor
from sharding.runtime.inputs.tokenizer import Tokenizer
from sharding.runtime.server.admission import TOKEN_BYTES, Lease
from sharding.runtime.server.bodies import Body, ChatBody, TokenId
from sharding.runtime.server.chats import NAME, Conversation
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.limits import MAX_PROMPT_CHARACTERS, check_limit, check_texts


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Any] | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    return_token_strs: bool = False

    def as_chat(self) -> ChatBody | None:
        if (self.prompt is None) == (self.messages is None):
            raise Refusal("give either `prompt` or `messages`", "prompt")
        if self.messages is None:
            return None
        if self.add_special_tokens:
            raise Refusal("a chat template adds the special tokens; leave it out", "add_special_tokens")
        names = (
            "messages",
            "tools",
            "add_generation_prompt",
            "continue_final_message",
            "chat_template_kwargs",
        )
        return ChatBody(**{name: getattr(self, name) for name in names})


class DetokenizeBody(Body, kw_only=True):
    tokens: list[TokenId]


def chat_tokens(body: ChatBody, processor: InputProcessor) -> list[int]:
    """As the model would get them. Without images, they may be past the context."""
    chat = Conversation(body, processor).chat
    if chat.images or processor.takes == "image":
        return list(processor.opening(chat, NAME).tokens)
    return processor.tokenizer.encode(processor.tokenizer.template.adapted(chat), NAME)


class Tokens:
    def __init__(self, tokenizer: Callable[[], Tokenizer], context: int) -> None:
        """The tokenizer may have to be loaded, which is no work for the event loop."""
        self._tokenizer, self._context = tokenizer, context

    def of_text(self, body: TokenizeBody) -> list[int]:
        check_texts([len(text := body.prompt or "")], self._context, "prompt")
        return self._tokenizer().encode(text, add_special_tokens=body.add_special_tokens is not False)

    def described(self, tokens: list[int], body: TokenizeBody, lease: Lease) -> dict[str, Any]:
        lease.reserve(len(tokens) * TOKEN_BYTES)
        words = list(map(self._tokenizer().word, tokens)) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._context, "tokens": tokens, "token_strs": words}

    def text_of(self, body: DetokenizeBody, lease: Lease) -> dict[str, Any]:
        tokens, most = body.tokens, max(self._context, MAX_PROMPT_CHARACTERS // 8)
        check_limit(len(tokens), most, f"{len(tokens):,} tokens are", "send fewer at a time", "tokens")
        size = len(self._tokenizer().loaded)
        if (outside := next((it for it in tokens if not 0 <= it < size), None)) is not None:
            raise Refusal(f"token {outside} is outside the vocabulary of {size} tokens", "tokens")
        lease.reserve(len(tokens) * TOKEN_BYTES)
        return {"prompt": self._tokenizer().decode(tokens)}
