"""What the kernels need to know of a kind of GPU."""

from dataclasses import dataclass

from sharding.compiler.kernels.gpu.matrix_units import MatrixUnit, Mfma, Mma, Plain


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

    def unit_for(self, element: str) -> MatrixUnit:
        """What multiplies matrices of this type."""
        if self.driver == "cuda" and element in ("bf16", "f16"):
            generation = int(self.architecture.removeprefix("sm_"))
            if generation >= 80 or (generation, element) == (75, "f16"):
                return Mma(element, halves=2 if generation >= 80 else 1)
        has_mfma = self.architecture.startswith("gfx9")
        if has_mfma and (element == "f16" or (element == "bf16" and self.architecture != "gfx908")):
            return Mfma(element)
        return Plain("f32")
