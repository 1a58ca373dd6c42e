"""When a pipeline's first stage takes turns at the head with the last, which a tied embedding lets it do."""

from sharding.plan.types import Plan, Stage

_LEAST_SHARE = 0.1  # of the last stage's layers; a smaller head is not worth compiling twice
# Calls that alternate are recorded anew, and recording a layer takes as long as reading a few megabytes.
_LEAST_BYTES_A_LAYER = 8e6


def table_of_shared_head(plan: Plan) -> str | None:
    """The name of the head's weight on the first stage, if half of the head there evens the stages out.

    Only CPUs share. A card's head is quick, and it would have to record its alternating calls anew.
    """
    outline, first, last = plan.outline, plan.stages[0], plan.stages[-1]
    if first is last or not outline.head or not _are_like_cpus(first, last):
        return None
    if plan.config.drafts or (outline.encoder and first.layers.stop <= outline.encoder.layers):
        return None
    head = next(it for it in outline.weights if it.name == outline.head)
    size, (before, after) = head.tensor.nbytes, (_bytes_of_a_token(plan, it) for it in (first, last))
    if (
        size < max(_LEAST_SHARE * after, _LEAST_BYTES_A_LAYER * len(last.layers))
        or before - after >= size / 2
    ):
        return None
    tied = next(group for group in outline.aliases if any(it is head for it in group))
    return next((it.name for it in tied if it.name in first.weights), None)


def _are_like_cpus(*stages: Stage) -> bool:
    kinds = {(it.target, it.compiler_flags, it.spec.hardware) for it in stages}
    return len(kinds) == 1 and all(
        it.target.kind == "cpu" and len(it.devices) == len(it.groups) == 1 for it in stages
    )


def _bytes_of_a_token(plan: Plan, stage: Stage) -> float:
    """Of the weights that its layers read."""
    outline, weights = plan.outline, (placed.weight for placed in stage.weights.values())
    return sum(
        it.tensor.nbytes * (outline.chosen_experts / it.tensor.shape[0] if it.stacked else 1)
        for it in weights
        if it.layer is not None and not outline.is_encoders(it)
    )
