"""What the kernels need to know of a kind of GPU."""

from dataclasses import dataclass

MOST_BUFFERS = 16  # that IREE's CUDA and HIP drivers give one kernel


@dataclass(frozen=True)
class Card:
    """What the kernels must know of a GPU."""

    driver: str
    architecture: str

    @property
    def is_spirv(self) -> bool:
        """There the kernels use only scalars and shared memory, and assume no size of a subgroup."""
        return self.driver not in ("cuda", "hip")

    @property
    def shuffle_lanes(self) -> int:
        """So many neighbouring threads can read each other's registers."""
        return 1 if self.is_spirv else 64 if self.architecture.startswith("gfx9") else 32
