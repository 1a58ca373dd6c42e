"""A user's own module as a front end. It has to be built and traced to be outlined."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from sharding.bundle.manifest import Manifest
from sharding.bundle.weights import without_bookkeeping
from sharding.config import Config
from sharding.config.types import DEFAULT_LIMITS, Renaming
from sharding.errors import InputError
from sharding.frontends.differences import setting_differences
from sharding.frontends.module.renaming import keys_by_name
from sharding.frontends.protocol import FrontEnd
from sharding.ir.outline import Outline
from sharding.theta import Theta

if TYPE_CHECKING:
    from sharding.trace.tracer import Traceable


class OwnModule(FrontEnd):
    name = "module"

    @staticmethod
    def takes(config: Config, theta: Theta) -> bool:
        return config.model is not None

    @staticmethod
    def differences(manifest: Manifest, theta: Theta) -> Iterator[str]:
        """Its code may read any of config.json, and may notice that a key is absent."""
        yield from setting_differences(
            without_bookkeeping(manifest.model.settings), without_bookkeeping(theta.checkpoint.config_json)
        )
        factory, weights = manifest.model.factory, manifest.weights
        keys = keys_by_name(theta, [Renaming(*it) for it in factory.rename] if factory else ())
        for name in sorted(weights.ties.keys() & keys.keys()):
            if keys[name] not in weights.tensors:
                yield f"it stores `{keys[name]}`, which was tied to `{weights.ties[name]}`"

    @cached_property
    def _keys(self) -> dict[str, str]:
        assert self.config.model
        is_whole = bool(self.theta.checkpoint.files)  # a bundle's record holds only the keys that are read
        return keys_by_name(self.theta, self.config.model.rename, strict=is_whole)

    @cached_property
    def outline(self) -> Outline:
        from sharding.frontends.module.factory import outline_own

        return outline_own(self.traceable, self.theta, self._keys, self.graph)

    @cached_property
    def traceable(self) -> Traceable:
        from sharding.frontends.module.calling import traceable_module
        from sharding.frontends.module.factory import build_own, untie_stored

        factory = self.config.model
        assert factory
        model = build_own(factory, self.theta.checkpoint.config_json, self.allow_code)
        untie_stored(model, self._keys)
        return traceable_module(model, factory, DEFAULT_LIMITS | self.config.limits)

    def plain_kind(self) -> NoReturn:
        hint = "leave --reference out: your own module, unsharded, is the reference"
        raise InputError("--reference transformers is not for your own module", hint=hint)


FRONT_END = OwnModule
