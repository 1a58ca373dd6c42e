"""torch's own OpInfo samples, and numbers at the edges, as cases of one exported module."""

import functools
import json
import math
import random
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils import _pytree as pytree

from sharding.export.prepare import prepare
from tests.support.cli import shardc
from tests.support.interpreter import run_plan

EDGES = {
    torch.float32: [
        0.0,
        -0.0,
        1,
        -1,
        0.1,
        0.5,
        -2.5,
        2,
        5,
        15,
        1000,
        -3000,
        1e-6,
        3e9,
        math.inf,
        -math.inf,
        math.nan,
    ],
    torch.int64: [0, 1, -1, 2, -3, 10, 63, 64, 123456789, -123456789, 2**53 + 1, -(2**62)],
    torch.bool: [False, True],
}
MOST_ELEMENTS = 2000
CLAIMED = Path(__file__).with_name("claimed_ops.txt").read_text().split()  # by their names as OpInfos


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


@dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    sample: int  # -1 has every edge value, or every pair of them
    spoilt: bool = False  # some of its first tensor's elements are NaN or infinite

    def __str__(self):
        return f"{self.op} {self.dtype} #{self.sample}{' spoilt' * self.spoilt}"

    @property
    def given(self):
        """The arguments and the keywords."""
        dtype = getattr(torch, self.dtype)
        if self.sample < 0:
            edges = torch.tensor(EDGES[dtype], dtype=dtype)
            if not _takes_pairs(self.op):
                return [edges], op_infos()[self.op].sample_kwargs("cpu", dtype, edges)[0]
            others = edges[edges != 0] if self.dtype == "int64" and self.op.startswith(_DIVIDING) else edges
            return [it.contiguous() for it in torch.meshgrid(edges, others, indexing="ij")], _keywords(self)
        sample = samples(self.op, dtype)[self.sample]
        first = sample.input
        if self.spoilt:
            first = first.clone(memory_format=torch.contiguous_format)
            for start, number in enumerate((math.nan, math.inf, -math.inf)):
                first.view(-1)[start * 2 + 1 :: 11] = number
        return [first, *sample.args], sample.kwargs

    def compute(self, tensors=None):
        """The tensors among its results. `tensors` stand in for those among its arguments."""
        leaves, shape = pytree.tree_flatten(self.given if tensors is None else self.frozen)
        others = iter(tensors or [it.clone() for it in leaves if torch.is_tensor(it)])
        args, keywords = pytree.tree_unflatten(
            [next(others) if torch.is_tensor(it) else it for it in leaves], shape
        )
        return [
            it for it in pytree.tree_leaves(op_infos()[self.op].op(*args, **keywords)) if torch.is_tensor(it)
        ]

    @functools.cached_property
    def frozen(self):
        return self.given

    @property
    def tensors(self):
        return [it for it in pytree.tree_leaves(self.frozen) if torch.is_tensor(it)]


_DIVIDING = ("div.", "floor_divide", "remainder", "fmod", "__rmod__")


def _takes_pairs(op):
    return type(op_infos()[op]).__name__ == "BinaryUfuncInfo"


def _keywords(case):
    return {
        key: it
        for key, it in samples(case.op, getattr(torch, case.dtype))[0].kwargs.items()
        if key == "rounding_mode"
    }


@functools.cache
def samples(op, dtype):
    return list(op_infos()[op].sample_inputs("cpu", dtype))


