"""The built-in families as a front end. Their outlines come from config.json alone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from sharding.bundle.manifest import Manifest, Weights
from sharding.bundle.weights import describe_weights
from sharding.config import Config
from sharding.frontends.builtin.binding import outline_family
from sharding.frontends.builtin.settings import READERS, Settings, read_settings
from sharding.frontends.builtin.uses import family_uses
from sharding.frontends.differences import setting_differences
from sharding.frontends.protocol import FrontEnd
from sharding.frontends.sentence_modules import Embedder, read_embedder
from sharding.frontends.uses import Use
from sharding.ir.outline import Outline, Weight
from sharding.theta import Theta

if TYPE_CHECKING:
    from sharding.trace.tracer import Traceable


_HEAD_OF_CLASS = re.compile(r"For[A-Z]\w*$")
_DECODER_HEADS = ("ForCausalLM", "ForConditionalGeneration")


class BuiltIn(FrontEnd):
    name = "builtin"
    is_proven = True

    @staticmethod
    def takes(config: Config, theta: Theta) -> bool:
        """Unless config.json names a head that the family lacks. Without a family, it explains best."""
        family, classes = theta.config.get("model_type"), theta.config.get("architectures")
        if not isinstance(family, str):
            return True
        if config.takes_images or config.drafts:
            return False
        embedder = read_embedder(theta.checkpoint)
        if embedder and embedder.modules and (family != "bert" or embedder.reads_all_layers):
            return False
        head = _HEAD_OF_CLASS.search(str(classes[0])) if classes and isinstance(classes, list) else None
        return family in READERS and (not head or (family != "bert" and head[0] in _DECODER_HEADS))

    @staticmethod
    def differences(manifest: Manifest, theta: Theta) -> Iterator[str]:
        outline = outline_family(theta, read_settings(theta.config, theta.checkpoint.config_position))
        weights, found = manifest.weights, describe_weights(theta, outline, None)
        for name in sorted({*weights.ties, *found.ties}):
            if weights.ties.get(name) != found.ties.get(name):
                yield f"`{name}` is {_tie(found, name)}, but was {_tie(weights, name)}"
        # A later release knows more settings than the bundle recorded.
        recorded = manifest.model.settings
        yield from setting_differences(
            recorded, {name: it for name, it in outline.settings.items() if name in recorded}
        )
        for key in sorted(found.tensors.keys() - weights.tensors.keys()):
            yield f"it needs `{key}`, which the modules do not read"

    @cached_property
    def _settings(self) -> Settings:
        return read_settings(self.theta.config, self.theta.checkpoint.config_position)

    @cached_property
    def outline(self) -> Outline:
        outline = outline_family(self.theta, self._settings, self.caching)
        return self._embedder.added_to(outline, self.theta) if self._embedder else outline

    @cached_property
    def _embedder(self) -> Embedder | None:
        embedder = read_embedder(self.theta.checkpoint)
        if embedder and embedder.modules and (self._settings.kind == "decoder" or embedder.reads_all_layers):
            return Embedder(why_not="this folder needs `implementation: transformers`")
        return embedder

    @cached_property
    def traceable(self) -> Traceable:
        from sharding.frontends.builtin.build import traceable_family
        from sharding.frontends.pooling import attach_modules, with_embeddings

        traceable = traceable_family(self._settings, self.outline.states)
        if self._embedder is None:
            return traceable
        attach_modules(traceable.module, self._embedder)
        return with_embeddings(traceable, self._embedder)

    @cached_property
    def uses(self) -> Mapping[str, Use]:
        return family_uses(self.outline, self._settings)

    def conversion(self, weight: Weight) -> Literal["permuted"] | None:
        return (
            "permuted" if weight.keys[0].endswith((".attention.wq.weight", ".attention.wk.weight")) else None
        )

    def plain_kind(self) -> Literal["decoder", "encoder"]:
        return self._settings.kind


def _tie(weights: Weights, name: str) -> str:
    return f"tied to `{weights.ties[name]}`" if name in weights.ties else "a weight of its own"


FRONT_END = BuiltIn
