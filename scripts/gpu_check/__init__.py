"""What both halves of scripts/check-gpu agree on."""

from pathlib import Path

FOLDER = Path("out/check-gpu")
# How many tokens each of two rows takes in each call. They reach every size of tile.
COUNTS = [(512, 300), (1, 1), (1, 1), (260, 100), (3, 2), (20, 9), (1, 1)]
CONTEXT = 1024
DECODING_ROWS = (1, 8, 32)
