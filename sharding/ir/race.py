"""Sampling as a race: the random numbers that modules and the host share, and what ranks exchange."""

import numpy as np
from numpy.typing import NDArray

from sharding.ir.batch import MOST_CANDIDATES

FRONTIER = 48  # contenders; one draw in 10^14 has more, and then loses the rest
PARTS = 32  # of a rank's share of the vocabulary, which are weighed side by side
NOTES, WEIGHTS = 6 + 2 * MOST_CANDIDATES + 2 * FRONTIER, 1 + FRONTIER
EXCHANGED = (NOTES, PARTS * WEIGHTS)  # the floats that a rank sends for one token, in each of two gathers

# Each round of the hash shifts, xors and multiplies. The constants are those of Chris Wellons' lowbias32.
MIXING = ((16, 0x7FEB352D), (15, 0x846CA68B))


def times(tokens: NDArray[np.intp], seeds: tuple[int, int]) -> NDArray[np.float64]:
    """Each token's time in the race, which is exponentially distributed. The seeds are int32."""
    factor, addend = np.array(seeds, np.int32).view(np.uint32)
    bits = tokens.astype(np.uint32) * (factor | 1) + addend
    for shift, multiplier in MIXING:
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    chances: NDArray[np.float64] = ((bits >> 1) + 0.5) * 2.0**-31
    return -np.log1p(-chances)
