"""A third front end: a decoder whose layers keep a fading sum of their inputs, and no keys or values."""

from functools import cached_property

import torch
from torch import nn

from sharding.config.types import Rule
from sharding.frontends.decoders import last_position, traceable_decoder
from sharding.frontends.protocol import FrontEnd
from sharding.ir.outline import Outline, State, StateSplit, Weight
from sharding.trace.ops import read_slots, write_slots

VOCAB, HIDDEN, INNER, LAYERS, FADING = 101, 12, 20, 4, 0.8


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(HIDDEN, INNER, bias=False)
        self.down = nn.Linear(INNER, HIDDEN, bias=False)

    def forward(self, x, state, slots, start, count):
        state, before = read_slots(state, slots, start)
        steps = torch.arange(x.shape[1], dtype=torch.int32)
        distance = (steps[:, None] - steps).float()
        shares = torch.where(distance >= 0, FADING**distance, 0)
        sums = (shares[..., None] * self.up(x)[:, None]).sum(2) + before[:, None] * FADING ** (
            steps[:, None] + 1.0
        )
        write_slots(state, slots, last_position(sums, count))  # no output depends on this
        return x + self.down(torch.tanh(sums))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, given):
        x = self.embed(given["tokens"])
        for index, layer in enumerate(self.layers):
            x = layer(x, given[f"sum{index}"], given["slots"], given["start"], given["count"])
        return self.head(last_position(x, given["count"]))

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
        return traceable_decoder(model, list(model.layers), self.outline.states, model, has_slots=True)


FRONT_END = RecurrentFrontEnd
