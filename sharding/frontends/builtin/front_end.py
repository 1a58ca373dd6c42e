"""The built-in families as a front end. Their outlines come from config.json alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from sharding.bundle.manifest import Manifest, Weights
from sharding.bundle.weights import describe_weights
from sharding.config import Config
from sharding.frontends.builtin.binding import outline_family
from sharding.frontends.builtin.settings import READERS, Settings, read_settings
from sharding.frontends.differences import setting_differences
from sharding.frontends.pooling import Pooling, read_pooling
from sharding.frontends.protocol import FrontEnd
from sharding.ir.outline import Outline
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
        if config.takes_images:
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
        return self._pooling.added_to(outline) if self._pooling else outline

    @cached_property
    def _pooling(self) -> Pooling | None:
        return read_pooling(self.theta.checkpoint) if self._settings.kind == "encoder" else None

    @cached_property
    def traceable(self) -> Traceable:
        from sharding.frontends.builtin.build import traceable_family

        traceable = traceable_family(self._settings, self.outline.states)
        return replace(traceable, call=self._pooling.after(traceable.call)) if self._pooling else traceable

    def plain_kind(self) -> Literal["decoder", "encoder"]:
        return self._settings.kind


def _tie(weights: Weights, name: str) -> str:
    return f"tied to `{weights.ties[name]}`" if name in weights.ties else "a weight of its own"


FRONT_END = BuiltIn
