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
    latency: float | None = None  # the seconds of the smallest exchange; between hosts, if there are several

    def over(self, other: "Hardware") -> "Hardware":
        return replace(other, **{name: it for name, it in vars(self).items() if it is not None})


# Memory in GB, its bandwidth in GB/s, dense TFLOP/s with 16 bits and with 32, and the link in GB/s.
# Of AMD's Instinct cards that is one link, since each has its own to every other card of the host.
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
    "mi100": (32, 1229, 92.3, 23.1, 46),
    "mi210": (64, 1638, 181, 22.6, 50),
    "mi250": (64, 1638, 181, 22.6, 50),
    "mi250x": (64, 1638, 191.5, 23.9, 50),
    "mi300a": (128, 5300, 980.6, 122.6, 128),
    "mi300x": (192, 5300, 1307.4, 163.4, 64),
    "mi325x": (256, 6000, 1307.4, 163.4, 64),
    "mi350x": (288, 8000, 2309.6, 144.2, 77),
    "mi355x": (288, 8000, 2516.6, 157.3, 77),
    "rx7900xtx": (24, 960, 123, 61, 32),
    "w7900": (48, 864, 123, 61.3, 32),
    "rx9070xt": (16, 640, 195, 48.7, 64),
}
# No kernel uses the matrix units of these, so they multiply every type at their float32 rate.
_WITHOUT_TENSOR_KERNELS = {"v100", "t4", "rx7900xtx", "w7900", "rx9070xt"}
_MOST_LINKS = {"mi100": 3, "mi210": 3, "mi250": 3, "mi250x": 3, "mi300a": 3}
_MOST_LINKS |= dict.fromkeys(("mi300x", "mi325x", "mi350x", "mi355x"), 7)

CARDS_PER_HOST = 8
PCIE = 32e9  # between a card and its host's memory
INFINIBAND, ETHERNET = 25e9, 1.25e9  # 200 Gb/s between hosts whose cards have links of their own, else 10
_FASTEST_PCIE = 64


def hardware_of(target: Target, dtype: str, given: Hardware, ranks: int = 2) -> Hardware:
    """The config's figures, over the card's. `link` is that to the others of so many `ranks`."""
    if (name := target.product) not in _CARDS:
        return given.over(Hardware(network=ETHERNET))
    _, bandwidth, narrow, wide, link = _CARDS[name]
    compute = wide if dtype == "float32" or name in _WITHOUT_TENSOR_KERNELS else narrow
    links = max(1, min(ranks - 1, _MOST_LINKS.get(name, 1)))
    network = INFINIBAND if link > _FASTEST_PCIE or name in _MOST_LINKS else ETHERNET
    return given.over(Hardware(bandwidth * 1e9, compute * 1e12, link * links * 1e9, network, CARDS_PER_HOST))


def memory_of(target: Target) -> int | None:
    return _CARDS[target.product][0] * 10**9 if target.product in _CARDS else None
