"""From a config file to a plan. Only a user's own module needs torch for that."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sharding.config import load_config
from sharding.config.types import DEFAULT_LIMITS
from sharding.errors import InputError
from sharding.plan import make_plan
from sharding.plan.binding import outline_family
from sharding.plan.types import Plan
from sharding.theta import Theta, load_theta

if TYPE_CHECKING:
    from sharding.graph.trace import Trace


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    theta: Theta
    trace: Trace | None = None  # of a user's own module, which has to be traced to be planned


def prepare(config_path: Path, allow_code: bool = False) -> Prepared:
    config = load_config(config_path)
    try:
        theta = load_theta(config.weights_location)
    except InputError as error:
        error.at = error.at or config.weights_at
        raise
    if config.model is None:
        return Prepared(make_plan(config, outline_family(theta)), theta)

    from sharding.graph.factory import build_own, outline_own
    from sharding.graph.subjects import own_subject
    from sharding.graph.trace import trace

    model = build_own(config.model, theta.config, allow_code)
    subject = own_subject(model, config.model, DEFAULT_LIMITS | config.limits)
    traced = trace(subject, config.dtype)
    return Prepared(make_plan(config, outline_own(model, subject.layers, theta, traced)), theta, traced)
