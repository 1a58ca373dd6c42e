"""YAML to a frozen `Config`, with positions. Nothing here imports torch."""

from sharding.config.load import load_config
from sharding.config.rules import parse_rules
from sharding.config.types import Config

__all__ = ["Config", "load_config", "parse_rules"]
