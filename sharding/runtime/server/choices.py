"""One generation's pieces as one of OpenAI's `choices`. An answer that is not streamed is a single piece."""

from typing import Any

from sharding.runtime.engine.generation import Delta
from sharding.runtime.engine.sampling import Score
from sharding.runtime.inputs.tokenizer import REPLACEMENT, TextStream, Tokenizer
from sharding.runtime.server.bodies import ChatBody, TextBody
from sharding.runtime.server.tool_calls import CallFinder
from sharding.runtime.server.vocabulary import Vocabulary


class TextChoice:
    def __init__(self, body: TextBody, prompt: str, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._body, self._prompt, self._tokenizer, self._vocabulary = body, prompt, tokenizer, vocabulary
        self._offsets: TextStream | None = None
        self._offset = 0 if body.echo else len(prompt)
        self._has_begun = False

    def of(self, piece: Delta) -> dict[str, Any]:
        echoes = self._body.echo and not self._has_begun
        self._has_begun = True
        return {
            "text": self._prompt + piece.text if echoes else piece.text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(piece, echoes),
            "finish_reason": piece.finish,
        }

    def _logprobs(self, piece: Delta, echoes: bool) -> dict[str, Any]:
        prompt, spelled = piece.generation.request.prompt, self._vocabulary.spelled
        stream = self._offsets = self._offsets or TextStream(self._tokenizer, () if echoes else prompt)
        first = list(prompt[:echoes])  # nothing comes before it, so it has no probability
        tokens, offsets = first + [score.token for score in piece.scores], []
        for token in tokens:
            offsets.append(self._offset + len(stream.rest().rstrip(REPLACEMENT)))
            self._offset += len(stream.add(token))
        likeliest = [
            # Should two tokens be spelled alike, the likelier one stays.
            {spelled(token): logprob for token, logprob in reversed([*it.likeliest, (it.token, it.logprob)])}
            for it in piece.scores
        ]
        return {
            "tokens": list(map(spelled, tokens)),
            "token_logprobs": [None] * len(first) + [score.logprob for score in piece.scores],
            "top_logprobs": [None] * len(first) + [dict(reversed(it.items())) for it in likeliest],
            "text_offset": offsets,
        }


class ChatChoice:
    def __init__(self, body: ChatBody, finder: CallFinder | None, vocabulary: Vocabulary) -> None:
        self._body, self._finder, self._vocabulary = body, finder, vocabulary
        self._has_begun = False

    def of(self, piece: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        self._has_begun = True
        text, finish = self._finder.add(piece.text) if self._finder else piece.text, piece.finish
        rest, calls = self._finder.finish() if self._finder and finish else ("", [])
        message["content"] = text + rest or (None if calls else "")
        if calls := calls if self._body.parallel_tool_calls else calls[:1]:
            numbered = [{"index": index, **call} for index, call in enumerate(calls)]
            message["tool_calls"] = numbered if self._body.stream else calls
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": list(map(self._entry, piece.scores))} if self._body.logprobs else None,
            "finish_reason": "tool_calls" if calls and finish == "stop" else finish,
        }

    def _entry(self, score: Score) -> dict[str, Any]:
        likeliest = [self._named(*it) for it in score.likeliest]
        return self._named(score.token, score.logprob) | {"top_logprobs": likeliest}

    def _named(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._vocabulary.bytes_of(token))
        return {"token": self._vocabulary.spelled(token), "logprob": logprob, "bytes": data}
