"""The rewrite into one submission, against the same modules as IREE compiles them by itself."""

import functools

import iree.runtime as iree
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sharding.compiler.iree import one_submission
from sharding.compiler.iree.driver import Compiler
from sharding.compiler.iree.flags import resolve_target
from sharding.compiler.iree.module_builder import FLAGS
from sharding.compiler.iree.one_submission import in_one_submission
from sharding.errors import ShardcError
from sharding.runtime.device.hal import DeviceBinding, Hardware
from sharding.targets import parse_target
from tests.support.bundles import export, exported
from tests.support.cli import shardc

SIZE = 32768  # float32 values, which is more than the pool's smallest block holds
NEVER = "attributes {inlining_policy = #util.inline.never}"


def inner(name, arguments, body):
    """A function in the form that shardc's layers have. Its body defines `%result`."""
    formals = ", ".join(f"{argument}: !t" for argument in arguments)
    return f"""util.func private @{name}(%token: index, {formals}) -> (%token, !t) {NEVER} {{
      %c0 = arith.constant 0 : index
      {body}
      util.return %token, %result : index, !t
    }}"""


def call(result, name, *arguments):
    given, types = ", ".join(arguments), ", ".join("!t" for _ in arguments)
    return f"{result}_token, {result} = util.call @{name}(%c0, {given}) : (index, {types}) -> (%c0, !t)"


def entry(name, body):
    return f"""util.func public @{name}(%x: !t) -> !t {{
      %c0 = arith.constant 0 : index
      {body}
      util.return %result : !t
    }}"""


def lines(*statements):
    return "\n".join(statements)


def chain(layer, depth):
    names = ["%x", *(f"%hidden{index}" for index in range(depth - 1)), "%result"]
    return lines(*(call(names[index + 1], layer, names[index], "%x") for index in range(depth)))


def on_sign(value, positive, negative):
    """Branches on a tensor's first element. The branches define `%then` and `%else`."""
    return f"""%first = tensor.extract {value}[%c0] : !t
      %zero = arith.constant 0.0 : f32
      %is_positive = arith.cmpf ogt, %first, %zero : f32
      %result = scf.if %is_positive -> !t {{
        {positive}
        scf.yield %then : !t
      }} else {{
        {negative}
        scf.yield %else : !t
      }}"""


# It reads its input backwards, so it goes wrong if the result is given an input's memory.
MIX = f"""%empty = tensor.empty() : !t
  %result = linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}}
      outs(%empty : !t) {{
    ^bb0(%unused: f32):
      %last = arith.constant {SIZE - 1} : index
      %half = arith.constant 0.5 : f32
      %index = linalg.index 0 : index
      %mirrored = arith.subi %last, %index : index
      %left = tensor.extract %a[%mirrored] : !t
      %right = tensor.extract %b[%index] : !t
      %scaled = arith.mulf %left, %half : f32
      %difference = arith.subf %scaled, %right : f32
      linalg.yield %difference : f32
  }} -> !t"""
LAYERS = lines(
    f"!t = tensor<{SIZE}xf32>",
    inner("mix", ["%a", "%b"], MIX),
    inner("block", ["%a", "%b"], lines(call("%m", "mix", "%a", "%b"), call("%result", "mix", "%m", "%a"))),
    inner("same", ["%result"], ""),
    inner(
        "branching",
        ["%a", "%b"],
        lines(
            call("%m", "mix", "%a", "%b"),
            "%flag = util.optimization_barrier %c0 : index",
            "%is_zero = arith.cmpi eq, %flag, %c0 : index",
            "cf.cond_br %is_zero, ^once, ^twice\n^twice:",
            call("%other", "block", "%m", "%a"),
            "util.return %token, %other : index, !t\n^once:",
            call("%result", "mix", "%m", "%a"),
        ),
    ),
)
ENTRIES = {
    "shallow": chain("block", 3),
    "deep": chain("block", 12),
    "shallow_with_branches": chain("branching", 3),
    "deep_with_branches": chain("branching", 12),
    "residual": lines(
        call("%early", "mix", "%x", "%x"),
        call("%a", "block", "%early", "%x"),
        call("%b", "block", "%a", "%x"),
        call("%result", "mix", "%b", "%early"),
    ),
    "returned_argument": lines(
        call("%a", "mix", "%x", "%x"),
        call("%b", "same", "%a"),
        call("%c", "block", "%x", "%x"),
        call("%result", "mix", "%b", "%c"),
    ),
    "branch_on_data": lines(
        call("%a", "mix", "%x", "%x"),
        on_sign("%a", call("%then", "block", "%a", "%x"), call("%else", "mix", "%a", "%a")),
    ),
    "loop": f"""%c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      %turns = util.optimization_barrier %c4 : index
      {call("%a", "mix", "%x", "%x")}
      %result = scf.for %turn = %c0 to %turns step %c1 iter_args(%carried = %x) -> !t {{
        {call("%next", "block", "%carried", "%a")}
        scf.yield %next : !t
      }}""",
    "calls_an_entry": lines(
        call("%a", "mix", "%x", "%x"),
        "%b = util.call @residual(%a) : (!t) -> !t",
        call("%result", "mix", "%b", "%a"),
    ),
}

