"""A third front end: a decoder whose layers keep a fading sum of their inputs, and no keys or values."""

from functools import cached_property

import torch
from torch import nn

from sharding.config.types import Rule
from sharding.frontends.decoders import traceable_decoder, wanted_rows
from sharding.frontends.protocol import FrontEnd
from sharding.ir.outline import Outline, State, StateSplit, Weight
from sharding.trace.ops import read_slots, scan, write_slots

VOCAB, HIDDEN, INNER, LAYERS, FADING = 101, 12, 20, 4, 0.8


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(HIDDEN, INNER, bias=False)
        self.down = nn.Linear(INNER, HIDDEN, bias=False)

    def forward(self, x, state, slots, offsets, start, count):
        state, before = read_slots(state, slots, start)
        one = x.new_ones((*x.shape[:2], 1, 1))
        sums, after = scan(
            self.up(x)[..., None],
            one,
            one,
            one * FADING,
            None,
            before[:, None, :, None, None],
            offsets,
            count,
        )
        write_slots(state, slots, after.flatten(1))  # no output depends on this
        return x + self.down(torch.tanh(sums.flatten(2)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, batch, states):
        x = self.embed(batch.tokens[None])
        for layer, state in zip(self.layers, states, strict=True):
            x = layer(x, state, batch.slots, batch.offsets, batch.start, batch.count)
        return self.head(wanted_rows(x, batch))

    @torch.no_grad()
    def token_by_token(self, tokens):
        """The logits after each token, with none of shardc's operators."""
        sums, logits = torch.zeros(LAYERS, INNER), []
        for x in self.embed(torch.tensor(tokens)):
            for index, layer in enumerate(self.layers):
                sums[index] = FADING * sums[index] + layer.up(x)
                x = x + layer.down(torch.tanh(sums[index]))
            logits.append(self.head(x))
        return torch.stack(logits)


class RecurrentFrontEnd(FrontEnd):
    name = "recurrent"

    @staticmethod
    def takes(config, theta):
        return "layers.0.up.weight" in theta

    @staticmethod
    def differences(manifest, theta):
        return iter(())

    @cached_property
    def outline(self):
        weights = []
        for key, tensor in self.theta.items():
            layer = int(key.split(".")[1]) if key.startswith("layers") else None
            home = {"embed.weight": 0, "head.weight": LAYERS - 1}.get(key, layer)
            weights.append(Weight(key, tensor, (key,), (home,), layer))
        states = tuple(
            State(
                f"sum{at}", (at,), "per_row", (INNER,), "float32", StateSplit(0, f"layers.{at}.down.weight")
            )
            for at in range(LAYERS)
        )
        rules = (Rule("*.down.weight", 1), Rule("*.up.weight", 0, follow="down.weight"))
        sizes = {"hidden": HIDDEN, "vocab": VOCAB}
        return Outline(
            "recurrent", LAYERS, tuple(weights), (), kind="decoder", states=states, sizes=sizes, rules=rules
        )

    @cached_property
    def traceable(self):
        with torch.device("meta"):
            model = Recurrent()
        states = self.outline.states

        def results_of(batch, given):
            return {"logits": model(batch, [given[state.name] for state in states])}

        return traceable_decoder(model, list(model.layers), states, results_of, has_slots=True)


FRONT_END = RecurrentFrontEnd
