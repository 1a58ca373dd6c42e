"""Where models come from. Each folder here is a `FrontEnd`, and nothing after it asks which."""

from importlib import import_module

from sharding.config import Config
from sharding.errors import InputError
from sharding.frontends.protocol import FrontEnd
from sharding.theta import Theta

__all__ = ["FrontEnd", "choose_front_end", "front_end_named"]

# By the name that a manifest records. They are asked in this order, and the last takes whatever is left.
FRONT_ENDS = {
    "module": "sharding.frontends.module.front_end",
    "builtin": "sharding.frontends.builtin.front_end",
    "transformers": "sharding.frontends.transformers.front_end",
}


def front_end_named(name: str | None) -> type[FrontEnd]:
    if name not in FRONT_ENDS:
        raise InputError(f"this shardc has no front end `{name}`", hint="upgrade shardc")
    front_end: type[FrontEnd] = import_module(FRONT_ENDS[name]).FRONT_END
    return front_end


def choose_front_end(
    config: Config, theta: Theta, allow_code: bool = False, use_cache: bool = True
) -> FrontEnd:
    if config.model is None and theta.checkpoint.unreadable:
        raise theta.checkpoint.unreadable
    names = FRONT_ENDS if config.implementation == "auto" else [config.implementation]
    *asked, last = map(front_end_named, names)
    return next((it for it in asked if it.takes(config, theta)), last)(config, theta, allow_code, use_cache)