# Host code as IREE could write it, for operations that it seldom chooses.
ON_QUEUE = "<%device : !hal.device> affinity(%any) wait(%now)"


def awaited(name, operation):
    """A queue operation, in which SIGNAL stands for its fence, and the wait for it."""
    return f"""{name}_done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
      {operation.replace("SIGNAL", f"{ON_QUEUE} signal({name}_done)")}
      {name}_status = hal.fence.await until([{name}_done]) timeout_millis(%forever) flags("None") : i32
      util.status.check_ok {name}_status, "failed"
    """


def allocate(name, memory="%on_device", usage="%usage"):
    options = f'pool(%pool) type({memory}) usage({usage}) flags("None")'
    return awaited(name, f"{name} = hal.device.queue.alloca SIGNAL {options} : !hal.buffer{{%c16}}")


def copy(source, target):
    buffers = f"source({source} : !hal.buffer)[%c0] target({target} : !hal.buffer)[%c0]"
    return awaited(f"{target}_copy", f'hal.device.queue.copy SIGNAL {buffers} length(%c16) flags("None")')


def fill(target, length):
    place = f"target({target} : !hal.buffer)[%c0] length({length})"
    return awaited(
        f"{target}_fill", f'hal.device.queue.fill SIGNAL {place} pattern(%one : i32) flags("None")'
    )


def host_entry(name, body):
    """It takes four float32 values in `%input`, and gives those in `%result`."""
    return f"""util.func public @{name}(%view: !hal.buffer_view) -> !hal.buffer_view {{
      {lines(*(f"%c{value} = arith.constant {value} : index" for value in (0, 4, 8, 16)))}
      %any = arith.constant -1 : i64
      %pool = arith.constant 0 : i64
      %forever = arith.constant -1 : i32
      %one = arith.constant 0x3F800000 : i32
      %now = util.null : !hal.fence
      %device = util.global.load @__device_0 : !hal.device
      %on_device = hal.memory_type<"DeviceLocal"> : i32
      %on_host = hal.memory_type<"HostLocal|DeviceVisible"> : i32
      %usage = hal.buffer_usage<"Transfer|DispatchStorage"> : i32
      %mappable = hal.buffer_usage<"Transfer|Mapping"> : i32
      %input = hal.buffer_view.buffer<%view : !hal.buffer_view> : !hal.buffer
      {body}
      %f32 = hal.element_type<f32> : i32
      %dense = hal.encoding_type<dense_row_major> : i32
      %output = hal.buffer_view.create buffer(%result : !hal.buffer)[%c0, %c16] shape([%c4])
        type(%f32) encoding(%dense) : !hal.buffer_view
      util.return %output : !hal.buffer_view
    }}"""


HOST_SUPPORT = f"""
    util.global private @__device_0 : !hal.device
    util.initializer {{
      %c0 = arith.constant 0 : index
      %device = hal.devices.get %c0 : !hal.device
      util.global.store %device, @__device_0 : !hal.device
      util.return
    }}
    util.func private @subspan(%whole: !hal.buffer, %start: index, %length: index) -> !hal.buffer {NEVER} {{
      %part = hal.buffer.subspan<%whole : !hal.buffer>[%start, %length] : !hal.buffer
      util.return %part : !hal.buffer
    }}"""
# Each with what it makes of 5, 6, 7, 8.
HOST_ENTRIES = {
    "transfers": (
        lines(
            allocate("%result"),
            copy("%input", "%result"),
            fill("%result", "%c4"),
            "%data = util.buffer.constant : !util.buffer = dense<[2.0, 3.0]> : tensor<2xf32>",
            awaited(
                "%update",
                "hal.device.queue.update SIGNAL source(%data : !util.buffer)[%c4]"
                ' target(%result : !hal.buffer)[%c8] length(%c4) flags("None")',
            ),
        ),
        [1, 6, 3, 8],
    ),
    "host_store": (
        lines(
            allocate("%staging", "%on_host", "%mappable"),
            copy("%input", "%staging"),
            "hal.buffer.store<%staging : !hal.buffer>[%c4] value(%one : i32)",
            allocate("%result"),
            copy("%staging", "%result"),
        ),
        [5, 1, 7, 8],
    ),
    "returned_subspan": (
        lines(
            allocate("%whole"),
            copy("%input", "%whole"),
            "%part = util.call @subspan(%whole, %c0, %c16) : (!hal.buffer, index, index) -> !hal.buffer",
            allocate("%other"),
            fill("%other", "%c16"),
            allocate("%result"),
            copy("%part", "%result"),
        ),
        [5, 6, 7, 8],
    ),
}


