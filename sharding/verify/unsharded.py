"""Running the unsharded model, for what a bundle should give."""

from collections.abc import Callable, Collection, Mapping

from sharding.bundle import Bundle
from sharding.bundle.recorded import recorded_config
from sharding.bundle.side_files import SideFiles
from sharding.bundle.weights import fetch_for, weights_identity
from sharding.frontends import front_end_named
from sharding.frontends.pretrained import transformers_reference
from sharding.ir.functions import DRAFT
from sharding.ir.paging import PoolSizes
from sharding.runtime.inputs.forward import check_inputs
from sharding.theta import Theta
from sharding.theta.deriving import with_expanded
from sharding.theta.layout import Array
from sharding.verify.expectation import Call, Expectation, Wanted
from sharding.verify.graph_facts import exact_outputs, widest_window
from sharding.verify.quantization_cost import decoder_cost, forward_cost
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
_KEPT_BYTES = 1 << 30  # of quantized weights, which the model would else derive again for every row


def run_unsharded(
    bundle: Bundle,
    theta: Theta,
    reference: str,
    allow_code: bool,
    given: Mapping[str, Array] | None,
    report: Callable[[str], None],
) -> Expectation:
    """On `given`, or else on seeded inputs."""
    manifest, spare = bundle.manifest, range(0)
    fetch_for(theta, manifest.devices)
    report("running the unsharded model")
    kind, config = front_end_named(manifest.model.front_end), recorded_config(bundle)
    front_end = kind(config, with_expanded(theta, _KEPT_BYTES), allow_code)
    unsharded = (
        transformers_reference(front_end) if reference == "transformers" else front_end.own_reference()
    )
    if manifest.model.kind == "decoder":
        window = widest_window(front_end.graph.program)
        passages = seeded_passages(manifest, window) if given is None else given_passages(manifest, given)
        texts, first = list(passages), sum(len(it.trials) for it in passages)
        if manifest.model.encoder and manifest.model.encoder.takes == "image":
            passages.append(
                image_passage(
                    manifest, lambda it: expected_of_encoder(bundle, unsharded, it.inputs)["features"]
                )
            )
            spare = range(first + 1, first + len(passages[-1].trials))  # the first is `encode`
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
            cost = decoder_cost(bundle, models, texts, SideFiles(bundle, theta) if given is None else None)
        else:
            cost = forward_cost(bundle, models, trials, "random inputs" if given is None else "--inputs")
    exact, widths = (
        exact_outputs(front_end.graph),
        {front_end.outline.sizes.get(it) for it in ("hidden", "vocab")},
    )
    calls = [_call(trial, results, widths, exact) for trial, results in zip(trials, expected, strict=True)]
    tolerance = max(TOLERANCES[it] for it in (manifest.model.dtype, config.cache_dtype) if it)
    return Expectation(reference, tolerance, pools, calls, weights_identity(bundle, theta), cost, spare)


def _call(trial: Trial, results: Expected, widths: Collection[int | None], exact: Collection[str]) -> Call:
    wanted = {
        name: Wanted(it.shape, it.reshape(-1), bool(it.ndim) and it.shape[-1] in widths, name in exact)
        for name, it in results.items()
    }
    return Call(trial.function, trial.inputs, wanted, bool(trial.computed))
