"""What every source of models answers: what is this model, and give me its torch module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol

from sharding.bundle.manifest import Manifest
from sharding.config import Config
from sharding.config.types import Quantize
from sharding.frontends.quantized_outline import chosen_recipes, quantized_outline
from sharding.frontends.uses import Use
from sharding.ir.outline import Caching, Outline, Weight
from sharding.theta import Theta
from sharding.theta.adapter_targets import Held
from sharding.theta.layout import Array

if TYPE_CHECKING:
    from sharding.ir.graph import ModelGraph
    from sharding.trace.tracer import Traceable


class Readable(Protocol):
    def read(self) -> Array: ...


@dataclass(frozen=True)
class Reference:
    """The unsharded model that `verify` runs. It is called as the front end's own traceable module is."""

    traceable: Traceable
    weights: Mapping[str, Readable]  # those that its module does not hold itself


class FrontEnd(ABC):
    """One model. Importing a front end and making one load no torch; `traceable` does."""

    name: ClassVar[str]
    is_proven: ClassVar[bool] = False  # tests cover every graph that it gives, so the compiler may check less

    def __init__(
        self, config: Config, theta: Theta, allow_code: bool = False, use_cache: bool = True
    ) -> None:
        self.config, self.theta = config, theta
        self.allow_code, self.use_cache = allow_code, use_cache

    @property
    def caching(self) -> Caching:
        return Caching(self.config.cache_dtype, "tokens" in self.config.limits or self.config.fills_memory)

    @staticmethod
    @abstractmethod
    def takes(config: Config, theta: Theta) -> bool: ...

    @staticmethod
    @abstractmethod
    def differences(manifest: Manifest, theta: Theta) -> Iterator[str]:
        """Why a checkpoint that has a bundle's tensors is still another model. `run` asks, so no torch."""

    @cached_property
    @abstractmethod
    def outline(self) -> Outline: ...

    @cached_property
    @abstractmethod
    def traceable(self) -> Traceable:
        """The single-device module, with its weights on `meta`, and how to call it."""

    @cached_property
    def graph(self) -> ModelGraph:
        from sharding.trace.tracer import trace

        return trace(self.traceable, self.config.dtype)

    @cached_property
    def uses(self) -> Mapping[str, Use]:
        """Of each weight that could be quantized, by its name."""
        from sharding.frontends.traced_uses import traced_uses

        return traced_uses(self.graph)

    def quantized(self, quantize: Quantize | None) -> Outline:
        """The outline with its weights in the formats that `quantize` asks for."""
        if quantize is None:
            return self.outline
        recipes = chosen_recipes(self.outline, self.uses, quantize, self.theta)
        return quantized_outline(self.outline, self.theta, recipes)

    def held(self) -> dict[str, Held]:
        """By key, what an adapter's names and shapes do not tell of a stored tensor."""
        held: dict[str, Held] = {}
        for weight in self.outline.weights:
            use, stored = self.uses.get(weight.name), self.theta[weight.keys[0]]
            is_stack = weight.stacked and weight.tensor.shape == (len(weight.keys), *stored.shape)
            is_named = is_stack or (weight.tensor.shape == stored.shape and weight.name not in weight.keys)
            own = Held(weight.name if is_named else None, is_stack, bool(use and use.inputs_first))
            own = replace(own, converted=self.conversion(weight))
            for key in weight.keys:  # of a tied pair, the key is the first one's, or its own weight's
                if key not in held or key == weight.name:
                    held[key] = own
        return {key: it for key, it in held.items() if it != Held()}

    def conversion(self, weight: Weight) -> Literal["transposed", "permuted"] | None:
        """What transformers does to the weight's stored tensors as it loads them."""
        return None

    def own_reference(self) -> Reference:
        return Reference(self.traceable, {weight.name: weight.tensor for weight in self.outline.weights})

    def plain_kind(self) -> Literal["decoder", "encoder"] | None:
        """What transformers should load the checkpoint as; None is the class that config.json names."""
        return None
