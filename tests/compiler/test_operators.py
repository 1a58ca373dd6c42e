"""Lines of torch that IREE alone computes wrongly or not at all, through really compiled modules."""

import random
import runpy

import pytest
import torch
from safetensors.torch import save_model

from tests.support.bundles import export
from tests.support.op_samples import CLAIMED, cases_of, faults
from tests.support.running import run_forward

NET = """\
import torch
from torch import nn
from torch.nn import functional
class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(8, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
        self.lstm = nn.LSTM(1, 3, batch_first=True)
    def forward(self, x, ids, mask):
        x, (batch, length), results = self.blocks(x), ids.shape, {}
        rows = torch.arange(batch)
"""
INPUTS = {
    "x": {"shape": ["batch", "context", 8]},
    "ids": {"shape": ["batch", "context"], "dtype": "int64"},
    "mask": {"shape": ["batch", "context"], "dtype": "bool"},
}
LINES = {
    "assigning": [
        "y[:, -1] = 0",
        "y[..., -2] = y[..., 0]",
        "y[:, -1:, -5:-1:2] = 7",
        "y[~mask] = 0",
        "y[ids > 100] = 1",
        "y[mask] = torch.arange(8.0)",
        "y[..., torch.arange(8) % 3 == 0] = 2",
        "y[..., [1, -1]] += 1",
        "y[rows, -1] = 0",
        "y[rows, ids[:, 0] % length - length] = x[:, 0] * 2",
        "y.index_put_((rows[:, None], ids * 0), x, accumulate=True)",
        "y.index_fill_(2, torch.tensor([-1, 2]), 5)",
        "y.index_add_(2, torch.tensor([3, 3]), x[..., :2])",
    ],
    "choosing": [
        "y = x[rows, mask.sum(1) - 1]",
        "y = x[:, ids[0] % length, ids[0] - 8]",
        "y = x[rows, :, ids[:, 0]]",
        "y = x[..., [-1, 0]]",
        "y = x.roll((2, -3), (1, 2))",
        "y = functional.pad(x, (-2, 1, 1, 0))",
        "y = x.topk(3).values",
        "y = x.argsort(-1)",
        "y = x.sort(1).values",
    ],
    "computing": [
        "y = x[..., None] ** torch.arange(4)",
        "y = (x.abs() * mask[..., None]) ** ids[..., None].float().sqrt()",
        "y = (-2.0) ** ids",
        "y = x**5 + (x - 9) ** -2 + x**0",
        "y = ids**3 + (ids - 4).fmod(3)",
        "y = (ids + 1) ** -0.5",
        "y = functional.adaptive_avg_pool1d(x.mT, 1)",
    ],
    "edges": [
        "y = (ids * 0 + 123456789) // 10 + (ids * 0 + 2**60 + 1) // length % 1000",
        "y = ids.new_full((24,), 2**40 + 5) % (torch.arange(24).int() + 3 + ids[0, 0].int())",
        "y = (ids * 0 + 5.0) // 0.1 + (2.0 ** (ids + 15)).long()",
        "y = (x - 3000).asinh() + torch.atan2(x * 0, x * 0) + (x.abs() + 1).log10()",
        "y = (ids * 2.0**33 + 2**20).sin() + (ids * -(2.0**100)).cos()",
        "y = 1 / torch.stack([(x * 0).ceil(), (x / 9).trunc(), (x / 9).round(), (x * 0).sin()])",
        "y = ids | 12",
        "y = torch.eye(length) @ x",
        "y = x.sum() + x.mean() + x.max()",
    ],
    "NaN": [
        "y = torch.maximum(x.log(), x) + functional.hardtanh(x.sqrt())",
        "y = x.log().argmax(1) + x.log().argmin(-1).sum()",
        "y = x.log().sort(1, descending=True).values",
        "y = x.log().cummax(1).values",
    ],
    "ordering": [
        "y = ids.sort(dim=1, stable=True).indices",
        "y = x.median(1).values + x.median()",
        "y = torch.searchsorted(ids.sort(1).values, ids)",
        "y = functional.adaptive_max_pool1d(x.mT, 3)",
        "y = x.scatter_reduce(2, ids[..., None].expand(-1, -1, 3), x, 'amax', include_self=False)",
        "y = functional.embedding_bag(ids, self.blocks[0].weight)",
        "y = functional.grid_sample(x[:, None], x.view(batch, length, 4, 2), align_corners=False)",
    ],
    "layers": [
        "y = self.encoder(x)",
        "y = self.lstm(x[:, 0, :2, None])[0]",
        "y = functional.scaled_dot_product_attention(x, x, x, is_causal=length > 1 and mask is None)",
    ],
}


@pytest.mark.parametrize("lines", LINES.values(), ids=LINES)
def test_lines_give_what_torch_gives(tmp_path, lines):
    body = "".join(f"        y = x.clone(); {line}; results[{line!r}] = y\n" for line in lines)
    (tmp_path / "net.py").write_text(f"{NET}{body}        return results\n")
    torch.manual_seed(0)
    model = runpy.run_path(tmp_path / "net.py")["Net"]({}).eval().requires_grad_(False)
    save_model(model, tmp_path / "model.safetensors")
    described = {"factory": "net.py:Net", "layers": "blocks", "inputs": INPUTS}
    bundle = export(tmp_path, "model.safetensors", "--allow-code", model=described)
    for shape in [(1, 1), (2, 1), (3, 11)]:
        inputs = {
            "x": torch.randn(*shape, 8),
            "ids": torch.randint(8, shape),
            "mask": torch.rand(shape) < 0.7,
        }
        torch.testing.assert_close(
            run_forward(bundle, inputs), model(**inputs), rtol=1e-4, atol=1e-5, equal_nan=True
        )


def test_a_seeded_slice_of_torchs_own_samples_whole_and_split(tmp_path):
    """`scripts/check-ops` runs them all."""
    cases = [case for op in random.Random(0).sample(CLAIMED, 4) for case in cases_of(op, 1)]
    assert len(cases) > 4
    for ranks in (1, 2):
        assert not list(faults(tmp_path, cases, ranks))


def test_an_operator_that_the_compiler_cannot_take_is_refused_at_its_line(tmp_path):
    ((_, result, remark),) = faults(tmp_path, cases_of("lgamma", 1)[:1], 1)
    assert (result, remark) == (
        "refused",
        "cannot export `Case.compute`: IREE cannot compile `lgamma` with these arguments",
    )
