"""A bundle against the unsharded model, with one stage loaded at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.progress import observe
from sharding.bundle.recorded import recorded_config
from sharding.bundle.side_files import SideFiles
from sharding.bundle.weights import fetch_for
from sharding.errors import CheckError
from sharding.frontends import front_end_named
from sharding.frontends.fit import open_weights
from sharding.frontends.pretrained import transformers_reference
from sharding.ir.batch import Choices
from sharding.ir.functions import DRAFT
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.assignment import bind_device, parse_device_map
from sharding.runtime.device.threaded_stage import load_stage
from sharding.runtime.engine.padded import chosen_on_host
from sharding.runtime.inputs.forward import check_inputs
from sharding.runtime.tensor_files import read_inputs
from sharding.theta.deriving import with_expanded
from sharding.theta.layout import Array
from sharding.verify.graph_facts import exact_outputs, widest_window
from sharding.verify.quantization_cost import Cost, decoder_cost, forward_cost
from sharding.verify.recorded_calls import Trial
from sharding.verify.references import (
    Expected,
    expected_of_decoder,
    expected_of_draft,
    expected_of_encoder,
    first_taken,
)
from sharding.verify.trials import (
    draft_trial,
    forward_choices,
    given_passages,
    image_passage,
    seeded_passages,
)

TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1, "float8_e4m3fn": 0.25}


@dataclass(frozen=True)
class Check:
    stage: int
    layers: tuple[int, int]
    function: str
    result: str
    error: float
    ok: bool


@dataclass(frozen=True)
class Verdict:
    reference: str
    tolerance: float
    diverged: int | None  # the first stage with an error past the tolerance
    checks: tuple[Check, ...]
    quantization: Cost | None = None

    def require(self) -> None:
        if failed := next((check for check in self.checks if not check.ok), None):
            raise CheckError(
                f"stage {failed.stage} (layers {failed.layers[0]}-{failed.layers[1]}) is the first to "
                f"diverge: `{failed.result}` of {failed.function} is off by {failed.error:.1e}, "
                f"past {self.tolerance:g}",
                hint="do not use this bundle; a `dtype` of float32 tells rounding from a fault",
            )


def verify_bundle(
    bundle: Bundle,
    reference: str,
    weights: str | None,
    devices: Sequence[str],
    allow_code: bool,
    inputs: Path | None,
    report: Callable[[str], None],
    warn: Callable[[str], None],
) -> Verdict:
    manifest = bundle.manifest
    device_map = parse_device_map(devices, manifest)
    for device in manifest.devices:  # the reference is slow, so first whatever would stop the bundle
        bind_device(manifest, device.id, device_map)
        if bundle.packed:
            bundle.archive_of(device)
        bundle.checked(device.module)
    given = read_inputs(inputs) if inputs else None
    theta = open_weights(bundle, weights)
    fetch_for(theta, manifest.devices)
    report("running the unsharded model")
    for message in theta.checkpoint.warnings:
        warn(message)
    observe(theta, (), report, warn)
    kind, config = front_end_named(manifest.model.front_end), recorded_config(bundle)
    front_end = kind(config, with_expanded(theta), allow_code)
    unsharded = (
        transformers_reference(front_end) if reference == "transformers" else front_end.own_reference()
    )
    if manifest.model.kind == "decoder":
        window = widest_window(front_end.graph.program)
        passages = seeded_passages(manifest, window) if given is None else given_passages(manifest, given)
        if manifest.model.encoder and manifest.model.encoder.takes == "image":
            passages.append(
                image_passage(
                    manifest, lambda it: expected_of_encoder(bundle, unsharded, it.inputs)["features"]
                )
            )
        trials = [trial for passage in passages for trial in passage.trials]
        expected = [it for passage in passages for it in expected_of_decoder(bundle, unsharded, passage)]
        if DRAFT in manifest.model.functions:
            trials.append(draft_trial(manifest))
            expected.append(expected_of_draft(bundle, unsharded, trials[-1]))
        pools = PoolSizes(*map(max, zip(*(passage.pools for passage in passages), strict=True)))
    else:
        groups = (
            forward_choices(manifest)
            if given is None
            else [[Trial("forward", check_inputs(manifest, given))]]
        )
        taken = [first_taken(bundle, unsharded, choices) for choices in groups]
        trials, expected, pools = [it for it, _ in taken], [it for _, it in taken], PoolSizes()
    cost = None
    if theta.quantized:
        report("measuring what quantizing costs")
        models = kind(config, theta, allow_code).own_reference(), front_end.own_reference()
        if manifest.model.kind == "decoder":
            cost = decoder_cost(bundle, models, passages, SideFiles(bundle, theta) if given is None else None)
        else:
            cost = forward_cost(bundle, models, trials, "random inputs" if given is None else "--inputs")
    exact = exact_outputs(front_end.graph)
    widths = {front_end.outline.sizes.get(name) for name in ("hidden", "vocab")}
    tolerance = max(TOLERANCES[it] for it in (manifest.model.dtype, front_end.config.cache_dtype) if it)
    handed: list[dict[str, Array]] = [{} for _ in trials]
    checks = []
    for index, stage in enumerate(manifest.stages):
        report(f"running stage {index}{' on its packed weights' if bundle.packed else ''}")
        with load_stage(bundle, index, None if bundle.packed else theta, device_map, pools) as loaded:
            handed = [
                loaded.call(it.function, {**it.inputs, **before})
                for it, before in zip(trials, handed, strict=True)
            ]
        errors: dict[tuple[str, str], float] = {}
        for trial, got, wanted in zip(trials, handed, expected, strict=True):
            for name, error in (
                () if stage.signature(trial.function) is None else _errors(trial, got, wanted, widths, exact)
            ):
                errors[trial.function, name] = max(error, errors.get((trial.function, name), 0))
        checks += [
            Check(index, stage.layers, *what, error, error <= tolerance) for what, error in errors.items()
        ]
    diverged = next((check.stage for check in checks if not check.ok), None)
    return Verdict(reference, tolerance, diverged, tuple(checks), cost)


def _errors(
    trial: Trial, got: Expected, wanted: Expected, widths: Collection[int | None], exact: Collection[str]
) -> Iterator[tuple[str, float]]:
    """One token's huge activations would hide every other's errors, so rows of `widths` count singly."""
    for name in (name for name in got if name in wanted):
        mine, theirs = got[name], wanted[name]
        if trial.computed and name != "logits":
            mine = mine.reshape(-1, *mine.shape[2:])
        error = relative_error(mine, theirs, -1 if mine.ndim and mine.shape[-1] in widths else None)
        yield name, max(error, float(name in exact and not np.array_equal(mine.ravel(), theirs.ravel())))
    if trial.answered and "next_tokens" in got and np.isfinite(got["logits"].max(1)).all():
        # Rounding may change which token is the likeliest, so the module's choice is held to its own logits.
        own = chosen_on_host(list(got["logits"]), Choices.among(trial.inputs))
        yield "next_tokens", float(not np.array_equal(got["next_tokens"], own.next_tokens))
        yield "logprobs", float(np.nan_to_num(np.abs(got["logprobs"] - own.logprobs), nan=np.inf).max())


def relative_error(got: Array, wanted: Array, axis: int | None) -> float:
    """The largest difference, as a share of the largest wanted value along `axis`. Never NaN."""
    if got.size != wanted.size or got.squeeze().shape != wanted.squeeze().shape:
        return np.inf
    got, wanted = got.astype(np.float64), wanted.astype(np.float64).reshape(got.shape)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite]) or not np.isfinite(got[finite]).all():
        return np.inf
    got, wanted = np.where(finite, got, 0), np.where(finite, wanted, 0)
    largest = np.abs(wanted).max(axis, keepdims=True, initial=np.finfo(np.float32).tiny)
    return float((np.abs(got - wanted) / largest).max(initial=0))