def compile_with(source, *flags):
    with Compiler(1) as compiler:
        return compiler.run(source, [*FLAGS, *resolve_target(parse_target("cpu")).flags, *flags], "the test")


@functools.cache
def host_code():
    source = lines(LAYERS, *(entry(name, body) for name, body in ENTRIES.items()))
    return compile_with(source.encode(), *one_submission.FLAGS, "--compile-to=hal")


def handwritten(*parts):
    return lines(HOST_SUPPORT, *parts).encode()


@functools.cache
def binary(code, rewritten):
    return compile_with(in_one_submission(code, "local-task") if rewritten else code, "--compile-from=hal")


class Loaded:
    def __init__(self, code, *, rewritten):
        self.hardware, instance = Hardware(DeviceBinding("local-task", "")), iree.VmInstance()
        self._module = iree.VmModule.copy_buffer(instance, binary(code, rewritten))
        hal = iree.create_hal_module(instance, self.hardware.device)
        self._context = iree.VmContext(instance, [hal, self._module])

    def invoke(self, name, *views):
        arguments, results = iree.VmVariantList(len(views)), iree.VmVariantList(1)
        for view in views:
            arguments.push_ref(view)
        self._context.invoke(self._module.lookup_function(name), arguments, results)
        return results

    def read(self, results):
        return self.hardware.peek(results.get_as_object(0, iree.HalBufferView), np.dtype("float32")).copy()

    def run(self, name, values):
        return self.read(self.invoke(name, self.hardware.upload(values)))

    def allocated_bytes(self):
        return self.hardware.device.allocator.statistics["device_bytes_allocated"]


def random_values(seed=0):
    return np.random.default_rng(seed).standard_normal(SIZE, np.float32)


@pytest.mark.parametrize("name", ENTRIES)
def test_the_numbers_are_those_without_the_rewrite(name):
    plain, rewritten = (Loaded(host_code(), rewritten=flag) for flag in (False, True))
    inputs = [random_values(), -random_values(), random_values(1)]  # the two signs take both branches
    # All are read at the end, since a result must outlive later calls.
    results = [rewritten.invoke(name, rewritten.hardware.upload(values)) for values in inputs]
    for values, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(rewritten.read(result), plain.run(name, values))


@pytest.mark.parametrize("name", HOST_ENTRIES)
def test_seldom_used_host_operations(name):
    code = handwritten(*(host_entry(each, body) for each, (body, _) in HOST_ENTRIES.items()))
    for rewritten in (False, True):
        got = Loaded(code, rewritten=rewritten).run(name, np.float32([5, 6, 7, 8]))
        assert got.tolist() == HOST_ENTRIES[name][1]


def test_a_step_is_one_submission_that_repeats_on_new_inputs():
    plain, rewritten = (Loaded(host_code(), rewritten=flag) for flag in (False, True))
    view = rewritten.hardware.upload(random_values())
    rewritten.invoke("step_begin")
    results = {name: rewritten.invoke(name, view) for name in ("deep", "loop", "calls_an_entry")}
    assert rewritten.invoke("step_finish").get_variant(0) == 1
    np.ndarray(SIZE, np.float32, view.map())[:] = random_values(1)
    rewritten.invoke("step_repeat")
    for name, result in results.items():
        np.testing.assert_array_equal(rewritten.read(result), plain.run(name, random_values(1)))


def test_a_step_in_which_the_host_reads_cannot_be_repeated():
    module = Loaded(host_code(), rewritten=True)
    view = module.hardware.upload(random_values())
    module.invoke("step_begin")
    module.invoke("branch_on_data", view)
    assert module.invoke("step_finish").get_variant(0) == 0


def bytes_allocated_by_two_steps(code, name):
    module, allocated = Loaded(code, rewritten=True), []
    view = module.hardware.upload(random_values())
    for _ in range(2):
        before = module.allocated_bytes()
        module.invoke("step_begin")
        module.invoke(name, view)
        module.invoke("step_finish")
        allocated.append(module.allocated_bytes() - before)
    return allocated