def cases_of(op, count):
    """Up to `count` samples for each dtype, and the edges. Left out is what a bundle has no way to take."""
    info, chosen = op_infos()[op], []
    is_elementwise = type(info).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")
    for dtype in (it for it in EDGES if it in info.supported_dtypes("cpu")):
        name = str(dtype).removeprefix("torch.")
        fitting = [it for at in range(len(samples(op, dtype))) if _fits(it := Case(op, name, at))]
        own = random.Random(f"{op} {name}").sample(
            fitting, min(len(fitting), count if dtype.is_floating_point else -(-count // 3))
        )
        if is_elementwise:
            own = [it for it in [Case(op, name, -1)] if _fits(it)] + own[1:]
        elif dtype.is_floating_point and op in KEEPING_NAN:
            large = [it for it in fitting if it.tensors[0].numel() > 11]
            own += [Case(op, name, it.sample, True) for it in large[:: max(1, len(large) // 2)]]
        chosen += own
    return chosen


# For these, torch defines what NaN and infinities give.
KEEPING_NAN = {
    *(
        "amax",
        "amin",
        "aminmax",
        "argmax",
        "argmin",
        "argsort",
        "sort",
        "msort",
        "cummax",
        "cummin",
        "cumsum",
    ),
    *("max.reduction_with_dim", "min.reduction_with_dim", "max.reduction_no_dim", "min.reduction_no_dim"),
    *(
        "median",
        "nanmedian",
        "sum",
        "mean",
        "nansum",
        "nanmean",
        "prod",
        "logsumexp",
        "softmax",
        "log_softmax",
    ),
    *("clamp", "where", "any", "all", "scatter_reduce.amax"),
}


def _fits(case):
    try:
        with warnings.catch_warnings(action="ignore"):
            tensors = case.tensors + case.compute()
    except Exception:  # a pair of edges that torch refuses
        return False
    if case.op == "narrow" and case.tensors[1:]:  # its start is data, which the manual says is refused
        return False
    if case.op == "topk" and case.tensors[0].unique().numel() < case.tensors[0].numel():
        return False  # torch leaves open which index of equal values it gives
    is_plain = all(it.layout == torch.strided and not it.is_complex() for it in tensors)
    return is_plain and bool(case.tensors) and all(0 < it.numel() <= MOST_ELEMENTS for it in tensors)


class Net(nn.Module):
    """The samples' tensors are its weights, so that a rule can split them."""

    def __init__(self, config):
        super().__init__()
        self.cases = [Case(*it) for it in config["cases"]]
        self.layers = nn.Sequential(nn.ReLU())
        for number, case in enumerate(self.cases):
            for at, tensor in enumerate(case.tensors):
                self.register_buffer(f"c{number}_{at}", tensor.clone(memory_format=torch.contiguous_format))

    def forward(self, x):
        results = {"x": self.layers(x)}
        for number, case in enumerate(self.cases):
            tensors = [getattr(self, f"c{number}_{at}").clone() for at in range(len(case.tensors))]
            results |= {f"r{number}_{at}": it for at, it in enumerate(case.compute(tensors))}
        return results


def _write(folder, cases, ranks):
    listed = {"cases": [list(vars(it).values())[:4] for it in cases]}
    weights = Net(listed).state_dict()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(listed))
    model = {"factory": f"{__name__}:Net", "layers": "layers", "inputs": {"x": {"shape": [1]}}}
    config, chooser = {"weights": ".", "model": model, "parallel": {"tensor": ranks}}, random.Random(0)
    (folder / "plan.yaml").write_text(json.dumps(config))
    if ranks > 1:
        read = prepare(folder / "plan.yaml", allow_code=True).plan.outline.weights
        dims = {it.name: [dim for dim, size in enumerate(it.tensor.shape) if size > 1] for it in read}
        rules = {name: {"split": chooser.choice(own)} for name, own in dims.items() if own}
        (folder / "plan.yaml").write_text(json.dumps(config | {"rules": rules}))
    return folder / "plan.yaml"


class Failure(Exception):
    """With "refused" or "FAILED", and the message."""


def _compiled(folder, cases, ranks):
    done = shardc("export", _write(folder, cases, ranks), "-o", folder / "bundle", "--allow-code", "--json")
    if done.exit_code:
        error = json.loads(done.stdout)["error"]
        raise Failure("refused" if done.exit_code == 2 and error["at"] else "FAILED", error["message"])
    save_file({"x": torch.ones(1)}, folder / "in")
    command = ["run", folder / "bundle", "--inputs", folder / "in", "--outputs", folder / "out"]
    ran = subprocess.run(
        [sys.executable, "-c", "from shardc_cli.main import main; main()", *command],
        capture_output=True,
        text=True,
    )
    if ran.returncode:
        raise Failure("FAILED", f"run exits with {ran.returncode}: {ran.stderr[-200:]}")
    return load_file(folder / "out")


def _interpreted(folder, cases, ranks):
    export = prepare(_write(folder, cases, ranks), allow_code=True)
    return run_plan(export.plan, export.front_end.graph, {"x": torch.ones(1)}, {})[0]


def faults(folder, cases, ranks, compiled=True):
    """Yields each case that is not right, with "refused", "WRONG" or "FAILED", and a remark."""
    try:
        with warnings.catch_warnings(action="ignore"):
            got = (_compiled if compiled else _interpreted)(folder, cases, ranks)
    except Exception as error:
        if cases[1:]:
            for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
                yield from faults(folder, half, ranks, compiled)
        else:
            yield cases[0], *(error.args if isinstance(error, Failure) else ("FAILED", repr(error)))
        return
    for number, case in enumerate(cases):
        with warnings.catch_warnings(action="ignore"):
            results = case.compute()
        for at, wanted in enumerate(results):
            if difference := _difference(case, got[f"r{number}_{at}"], wanted):
                yield case, "WRONG", f"result {at}: {difference}"
                break


def _difference(case, got, wanted):
    if got.shape != wanted.shape or got.dtype != (
        torch.float32 if wanted.is_floating_point() else wanted.dtype
    ):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    if wanted.is_floating_point():
        # A sum is only as exact as its largest terms.
        floor = 1e-6 if case.sample < 0 else 2e-5 * float(wanted.nan_to_num(0, 0, 0).abs().max().clamp(min=1))
        right = torch.isclose(got, wanted.float(), 2e-4, floor, equal_nan=True)
    else:
        right = got == wanted
    wrong = (~right).nonzero()[:3].tolist()
    shown = [
        [it[tuple(at)].item() for it in (*case.tensors, got, wanted) if it.shape == got.shape] for at in wrong
    ]
    return wrong and f"[operands..., got, wanted] = {shown}"
