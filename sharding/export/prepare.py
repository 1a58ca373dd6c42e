"""From a config file to a plan."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from sharding.bundle.weights import planned_identities
from sharding.config import load_config
from sharding.errors import InputError
from sharding.frontends import FrontEnd, choose_front_end, unused
from sharding.frontends.derivation import with_own_adapter
from sharding.plan import Plan, make_plan
from sharding.theta import Theta, load_theta


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    front_end: FrontEnd

    @property
    def theta(self) -> Theta:
        return self.front_end.theta


def prepare(
    config_path: Path, allow_code: bool = False, use_cache: bool = True, settings: Iterable[str] = ()
) -> Prepared:
    config = load_config(config_path, settings)
    try:
        theta = load_theta(config.weights_location)
    except InputError as error:
        error.at = error.at or config.weights_at
        raise
    front_end = with_own_adapter(choose_front_end(config, theta, allow_code, use_cache))
    config = replace(config, identities=planned_identities(front_end.theta, front_end.outline.side_files))
    outline = front_end.quantized(config.quantize)
    return Prepared(
        make_plan(config, replace(outline, notes=outline.notes + unused.warning(outline))), front_end
    )
