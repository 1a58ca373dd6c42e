"""From a prompt in words, messages or ids to a checked request."""

from collections.abc import Sequence
from functools import cached_property

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.chat import Chat
from sharding.runtime.engine.defaults import Defaults
from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.engine.rows import Request
from sharding.runtime.engine.sampling import Chooser
from sharding.runtime.engine.text import LONGEST_TOKEN, Codec, TextStream

Prompt = str | Chat | Sequence[int]


class Prompter:
    def __init__(self, files: SideFiles, capacity: Capacity) -> None:
        self.files, self.capacity, self.defaults = files, capacity, Defaults(files)

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.files)

    def prepare_all(self, prompts: Sequence[Prompt], options: Options) -> list[Generation]:
        """Each prompt draws other random numbers."""
        return [self.prepare(it, options, f"prompt {n + 1}", [n])[0] for n, it in enumerate(prompts)]

    def prepare(
        self, prompt: Prompt, options: Options, name: str = "the prompt", streams: Sequence[int] = (0,)
    ) -> list[Generation]:
        """One generation for each stream of random numbers."""
        if "" in options.stop:
            raise InputError("a stop string cannot be empty")
        tokens = self._tokens(prompt, name)
        self.capacity.check(tokens, 1 if options.max_new_tokens is None else options.max_new_tokens, name)
        self.capacity.check_tokens(options.sampling.logit_bias, "`logit_bias`")
        budget, room = options.max_new_tokens, self.capacity.longest - len(tokens)
        if budget is None:
            budget = min(room, options.usual_new_tokens or room)
        is_chat = isinstance(prompt, Chat)
        ends = self.defaults.ends.union(self.codec.end_of_turn() if is_chat else ())
        ends = frozenset() if options.ignore_eos else ends

        def generation(stream: int) -> Generation:
            constraint = options.constraint() if options.constraint else None
            choose = Chooser(options.sampling, tokens, stream, ends, constraint)
            request = Request(tokens, budget, choose, ends, options.scores_prompt, name)
            # A message stands by itself, where a continuation may begin with a space.
            before = () if is_chat else tokens
            text = TextStream(self.codec, before, options.shown) if options.as_text else None
            return Generation(request, options, text, constraint)

        return list(map(generation, streams))

    def _tokens(self, prompt: Prompt, name: str) -> list[int]:
        if not isinstance(prompt, str | Chat):
            return list(prompt)
        size = len(prompt if isinstance(prompt, str) else self.codec.render(prompt))
        if size > LONGEST_TOKEN * self.capacity.longest:  # spares tokenizing it
            raise self.capacity.too_long(f"{name} has {size} characters, which is far", "shorten the prompt")
        return self.codec.encode(prompt, name)
