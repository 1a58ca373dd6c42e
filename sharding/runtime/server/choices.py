"""One generation's pieces as one of OpenAI's `choices`. An answer that is not streamed is a single piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from sharding.runtime.engine.generation import Delta, joined
from sharding.runtime.engine.sampling import Score
from sharding.runtime.inputs.answers import tool_calls_in
from sharding.runtime.inputs.detokenizer import TextStream
from sharding.runtime.inputs.tokenizer import REPLACEMENT, Tokenizer
from sharding.runtime.server.bodies import ChatBody, TextBody
from sharding.runtime.server.vocabulary import Vocabulary


@dataclass
class SharedPrompt:
    """What the choices of one prompt have in common. The first of them fills in `logprobs`, for `echo`."""

    text: str
    logprobs: dict[str, list[Any]] | None = None


@dataclass
class _Offsets:
    """Where in a text each of its tokens begins."""

    stream: TextStream
    settled: int

    def of_next(self, token: int) -> int:
        offset = self.settled + len(self.stream.rest().rstrip(REPLACEMENT))
        self.settled += len(self.stream.add(token))
        return offset


class TextChoice:
    def __init__(
        self, body: TextBody, prompt: SharedPrompt, tokenizer: Tokenizer, vocabulary: Vocabulary
    ) -> None:
        self._body, self._prompt, self._tokenizer, self._vocabulary = body, prompt, tokenizer, vocabulary
        self._offsets: _Offsets | None = None
        self._echoes = body.echo  # in its next piece

    @property
    def carried_work(self) -> int:
        """What its next piece takes to render, beside that piece's own text and scores."""
        if not self._echoes:
            return 0
        echoed = len(self._prompt.logprobs["tokens"]) if self._prompt.logprobs else 0
        return len(self._prompt.text) + echoed

    def of(self, piece: Delta) -> dict[str, Any]:
        echoes, self._echoes = self._echoes, False
        return {
            "text": self._prompt.text + piece.text if echoes else piece.text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(piece, echoes),
            "finish_reason": piece.finish,
        }

    def _logprobs(self, piece: Delta, echoes: bool) -> dict[str, list[Any]]:
        prompt, scores = piece.generation.request.prompt, piece.scores
        if echoes and piece.generation.request.scores_prompt:
            own, scores = scores[: len(prompt) - 1], scores[len(prompt) - 1 :]
            self._prompt.logprobs = self._columns(own, _Offsets(TextStream(self._tokenizer), 0), prompt[:1])
        self._offsets = self._offsets or _Offsets(TextStream(self._tokenizer, prompt), len(self._prompt.text))
        new = self._columns(scores, self._offsets)
        if echoes and (echoed := self._prompt.logprobs):
            return {name: echoed[name] + column for name, column in new.items()}
        return new

    def _columns(
        self, scores: list[Score], offsets: _Offsets, first: Sequence[int] = ()
    ) -> dict[str, list[Any]]:
        """Nothing comes before the `first` token, so it has no probability."""
        tokens = [*first, *(score.token for score in scores)]
        return {
            "tokens": list(map(self._vocabulary.spelled, tokens)),
            "token_logprobs": [None] * len(first) + [score.logprob for score in scores],
            "top_logprobs": [None] * len(first) + list(map(self._likeliest, scores)),
            "text_offset": list(map(offsets.of_next, tokens)),
        }

    def _likeliest(self, score: Score) -> msgspec.Raw:
        named: dict[str, float] = {}
        for token, logprob in (*score.likeliest, (score.token, score.logprob)):
            named.setdefault(self._vocabulary.spelled(token), logprob)  # of two spelled alike, the likelier
        return _encoded(named)


class ChatChoice:
    carried_work = 0

    def __init__(self, body: ChatBody, vocabulary: Vocabulary) -> None:
        self._body, self._vocabulary = body, vocabulary
        self._has_begun, self._calls = False, 0

    def of(self, piece: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        calls, reasoning, finish = tool_calls_in(piece.parts), joined(piece.parts, "reasoning"), piece.finish
        message["content"] = piece.text or (None if calls or reasoning else "")
        if reasoning:  # clients know it by one name or the other
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            numbered = [{"index": index, **call} for index, call in enumerate(calls, self._calls)]
            message["tool_calls"] = numbered if self._body.stream else calls
        self._has_begun, self._calls = True, self._calls + len(calls)
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": list(map(self._entry, piece.scores))} if self._body.logprobs else None,
            "finish_reason": "tool_calls" if self._calls and finish == "stop" else finish,
        }

    def _entry(self, score: Score) -> msgspec.Raw:
        likeliest = [self._named(token, logprob) for token, logprob in score.likeliest]
        return _encoded(self._named(score.token, score.logprob) | {"top_logprobs": likeliest})

    def _named(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._vocabulary.bytes_of(token))
        return {"token": self._vocabulary.spelled(token), "logprob": logprob, "bytes": data}


def _encoded(entry: dict[str, Any]) -> msgspec.Raw:
    """As Python objects, an answer's log-probabilities would take several times the memory."""
    return msgspec.Raw(msgspec.json.encode(entry))