@pytest.mark.parametrize("kind", ["", "_with_branches"])
def test_memory_does_not_grow_with_depth_and_a_second_step_allocates_nothing(kind):
    first, second = bytes_allocated_by_two_steps(host_code(), f"deep{kind}")
    assert 0 < first <= bytes_allocated_by_two_steps(host_code(), f"shallow{kind}")[0]
    assert second == 0


def test_a_buffer_that_is_deallocated_after_a_branch_is_reused():
    deallocate = 'hal.device.queue.dealloca SIGNAL buffer(%early : !hal.buffer) flags("None")'
    body = lines(allocate("%early"), "cf.br ^next\n^next:", awaited("%free", deallocate), allocate("%result"))
    code = handwritten(host_entry("two", body), host_entry("one", allocate("%result")))
    assert bytes_allocated_by_two_steps(code, "two") == bytes_allocated_by_two_steps(code, "one")


def logits_of(bundle, path):
    rows = ("--tokens", "5,6,7,8,9", "--tokens", "10")
    result = shardc("run", bundle, *rows, "--max-new-tokens", 4, "--ignore-eos", "--outputs", path)
    assert result.exit_code == 0, result.output
    return load_file(path)["logits"]


def test_a_sharded_model_gives_the_same_logits(tmp_path, monkeypatch):
    rewritten = exported(tensor=2)
    monkeypatch.setattr(one_submission, "in_one_submission", lambda code, _: code)
    plain = export(tmp_path, rewritten.with_name("checkpoint"), "--no-cache", parallel={"tensor": 2})
    for bundle in (plain, rewritten):
        assert {b"step_begin" in path.read_bytes() for path in bundle.rglob("*.vmfb")} == {bundle != plain}
    assert torch.equal(logits_of(rewritten, tmp_path / "got"), logits_of(plain, tmp_path / "wanted"))


GATHER = """
    util.func private @comm.all_gather(!hal.buffer_view) -> !hal.buffer_view
    util.func public @main(%view: !hal.buffer_view) {
      %all = util.call @comm.all_gather(%view) : (!hal.buffer_view) -> !hal.buffer_view
      util.return
    }"""


@pytest.mark.parametrize(("driver", "collective"), [("cuda", "all_gather"), ("hip", "all_reduce with sum")])
def test_the_driver_decides_how_ranks_gather(driver, collective):
    assert f"op(<{collective} : ui8>)" in in_one_submission(handwritten(GATHER), driver).decode()


FLUSH = "hal.device.queue.flush<%device : !hal.device> affinity(%any)"


def main_with(statement):
    return host_entry("main", lines(allocate("%result"), statement))


REFUSED = {
    "`hal.device.queue.flush` is left in `main`": handwritten(main_with(FLUSH)),
    "`hal.device.queue.flush` is left in `nested`": handwritten(
        host_entry("nested", lines(allocate("%result"), f"scf.for %i = %c0 to %c8 step %c4 {{ {FLUSH} }}"))
    ),
    "`hal.fence.signal` is left in `main`": handwritten(main_with("hal.fence.signal<%now : !hal.fence>")),
    "`main` keeps a buffer by `util.global.store`": handwritten(
        "util.global private mutable @kept : !hal.buffer",
        main_with("util.global.store %result, @kept : !hal.buffer"),
    ),
    "the memory type of an allocation is not a constant": handwritten(
        host_entry("main", allocate("%result", memory="%forever"))
    ),
    "it imports `comm.all_to_all`": handwritten(GATHER.replace("all_gather", "all_to_all")),
    "it reads the shape of a collective's result": handwritten(
        GATHER.replace(
            "util.return", "%size = hal.buffer_view.dim<%all : !hal.buffer_view>[0] : index\nutil.return"
        )
    ),
    "step_exchange": handwritten(GATHER),  # a CPU's collectives need that kernel
    "it has no public function": handwritten(),
    "custom op 'nonsense' is unknown": b"nonsense",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_rewritten_is_refused(reason):
    with pytest.raises(ShardcError, match=f"cannot be rewritten into one submission: .*{reason}"):
        in_one_submission(REFUSED[reason], "local-task")


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--compile-to=hal"], "hal.device.queue.execute.indirect"),
        ([*one_submission.FLAGS, "--compile-to=stream"], "stream."),
    ],
)
def test_code_from_other_flags_is_refused(flags, left):
    source = lines(f"!t = tensor<{SIZE}xf32>", entry("main", "%result = arith.addf %x, %x : !t"))
    with pytest.raises(ShardcError, match=f"`{left}.*` is left in"):
        in_one_submission(compile_with(source.encode(), *flags), "local-task")
