"""The kernels that choose tokens from a rank's share of the logits. They are the same for every target.

A token is drawn by an exponential race: each has a random time, hashed from its id and the row's seeds, and
the allowed token with the least time per probability wins. So no layout or batch changes a draw.

Top-k, top-p and min-p all allow the tokens above some logit. Whatever that logit, the winner is on the
frontier: the tokens that no other beats in both logit and time, of which a vocabulary has about twelve. So
the ranks exchange their frontiers and their largest logits, and then the probability above each contender.

No thread takes many turns or branches much: on a card, the rows of a warp wait for one another, and Mesa's
software device ends a thread's loops after 65,535 turns.
"""

from collections.abc import Callable

from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.kernels.sampling.deciding import finish, merge
from sharding.compiler.kernels.sampling.proposing import propose
from sharding.compiler.kernels.sampling.scans import find_frontiers, summarize, weigh
from sharding.compiler.kernels.sampling.share import Given
from sharding.compiler.mlir import Tensor

__all__ = ["Given", "choose_tokens"]


def choose_tokens(kernels: Kernels, given: Given, gather: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`Outputs`, but for the logits. `gather` stacks all ranks' tensors."""
    summaries = summarize(kernels, given)
    notes = propose(kernels, given, summaries, find_frontiers(kernels, given, summaries))
    merged = merge(kernels, given, gather(notes))
    return finish(kernels, given, merged, gather(weigh(kernels, given, summaries, merged)))
