"""transformers as a front end. Outlining a model traces it, so the result is cached."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import msgspec

from sharding.bundle.manifest import Manifest
from sharding.bundle.weights import without_bookkeeping
from sharding.cache import CompileCache, code_digest
from sharding.config import Config
from sharding.files import key_of
from sharding.frontends.differences import setting_differences
from sharding.frontends.protocol import FrontEnd, Reference
from sharding.frontends.sentence_modules import read_embedder
from sharding.frontends.transformers.analysis.findings import Analysis
from sharding.frontends.transformers.loading import PREPROCESSOR
from sharding.frontends.transformers.loading.recipes import Recipe, Views
from sharding.frontends.unused import check_layers, dropped_biases
from sharding.frontends.uses import Use
from sharding.ir.functions import STEP
from sharding.ir.outline import Outline, Weight
from sharding.theta import Theta

if TYPE_CHECKING:
    from sharding.frontends.transformers.adapted import Adapted
    from sharding.ir.graph import ModelGraph
    from sharding.trace.tracer import Traceable


class Transformers(FrontEnd):
    name = "transformers"

    @staticmethod
    def takes(config: Config, theta: Theta) -> bool:
        return True

    @staticmethod
    def differences(manifest: Manifest, theta: Theta) -> Iterator[str]:
        recorded, weights = json.loads(manifest.weights.config or "{}"), manifest.weights
        if any(setting_differences(recorded, without_bookkeeping(theta.config))):
            # Another release of transformers spells the same settings otherwise.
            from sharding.frontends.transformers.loading.settings import spelled_out

            yield from setting_differences(spelled_out(recorded), spelled_out(theta.config))
        for key in dropped_biases(theta.keys() - weights.tensors.keys(), weights.tensors, theta):
            if not key.endswith("decoder.bias"):  # a masked model's head stores its bias under two keys
                yield f"it stores the bias `{key}`, which the modules do not read"
        for name, key in weights.ties.items():
            ending = "." + ".".join(name.split(".")[-2:])
            for stored in theta.stored.keys() - weights.tensors.keys():
                if f".{stored}".endswith(ending):
                    yield f"it stores `{stored}`, which was tied to `{key}`"

    @cached_property
    def _side_files(self) -> tuple[str, ...]:
        """An image model's size is its preprocessor's. Text models are spared the question."""
        has_images = "image_size" in self.theta.config and self.theta.checkpoint.settings_in(PREPROCESSOR)
        return (PREPROCESSOR,) if has_images else ()

    @cached_property
    def _identity(self) -> str:
        theta = self.theta
        beside = [theta.checkpoint.settings_in(name) for name in self._side_files]
        embedder = read_embedder(theta.checkpoint)
        return key_of(
            code_digest("torch", "transformers"),
            without_bookkeeping(theta.config),
            beside,
            repr((self.caching, self.config.takes_images, self.config.drafts, embedder)),
        )

    @cached_property
    def _views(self) -> Views:
        return Views(self.theta)

    @cached_property
    def _analysis(self) -> Analysis:
        theta, cache = self.theta, CompileCache(self.use_cache)
        tensors = msgspec.json.encode([(key, it.shape, it.dtype.char) for key, it in theta.stored.items()])
        key = key_of(self._identity, hashlib.sha256(tensors).hexdigest())
        if stored := cache.get(key):
            return msgspec.json.decode(stored, type=Analysis)
        adapted = self._adapted  # first, since it imports the libraries the quick way
        from sharding.frontends.transformers.analysis.analyze import analyze

        analysis = analyze(adapted, self.graph, self._views)
        cache.put(key, msgspec.json.encode(analysis))
        return analysis

    @cached_property
    def outline(self) -> Outline:
        theta, analysis, embedder = self.theta, self._analysis, read_embedder(self.theta.checkpoint)
        outline = replace(analysis.outline(self._views), identity=self._identity, side_files=self._side_files)
        check_layers(outline, theta, set(analysis.optional))
        return embedder.added_to(outline, theta) if embedder else outline

    @cached_property
    def _adapted(self) -> Adapted:
        from sharding.frontends.transformers.loading.importing import import_libraries

        import_libraries()
        from sharding.frontends.transformers.adapted import adapt

        return adapt(self.theta, self.config, self.caching)

    @cached_property
    def traceable(self) -> Traceable:
        return self._adapted.traceable

    @cached_property
    def graph(self) -> ModelGraph:
        from sharding.frontends.transformers.refusals import explaining_a_decoder
        from sharding.trace.tracer import trace

        with explaining_a_decoder() if self.traceable.name == STEP else nullcontext():
            return trace(self.traceable, self.config.dtype)

    @cached_property
    def uses(self) -> Mapping[str, Use]:
        return self._analysis.uses

    @cached_property
    def _recipes(self) -> dict[str, Recipe]:
        return {it.name: it.recipe for it in self._analysis.weights}

    def conversion(self, weight: Weight) -> Literal["transposed", "permuted"] | None:
        recipe = self._recipes.get(weight.name, Recipe(()))
        return "permuted" if recipe.paired_heads else "transposed" if recipe.transposed else None

    def own_reference(self) -> Reference:
        """transformers' code as it is, so that `verify` also checks what shardc put in its place."""
        from sharding.frontends.transformers.reference import streamed_reference

        return streamed_reference(self.theta, self.config)


FRONT_END = Transformers
