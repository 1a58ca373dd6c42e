"""From `--speculate` to a drafter that is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sharding.bundle import Bundle, open_bundle
from sharding.bundle.reading import hub_address
from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError, did_you_mean
from sharding.frontends.fit import weights_unless_packed
from sharding.ir.functions import DRAFT, STEP
from sharding.runtime.device.hal import CPU_DRIVERS
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.padded import PaddedStages
from sharding.runtime.engine.pipeline import Stages, load_pipeline
from sharding.runtime.engine.speculation.draft_model import DraftModel
from sharding.runtime.engine.speculation.ngram import NgramDrafter
from sharding.runtime.engine.speculation.prediction_layer import PredictionLayer
from sharding.runtime.engine.speculation.speculator import Speculation
from sharding.runtime.inputs.tokenizer import Tokenizer, has_tokenizer

OFF, NGRAM, MTP = KINDS = "off", "ngram", "mtp"
MOST_FIXED_DRAFTS = 32
_CPU_SLOPE, _GPU_SLOPE = 0.15, 0.01
_SAME_TOKENS = "take a smaller model of the same family, or `--speculate ngram`"


@dataclass(frozen=True)
class Drafting:
    """What the user asked for, checked against the bundle."""

    source: str | Bundle
    fixed: int | None
    slope: float

    @classmethod
    def asked(
        cls, bundle: Bundle, files: SideFiles, speculate: str | None, fixed: int | None
    ) -> "Drafting | None":
        manifest = bundle.manifest
        has_layer = DRAFT in manifest.model.functions
        source = (MTP if has_layer else OFF) if speculate is None else speculate
        if fixed is not None and not 1 <= fixed <= MOST_FIXED_DRAFTS:
            raise InputError(f"the number of draft tokens must be from 1 to {MOST_FIXED_DRAFTS}, not {fixed}")
        if source == OFF:
            if fixed:
                raise InputError(
                    "--draft-tokens needs a drafter", hint="add `--speculate ngram`, or a draft bundle"
                )
            return None
        if manifest.model.kind != "decoder":
            raise InputError(
                f"this {manifest.model.family} model generates no tokens", hint="leave --speculate out"
            )
        if source == MTP and not has_layer:
            raise InputError(
                "this bundle has no prediction layer", hint="export it with `draft: mtp` in the config"
            )
        on_cpu = any(it.target.driver in CPU_DRIVERS for it in manifest.stages)
        slope = _CPU_SLOPE if on_cpu else _GPU_SLOPE
        return cls(source if source in KINDS else _draft_bundle(source, bundle, files), fixed, slope)

    @contextmanager
    def loaded(self, stages: Stages, capacity: Capacity) -> Iterator[Speculation]:
        if not isinstance(bundle := self.source, Bundle):
            drafter = NgramDrafter() if self.source == NGRAM else PredictionLayer(stages.submit)
            yield Speculation(drafter, self.fixed, self.slope)
            return
        own = Capacity.of(bundle.manifest)
        batch = min(own.batch, capacity.batch)
        own = replace(own, batch=batch, pages=min(own.pages, capacity.pages), snapshots=batch)
        with load_pipeline(bundle, weights_unless_packed(bundle, None), {}, own.pools) as pipeline:
            draft: Stages = (
                pipeline if STEP in bundle.manifest.model.functions else PaddedStages(pipeline, own)
            )
            yield Speculation(DraftModel(draft, own, capacity.vocabulary), self.fixed, self.slope)


def _draft_bundle(folder: str, target: Bundle, files: SideFiles) -> Bundle:
    if not Path(folder).is_dir() and not hub_address(folder):
        hint = did_you_mean(folder, KINDS) or f"give {', '.join(KINDS)} or the folder of a draft bundle"
        raise InputError(f"--speculate `{folder}` is neither a kind of drafter nor a folder", hint=hint)
    bundle = open_bundle(Path(folder))
    if bundle.manifest.model.kind != "decoder" or bundle.manifest.model.encoder:
        raise InputError(f"the draft bundle {folder} is no decoder of plain text", hint=_SAME_TOKENS)
    both = files, SideFiles(bundle, weights_unless_packed(bundle, None))
    differs = f"the draft bundle {folder} has another vocabulary: the two"
    if all(map(has_tokenizer, both)):
        ours, theirs = (Tokenizer(it).loaded.get_vocab() for it in both)
        if odd := min(ours.items() ^ theirs.items(), key=lambda it: it[1], default=None):
            message = f"{differs} differ first at token {odd[1]}"
            raise InputError(message, hint=_SAME_TOKENS)
    elif len(sizes := {Capacity.of(it.manifest).vocabulary for it in (target, bundle)}) > 1:
        message = f"{differs} have {min(sizes)} and {max(sizes)} tokens"
        raise InputError(message, hint=_SAME_TOKENS)
    return bundle
