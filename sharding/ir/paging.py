"""How a model's state is shared out among the rows of a batch."""

from typing import NamedTuple

PAGE_SIZE = 16  # tokens
PAGES, SLOTS = "pages", "slots"  # the names of a state's first dimension, whose size the host chooses


class Room(NamedTuple):
    """How large the host makes the first dimension of each kind of state."""

    pages: int = 0
    slots: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
