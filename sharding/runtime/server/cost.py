"""What a completion or a chat will become, counted against the limits before it is built."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from sharding.runtime.engine.generation import Options
from sharding.runtime.engine.request import Request
from sharding.runtime.inputs.chat import functions_in
from sharding.runtime.server.admission import LOGPROB_BYTES, TOKEN_BYTES, Lease
from sharding.runtime.server.bodies import ChatBody, Generating, TextBody, count_of
from sharding.runtime.server.limits import (
    CHARACTERS_PER_TOKEN,
    MAX_LOGPROBS,
    MAX_MESSAGES,
    MAX_TOKENS,
    check_limit,
    check_schema_size,
    check_texts,
)

_LIGHT_CHOICES = 16


def is_heavy(body: Generating) -> bool:
    """Whether a body of few bytes may still take long to prepare."""
    if body.response_format or body.n > _LIGHT_CHOICES:
        return True
    if isinstance(body, TextBody):
        return count_of(body.prompt) * body.n > _LIGHT_CHOICES
    assert isinstance(body, ChatBody)
    is_strict = any(function.get("strict") for function in functions_in(body.tools))
    return is_strict or body.tool_choice not in ("auto", "none")


def has_images(body: Generating) -> bool:
    messages = body.messages if isinstance(body, ChatBody) else ()
    return any(_is_image(part) for message in messages for part in _parts(message))


def check_conversation(body: ChatBody, context: int) -> None:
    """Before the template sees it."""
    count = len(body.messages)
    check_limit(count, MAX_MESSAGES, f"{count:,} messages are", "drop or join the oldest", "messages")
    check_schema_size(len(msgspec.json.encode(body.tools)), "tools")
    length = _characters(body.chat_template_kwargs)
    for message in body.messages:
        if parts := _parts(message):
            message = message | {"content": [part for part in parts if not _is_image(part)]}
        length += _characters(message)
    check_texts([length], context, "messages")


def _characters(value: Any) -> int:
    """Of its texts, and one for each other value."""
    if isinstance(value, dict):
        return 1 + sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return 1 + sum(map(_characters, value))
    return max(1, len(value)) if isinstance(value, str) else 1


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else ()


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and "image_url" in part and not isinstance(part.get("text"), str)


class Cost:
    """The running totals of one request, over all its choices."""

    def __init__(self, body: Generating, options: Options, prompts: int, context: int, lease: Lease) -> None:
        self._body, self._lease, self._choices, self._context = body, lease, prompts * body.n, context
        self.logprobs_per_token = 0 if options.logprobs is None else 1 + options.logprobs
        self._prompt_tokens = self._logprobs = self._echoed = 0
        self.options = self._with_bounded_answers(options)
        self._add_tokens(self._choices * (len(options.sampling.logit_bias) + len(options.prediction)))

    @property
    def may_be_large(self) -> bool:
        """Whether the copies of one prompt for all its choices may take much memory."""
        return self._body.n * self._context > MAX_TOKENS // 4

    def add_prompt(self, request: Request) -> None:
        self._add_tokens(self._body.n * request.asked_tokens)
        if self.options.scores_prompt:
            self._add_logprobs(count := self._body.n * len(request.prompt) * self.logprobs_per_token)
            self._lease.reserve(count * LOGPROB_BYTES)
        pixels = (array for image in request.images for array in image.source.inputs.values())
        self._lease.reserve(sum(array.nbytes for array in pixels))

    def add_echo(self, text: str) -> None:
        self._echoed += self._body.n * len(text)
        what = "over all choices, the echoed characters are"
        check_limit(self._echoed, CHARACTERS_PER_TOKEN * MAX_TOKENS, what, "lower `n`", "echo")
        self._lease.reserve(self._body.n * len(text))

    def _with_bounded_answers(self, options: Options) -> Options:
        """Without `max_tokens`, an answer ends where it would go past a limit."""
        kept_per_token = 0 if self._body.stream else self.logprobs_per_token
        most = (MAX_LOGPROBS // kept_per_token if kept_per_token else MAX_TOKENS) // self._choices
        asked = options.max_new_tokens
        if asked is not None and (asked <= self._context or options.fits_context):
            asked = min(asked, self._context)
            total, way_out = self._choices * asked, "lower `max_tokens` or `n`"
            check_limit(total, MAX_TOKENS, f"{total:,} new tokens are", way_out, "max_tokens")
            self._add_logprobs(total * kept_per_token)
        return replace(options, usual_new_tokens=max(1, min(options.usual_new_tokens or most, most)))

    def _add_tokens(self, count: int) -> None:
        self._prompt_tokens += count
        what = "over all choices, the tokens of the prompts, `logit_bias` and `prediction` are"
        check_limit(self._prompt_tokens, MAX_TOKENS, what, "lower `n`, or send fewer prompts", "n")
        self._lease.reserve(count * TOKEN_BYTES)

    def _add_logprobs(self, count: int) -> None:
        self._logprobs += count
        what, way_out = "the answer's log-probabilities are", "ask for fewer, or lower `max_tokens` or `n`"
        check_limit(self._logprobs, MAX_LOGPROBS, what, way_out, "logprobs")
