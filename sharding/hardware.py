"""What a device can do: the figures of named cards, as their makers publish them."""

from dataclasses import dataclass, replace

from sharding.targets import Target


@dataclass(frozen=True)
class Hardware:
    """Rates are per second, for one device. None is unknown."""

    bandwidth: float | None = None  # bytes from its memory
    compute: float | None = None  # floating-point operations, in the config's dtype
    link: float | None = None  # bytes to the other devices of its host, in one direction
    network: float | None = None  # and to those of other hosts
    per_host: int | None = None  # devices

    def over(self, other: "Hardware") -> "Hardware":
        return replace(other, **{name: it for name, it in vars(self).items() if it is not None})


# Memory in GB, its bandwidth in GB/s, dense TFLOP/s with 16 bits and with 32, and the link in GB/s.
# Where a card comes in several forms, this is the largest SXM one. Of an MI250, it is one of the two dies.
_CARDS: dict[str, tuple[int, int, float, float, int]] = {
    "v100": (32, 900, 125, 15.7, 150),
    "t4": (16, 300, 65, 8.1, 16),
    "a100": (80, 2039, 312, 19.5, 300),
    "a30": (24, 933, 165, 10.3, 32),
    "a10": (24, 600, 125, 31.2, 32),
    "a10g": (24, 600, 70, 35, 32),
    "a40": (48, 696, 149.7, 37.4, 32),
    "rtx3090": (24, 936, 71, 35.6, 32),
    "l4": (24, 300, 121, 30.3, 32),
    "l40": (48, 864, 181, 90.5, 32),
    "l40s": (48, 864, 362, 91.6, 32),
    "rtx4090": (24, 1008, 165.2, 82.6, 32),
    "h100": (80, 3350, 989, 67, 450),
    "h200": (141, 4800, 989, 67, 450),
    "gh200": (96, 4000, 989, 67, 450),
    "b200": (180, 8000, 2250, 75, 900),
    "gb200": (186, 8000, 2500, 80, 900),
    "rtx5090": (32, 1792, 209.5, 104.8, 64),
    "mi100": (32, 1229, 92.3, 23.1, 138),
    "mi210": (64, 1638, 181, 22.6, 150),
    "mi250": (64, 1638, 181, 22.6, 150),
    "mi250x": (64, 1638, 191.5, 23.9, 150),
    "mi300a": (128, 5300, 980.6, 122.6, 384),
    "mi300x": (192, 5300, 1307.4, 163.4, 448),
    "mi325x": (256, 6000, 1307.4, 163.4, 448),
    "mi350x": (288, 8000, 2309.6, 144.2, 538),
    "mi355x": (288, 8000, 2516.6, 157.3, 538),
    "rx7900xtx": (24, 960, 123, 61, 32),
    "w7900": (48, 864, 123, 61.3, 32),
    "rx9070xt": (16, 640, 195, 48.7, 64),
}
_USUAL_HOST = Hardware(network=25e9, per_host=8)


def hardware_of(target: Target, dtype: str, given: Hardware) -> Hardware:
    """The config's figures, over the card's."""
    if target.product not in _CARDS:
        return given.over(Hardware(network=_USUAL_HOST.network))
    _, bandwidth, narrow, wide, link = _CARDS[target.product]
    card = Hardware(bandwidth * 1e9, (wide if dtype == "float32" else narrow) * 1e12, link * 1e9)
    return given.over(card.over(_USUAL_HOST))


def memory_of(target: Target) -> int | None:
    return _CARDS[target.product][0] * 10**9 if target.product in _CARDS else None
