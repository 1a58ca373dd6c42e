"""BERT, up to its last hidden state."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharding.frontends.builtin.bert_settings import BertSettings
from sharding.frontends.builtin.layers import ACTIVATIONS, Embedding, LayerNorm, Linear, split_heads


class Embeddings(nn.Module):
    def __init__(self, settings: BertSettings) -> None:
        super().__init__()
        self.word_embeddings = Embedding(settings.vocab, settings.hidden)
        self.position_embeddings = Embedding(settings.max_context, settings.hidden)
        self.token_type_embeddings = Embedding(settings.type_vocab_size, settings.hidden)
        self.LayerNorm = LayerNorm(settings.hidden, settings.layer_norm_eps)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        positions = torch.arange(input_ids.shape[1], dtype=torch.int32, device=input_ids.device)
        tokens = self.word_embeddings(input_ids) + self.token_type_embeddings(token_type_ids)
        result: Tensor = self.LayerNorm(tokens + self.position_embeddings(positions))
        return result


class SelfAttention(nn.Module):
    def __init__(self, settings: BertSettings) -> None:
        super().__init__()
        self.head_dim = settings.head_dim
        self.query = Linear(settings.hidden, settings.hidden, bias=True)
        self.key = Linear(settings.hidden, settings.hidden, bias=True)
        self.value = Linear(settings.hidden, settings.hidden, bias=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = (
            split_heads(project(x).float(), self.head_dim).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        return attended.transpose(1, 2).flatten(-2).to(x.dtype)


class Output(nn.Module):
    """The end of a block: back to the hidden size, added to the block's input, and normalized."""

    def __init__(self, settings: BertSettings, inputs: int) -> None:
        super().__init__()
        self.dense = Linear(inputs, settings.hidden, bias=True)
        self.LayerNorm = LayerNorm(settings.hidden, settings.layer_norm_eps)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        result: Tensor = self.LayerNorm(self.dense(x) + residual)
        return result


class Layer(nn.Module):
    def __init__(self, settings: BertSettings) -> None:
        super().__init__()
        self.activation = settings.activation
        self.attention = nn.ModuleDict(
            {"self": SelfAttention(settings), "output": Output(settings, settings.hidden)}
        )
        self.intermediate = nn.ModuleDict(
            {"dense": Linear(settings.hidden, settings.intermediate, bias=True)}
        )
        self.output = Output(settings, settings.intermediate)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        hidden = self.attention["output"](self.attention["self"](hidden, mask), hidden)
        result: Tensor = self.output(ACTIVATIONS[self.activation](self.intermediate["dense"](hidden)), hidden)
        return result


class Encoder(nn.Module):
    def __init__(self, settings: BertSettings) -> None:
        super().__init__()
        self.layer = nn.ModuleList(Layer(settings) for _ in range(settings.layers))


class Model(nn.Module):
    def __init__(self, settings: BertSettings) -> None:
        super().__init__()
        self.embeddings = Embeddings(settings)
        self.encoder = Encoder(settings)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> dict[str, Tensor]:
        hidden = self.embeddings(input_ids, token_type_ids)
        # Finite, so that a row of nothing but padding gives numbers and not NaN.
        mask = (attention_mask == 0).float()[:, None, None, :] * -1e30
        for layer in self.encoder.layer:
            hidden = layer(hidden, mask)
        return {"last_hidden_state": hidden.float()}
