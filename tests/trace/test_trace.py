import textwrap

import pytest
import torch
import yaml
from safetensors.torch import save_file

from sharding.export.prepare import prepare
from sharding.ir.graph import LayerCall
from tests.support.cli import shardc
from tests.support.own import X, write_own

NET = """\
import torch
from tests.support.zoo import Plain, Residual
class Net(Plain):
    def forward(self, x):
"""


def plan_of(folder, body, *flags, prelude=NET, **model):
    write_own(folder, "Plain")
    (folder / "net.py").write_text(prelude + textwrap.indent(body, " " * 8))
    config = {"factory": "net.py:Net", "layers": "blocks", "inputs": X, **model}
    (folder / "plan.yaml").write_text(yaml.safe_dump({"weights": ".", "model": config}))
    return shardc("plan", folder / "plan.yaml", *flags)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x = x[x.sum((1, 2)).nonzero()[:, 0]]", "`nonzero` makes a size or a Python value depend on"),
        ("x = x[x.sum((1, 2)) > 0]", "`index` makes a size"),
        ("x[x.sum(-1) > 0] = x[0]", "it assigns by a mask, and not one value"),
        ("x = x * 2 if x.sum() > 0 else x", "`item` makes a size or a Python value depend on"),
        ("x = x + torch.randn_like(x)", "gives random numbers"),
        (
            "x = x * 2 if x.shape[1] > 1 else x",
            "it tests context > 1, and does something else at context = 1",
        ),
        ("x = x * 2 if x.shape[1] - 1 else x", "does something else at context = 1"),
        ("x = x * 2 if x.shape[1] > 100 else x", "does something else at context = 101"),
        (
            "x = sum(x[:, at] for at in range(x.shape[1]))",
            "it turns the dynamic size `context` into one fixed number",
        ),
        ("x = x + torch.ones(50, 24)[: x.shape[1]]", "`limits` allow context = 51"),
        ("x = x[:, -2:]", "its slice keeps 2 of context indices, which is wrong where dynamic sizes are 1"),
        ("x = x[:, 2:]", "its slice keeps context - 2 of context"),
        ("self.blocks[0].up.bias.add_(1)", "changes a weight or a buffer in place"),
        ("x = x.view(7, 7)", "RuntimeError"),
        ("x = self.missing(x)", "AttributeError"),
        ("x = self.blocks[0](self.blocks[1](x))", "it calls layer 0 after layer 1"),
    ],
)
def test_what_cannot_be_exported_is_refused_at_its_line(tmp_path, line, cause):
    result = plan_of(tmp_path, f"{line}\nreturn super().forward(x)", "--allow-code")
    assert result.exit_code == 2
    assert "cannot export `Net.forward" in result.stderr
    assert cause in result.stderr
    assert f"--> {tmp_path / 'net.py'}:5" in result.stderr


def test_a_test_of_a_size_that_changes_nothing_is_fine(tmp_path):
    body = (
        "assert x.shape[1] <= 2048\nlong = x.shape[1] > 1\nif long: print('long')\nreturn super().forward(x)"
    )
    result = plan_of(tmp_path, body, "--allow-code", "--json")
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("{")


def test_no_code_is_imported_unless_allowed(tmp_path):
    result = plan_of(tmp_path, "pass", prelude=f"open({str(tmp_path / 'ran')!r}, 'w')\n{NET}")
    assert result.exit_code == 2
    assert "--allow-code" in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"layers": "block"}, "did you mean `blocks`?"),
        ({"factory": "net.py:Nett"}, "did you mean `Net`?"),
        ({"factory": "nett.py:Net"}, "there is no file"),
        ({"factory": "no.such.package:build"}, "there is no module `no.such.package`"),
        ({"factory": "builtins:len"}, "returns int, not an nn.Module"),
        ({"inputs": {"y": X["x"]}}, "unexpected keyword argument 'y'"),
    ],
)
def test_a_wrong_description_of_the_model_is_refused(tmp_path, model, message):
    result = plan_of(tmp_path, "return super().forward(x)", "--allow-code", **model)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_stored_dtype_that_the_module_would_misread_is_refused(tmp_path):
    plan_of(tmp_path, "return super().forward(x)")
    model, _ = write_own(tmp_path, "Plain")
    save_file(
        model.state_dict() | {"blocks.0.up.bias": torch.ones(40).long()}, tmp_path / "model.safetensors"
    )
    result = shardc("plan", tmp_path / "plan.yaml", "--allow-code")
    assert result.exit_code == 2
    assert "`blocks.0.up.bias` is stored as int64" in result.stderr


@pytest.mark.parametrize(("name", "pattern"), [("Plain", [0, 0, 0, 0]), ("Skips", [0, 0, 1, 2])])
def test_equal_layers_share_one_program_and_others_do_not(tmp_path, name, pattern):
    _, config = write_own(tmp_path, name)
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump({"weights": ".", **config}))
    nodes = prepare(tmp_path / "plan.yaml", allow_code=True).front_end.graph.program.nodes
    bodies = [node.op.body for node in nodes if isinstance(node.op, LayerCall)]
    assert [list(dict.fromkeys(bodies)).index(body) for body in bodies] == pattern


LAYERED = """\
import torch, types
from tests.support.zoo import Plain, Residual
SHARED = types.SimpleNamespace(count=0)
class Layer(Residual):
    def __init__(self):
        super().__init__()
        self.shared = SHARED
    def forward(self, x, other=None):
        {}
class Net(Plain):
    def __init__(self, config):
        super().__init__(config, Layer)
    def forward(self, x):
"""


@pytest.mark.parametrize(
    ("layer", "body"),
    [
        ("return x[..., :12]", "x = x * 1; self.blocks[0](x).mul_(2); return x"),
        ("return x[..., :12]", "x = x * 1; part = self.blocks[0](x); x.mul_(2); return part"),
        ("y = x * 2; return y, y[0]", "a, b = self.blocks[0](x); a.mul_(2); return b"),
        ("x.mul_(2); return other + 1", "x = x * 1; return self.blocks[0](x, x[0])"),
    ],
)
def test_a_write_to_memory_shared_across_a_layers_edge_is_refused(tmp_path, layer, body):
    result = plan_of(tmp_path, body, "--allow-code", prelude=LAYERED.format(layer))
    assert (result.exit_code, "shares memory with another argument or result" in result.stderr) == (2, True)


def test_layers_that_change_a_shared_object_are_each_traced(tmp_path):
    prelude = LAYERED.format("self.shared.count = (self.shared.count + 1) % 2; return x * self.shared.count")
    assert plan_of(tmp_path, "return super().forward(x)", "--allow-code", prelude=prelude).exit_code == 0
    nodes = prepare(tmp_path / "plan.yaml", allow_code=True).front_end.graph.program.nodes
    first, second, third, fourth = (node.op.body for node in nodes if isinstance(node.op, LayerCall))
    assert first is third is not second is fourth
