"""A checkpoint's first multi-token prediction layer, as transformers builds it, as the program `draft`.

It hangs under the model's last layer, so its weights and its cache belong to that layer's stage.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sharding.config import Config
from sharding.config.types import InputSpec
from sharding.errors import InputError
from sharding.frontends.decoders import traceable_decoder, wanted_rows
from sharding.frontends.transformers.layers.step import Step
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.building import generates, repeated_layers, translates
from sharding.frontends.transformers.loading.conversion import Recipes, recipes_of
from sharding.ir.batch import HIDDEN, PREVIOUS, Batch
from sharding.ir.outline import Caching
from sharding.theta import Theta
from sharding.trace.model_code import blaming_the_model
from sharding.trace.tracer import Traceable

_WITHOUT = "remove `draft`; `--speculate ngram` and draft bundles need nothing of the export"


class Prediction:
    def __init__(self, model: Any, theta: Theta, config: Config) -> None:
        self._model = model
        if not generates(model) or translates(model):
            raise InputError("only a decoder has prediction layers", at=config.draft_at, hint=_WITHOUT)
        if hasattr(model.get_decoder(), "hyper_connection_mixer"):
            message = "a prediction layer over several residual streams is not implemented"
            raise InputError(message, at=config.draft_at, hint=_WITHOUT)
        if not (stored := library.prediction_keys(model, theta)):
            message = "the checkpoint stores no multi-token prediction layer"
            raise InputError(message, at=config.draft_at, hint=_WITHOUT)
        with blaming_the_model():
            self._own = own = library.build_prediction_on_meta(model)
        found = recipes_of(own, theta, library.renamed_keys(own, stored, own.get_weight_conversions(model)))
        last, parts = repeated_layers(model)[-1], {"layers.0.": "prediction."}
        last.prediction = own.layers[0]
        if own.use_shared_post_norm:
            last.prediction_norm, parts["shared_post_norm."] = own.shared_post_norm, "prediction_norm."
        path = next(name for name, it in model.named_modules() if it is last)
        self.recipes: Recipes = {
            f"{path}.{new}{name.removeprefix(old)}": recipe
            for name, recipe in found.items()
            for old, new in parts.items()
            if name.startswith(old)
        }
        self.width: int = own.config.hidden_size

    @contextmanager
    def taking_hidden(self, results: dict[str, Tensor]) -> Iterator[None]:
        """The layer was trained on the state after the last norm."""
        with self._model.get_decoder().register_forward_hook(
            lambda _, __, it: results.update({HIDDEN: it[0]})
        ):
            yield

    def results(
        self, tokens: Tensor, positions: Tensor, previous: Tensor, narrowed: Callable[[Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """`narrowed` picks the states whose logits are wanted."""
        hidden = self._own.forward_layer(0, previous, positions, None, input_ids=tokens[None].long())
        return {"logits": library.predicted_logits(self._own, narrowed(hidden)).float(), HIDDEN: hidden}

    def traceable(
        self,
        layers: Sequence[nn.Module],
        caching: Caching,
        functions: Mapping[str, Callable[..., Any]],
        refills: bool,
    ) -> Traceable:
        """`layers` are the whole model's. The prediction layer's block takes the place of the last."""
        model, previous = self._model, InputSpec(PREVIOUS, (1, "step", self.width), "float32")

        def results_of(batch: Batch[Tensor], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
            step = Step(batch, model.get_input_embeddings().weight.dtype, caching.dtype, phase="drafting")
            with step.current(), library.functions_replaced(model, functions):
                return self.results(
                    batch.tokens, step.positions(), given[PREVIOUS], lambda it: wanted_rows(it, batch)
                )

        own = [*layers[:-1], self._own.layers[0].mtp_block]
        usual = traceable_decoder(model, own, (), results_of, refills=refills, further=[previous])
        return replace(usual, span=range(len(own) - 1, len(own)), drops_unread=True)
