"""A program that compiles the grammar on its standard input, and is killed if that costs too much.

No measure of a schema's text predicts llguidance's cost: a few kilobytes can take minutes, gigabytes or the
whole stack. So the server compiles only what this process has survived.
"""

import re
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

SECONDS, MEMORY_BYTES, STACK_BYTES = 0.5, 64 * 2**20, 4 * 2**20
# An optional property takes four items of a row. The default is enough for only 500 of them.
_PARSER_LIMITS = LLParserLimits(max_items_in_row=5000, verbose_errors=False)


def compiled(tokenizer: LLTokenizer, grammar: str) -> tuple[LLMatcher, bytes]:
    """A matcher at the start of the grammar, and its first token mask."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
    return matcher, matcher.compute_logit_bias()


def _resident_bytes_with(grammar: str) -> int:
    # This tokenizer lacks the model's control tokens, and an unknown one would end the trial early.
    _kept = compiled(LLTokenizer("byte"), re.sub(r"(?m)^(token\d+): .*$", r"\1: <[0]>", grammar))
    with open("/proc/self/statm") as sizes:
        _, resident, shared, *_ = map(int, sizes.read().split())
    return (resident - shared) * resource.getpagesize()


def _print_memory(grammar: str) -> None:
    """How many bytes it takes beyond a trivial one."""
    trivial = _resident_bytes_with('start: %json {"type": "object"}')
    print(max(0, _resident_bytes_with(grammar) - trivial))


if __name__ == "__main__":
    trial = threading.Thread(target=_print_memory, args=[sys.stdin.buffer.read().decode()])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # processor time, so a busy host refuses no more
    trial.start()
    trial.join()
