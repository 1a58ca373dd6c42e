"""The built-in families as a front end. Their outlines come from config.json alone."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from sharding.bundle.manifest import Manifest, Weights
from sharding.bundle.weights import describe_weights
from sharding.config import Config
from sharding.frontends.builtin.binding import outline_family
from sharding.frontends.builtin.settings import READERS, Settings, read_settings
from sharding.frontends.differences import setting_differences
from sharding.frontends.protocol import FrontEnd
from sharding.ir.outline import Outline
from sharding.theta import Theta

if TYPE_CHECKING:
    from sharding.trace.tracer import Subject


class BuiltIn(FrontEnd):
    name = "builtin"
    is_proven = True

    @staticmethod
    def takes(config: Config, theta: Theta) -> bool:
        return str(theta.config.get("model_type")) in READERS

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
        return outline_family(self.theta, self._settings)

    @cached_property
    def subject(self) -> Subject:
        from sharding.frontends.builtin.build import family_subject

        return family_subject(self._settings, self.outline.states)


def _tie(weights: Weights, name: str) -> str:
    return f"tied to `{weights.ties[name]}`" if name in weights.ties else "a weight of its own"


FRONT_END = BuiltIn
