"""The Arm kernels' numbers, from IREE's own Arm runtime under qemu-user."""

import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

import click
import numpy as np

from sharding.compiler.iree.flags import resolve_target
from sharding.compiler.stage_mlir import vector_unit_of
from sharding.targets import parse_target
from tests.compiler.test_matmuls import BFLOAT16, INTEGERS, OTHERS, ROWS, allowed_error
from tests.support.matmuls import activations, error_of, module_of, stored_arrays

CPUS = ("cortex-a72", "neoverse-n1", "neoverse-v2")  # plain; dotprod; and i8mm and bf16 too
QEMU = ("qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu")


def arm_runtime(folder: Path) -> Path:
    wanted = f"iree-base-runtime=={metadata.version('iree-base-runtime')}"
    platform = ("--platform", "manylinux_2_28_aarch64", "--only-binary=:all:", "--no-deps")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-qq", *platform, "-d", folder, wanted], check=True
    )
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    program = next(folder.rglob("iree-run-module"))
    program.chmod(0o755)
    return program


def run(program: Path, folder: Path, function: str, arrays: list[np.ndarray]) -> np.ndarray:
    inputs = []
    for number, array in enumerate(arrays):
        (folder / f"{number}.bin").write_bytes(array.tobytes())
        element = {"bfloat16": "bf16"}.get(array.dtype.name, f"{array.dtype.kind}{8 * array.itemsize}")
        inputs.append(f"--input={'x'.join(map(str, array.shape))}x{element}=@{folder}/{number}.bin")
    given = [f"--module={folder}/module.vmfb", "--device=local-sync", f"--function={function}", *inputs]
    subprocess.run(
        [*QEMU, program, *given, f"--output=@{folder}/out.npy"], check=True, stdout=subprocess.DEVNULL
    )
    return np.load(folder / "out.npy")


@click.command()
def main() -> None:
    """Compare the products of three Arm CPUs with float64. Exits 1 if one is off.

    It needs Debian's qemu-user and libstdc++6-arm64-cross.
    """
    weights, failed = BFLOAT16 + INTEGERS + OTHERS[:3], False
    with tempfile.TemporaryDirectory(prefix="shardc-arm-") as scratch:
        folder = Path(scratch)
        program, loaded = arm_runtime(folder), [it.load(folder) for it in weights]
        tensors = [(tensor, it.transposed) for (tensor, _), it in zip(loaded, weights, strict=True)]
        for cpu in CPUS:
            machine = resolve_target(parse_target(f"cpu:{cpu}"))
            unit = vector_unit_of(machine)
            (folder / "module.vmfb").write_bytes(module_of(unit, machine.flags, tensors, "bf16"))
            for number, (weight, (tensor, matrix)) in enumerate(zip(weights, loaded, strict=True)):
                given = (activations(rows, matrix.shape[1]) for rows in ROWS[1:])
                parts = stored_arrays(tensor).values()
                error = max(
                    error_of(run(program, folder, f"linear{number}", [x, *parts]), x, matrix) for x in given
                )
                failed |= (is_off := error >= allowed_error(weight, tensor))
                click.echo(f"{cpu}: {weight.scheme}: off by {error:.0e}{': WRONG' * is_off}")
    raise SystemExit(failed)


if __name__ == "__main__":
    main(prog_name="scripts/check-arm")
