"""Tile sizes for each family of cards. None has been timed here; `scripts/check-gpu` tries the others.

The matmuls' are among those that torch's Inductor and Triton's matmul tutorial tune over, and the attention's
are the defaults of torch's FlexAttention for each card.
Where one of those spilled, it is halved.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Schedule:
    warps: int
    stages: int


@dataclass(frozen=True)
class MatmulTile(Schedule):
    rows: int
    outputs: int
    depth: int


@dataclass(frozen=True)
class AttentionTile(Schedule):
    queries: int
    keys: int


@dataclass(frozen=True)
class Family:
    multiprocessors: int  # of its usual card
    shared_bytes: int  # the most for one workgroup
    matmuls: tuple[MatmulTile, ...]  # by rising rows
    narrow: MatmulTile  # in place of the last, where expanding a weight or finding rows takes registers
    prefill: AttentionTile  # for values up to 128 wide
    wide_prefill: AttentionTile  # up to 256
    latent: AttentionTile  # up to 512
    decode: AttentionTile
    has_float8: bool = False  # it converts e4m3 in one instruction
    gated_outputs: int = 64  # the most of a tile that has the sums of two weights


_SMALL, _MEDIUM = MatmulTile(4, 4, 16, 64, 128), MatmulTile(4, 4, 64, 64, 64)
_AMPERE = Family(
    multiprocessors=108,
    shared_bytes=163 * 1024,
    matmuls=(_SMALL, _MEDIUM, MatmulTile(8, 3, 128, 256, 64)),
    narrow=MatmulTile(8, 3, 128, 128, 64),
    prefill=AttentionTile(8, 3, 128, 32),
    wide_prefill=AttentionTile(8, 2, 64, 32),
    latent=AttentionTile(8, 2, 32, 32),
    decode=AttentionTile(4, 3, 16, 64),
)
_CONSUMER = replace(
    _AMPERE,
    multiprocessors=84,
    shared_bytes=99 * 1024,
    matmuls=(_SMALL, _MEDIUM, MatmulTile(8, 3, 128, 128, 64)),
)
_ADA = replace(_CONSUMER, multiprocessors=128, has_float8=True)
_HOPPER = replace(
    _AMPERE,
    multiprocessors=132,
    shared_bytes=227 * 1024,
    matmuls=(_SMALL, _MEDIUM, MatmulTile(8, 4, 128, 256, 64)),
    prefill=AttentionTile(8, 3, 128, 64),
    wide_prefill=AttentionTile(4, 3, 64, 32),
    has_float8=True,
    gated_outputs=128,
)
_BLACKWELL = replace(_HOPPER, multiprocessors=148, matmuls=(_SMALL, _MEDIUM, MatmulTile(8, 4, 128, 128, 64)))
_CDNA = Family(
    multiprocessors=104,
    shared_bytes=64 * 1024,
    matmuls=(MatmulTile(4, 2, 16, 64, 128), MatmulTile(4, 2, 64, 64, 64), MatmulTile(8, 2, 128, 128, 64)),
    narrow=MatmulTile(8, 2, 128, 128, 64),
    prefill=AttentionTile(4, 2, 64, 64),
    wide_prefill=AttentionTile(4, 2, 32, 32),
    latent=AttentionTile(4, 1, 16, 16),
    decode=AttentionTile(4, 2, 16, 64),
)

FAMILIES = {
    "sm_80": _AMPERE,
    "sm_86": _CONSUMER,
    "sm_87": replace(_AMPERE, multiprocessors=16),
    "sm_89": _ADA,
    "sm_90": _HOPPER,
    "sm_100": _BLACKWELL,
    "sm_103": _BLACKWELL,
    "sm_120": replace(_ADA, multiprocessors=170),
    "sm_121": replace(_ADA, multiprocessors=48),
    "gfx908": _CDNA,
    "gfx90a": _CDNA,
    "gfx942": replace(_CDNA, multiprocessors=304),
    "gfx950": replace(_CDNA, multiprocessors=256, shared_bytes=160 * 1024),
}
