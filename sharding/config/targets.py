"""The targets that a stage can be compiled for."""

from dataclasses import dataclass

from sharding.errors import InputError, Position, did_you_mean


@dataclass(frozen=True)
class Target:
    kind: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind


def parse_target(text: str, at: Position | None = None) -> Target:
    kind, _, name = (word.strip() for word in text.lower().partition(":"))
    kinds = ["cpu", "cuda", "rocm", "vulkan", "metal"]
    if kind not in kinds:
        raise InputError(f"unknown target `{text}`", at=at, hint=did_you_mean(kind, kinds))
    return Target(kind, name)


def known_targets() -> list[str]:
    """Every spelling that `parse_target` takes."""
    return ["cpu"]
