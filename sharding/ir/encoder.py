"""The part of a decoder's model that runs once for a text, a sound or an image: its source."""

from dataclasses import dataclass
from typing import Literal

from sharding.ir.paging import pages_for


@dataclass(frozen=True)
class Encoder:
    """Of a text or a sound it leaves state for cross-attention. Of an image it gives its tokens' features."""

    takes: Literal["text", "audio", "image"]
    layers: int  # the model's first so many are its own
    positions: int = 0  # that it attends over, if every source has the same number
    positions_per_token: int = 1  # else: for each token that the source has, or becomes
    image_token: int | None = None
    is_seen_whole: bool = False  # an image's tokens also attend to its later ones

    @property
    def name(self) -> str:
        return "vision" if self.takes == "image" else "encoder"

    @property
    def leaves_state(self) -> bool:
        return self.takes != "image"

    def most_positions(self, context: int) -> int:
        return self.positions or self.positions_per_token * context

    def pages(self, batch: int, context: int) -> int:
        """Images are encoded one at a time."""
        return (batch if self.leaves_state else 1) * pages_for(self.most_positions(context))
