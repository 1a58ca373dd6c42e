"""The settings of rotary position embeddings, in each spelling that `config.json` has had."""

import math
from dataclasses import dataclass, replace

from sharding.theta.json_fields import Fields

_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


@dataclass(frozen=True)
class Rope:
    """Each type reads only its own fields."""

    rope_type: str
    rope_theta: float
    partial_rotary_factor: float = 1.0
    attention_factor: float = 1.0
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    beta_fast: float = 0.0
    beta_slow: float = 0.0
    truncate: bool = False
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    def width(self, head_dim: int) -> int:
        """How many of a head's dimensions are rotated."""
        return int(head_dim * self.partial_rotary_factor)

    def reach(self) -> int:
        """The context that YaRN is set up for. Its users seldom raise `max_position_embeddings` to match."""
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0


def read_rope(config: Fields, head_dim: int, *, phi: bool) -> Rope:
    """The one table of most families. Phi-3 alone rotates part of a head, and has old names for longrope."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for key, value in section.values.items():
        if isinstance(value, dict):
            raise section.unsupported(key, "only Gemma 3 has rotary settings for each type of layer")
    rope_type = _read_type(section, ("su",) if phi else ())
    if phi and rope_type in ("su", "yarn"):
        rope_type = "longrope"
    rope = Rope(rope_type, _read_theta(section, config, "rope_theta"))
    if phi:
        rope = replace(rope, partial_rotary_factor=_read_fraction(section, config, head_dim))
    else:
        _require_whole_heads(rope_type, section, config)
    if config.get("rope_scaling"):
        _require_nothing_hidden(config.section("rope_parameters"), rope)
    # Unlike other keys, this one overrides the section's when it is at the top.
    original = config if config.has("original_max_position_embeddings") else section
    return _scaled(rope, section, original, config, head_dim)


def read_gemma3_ropes(config: Fields, head_dim: int) -> tuple[Rope, Rope]:
    """The tables of the full and of the sliding layers."""
    by_layer_type = config.section("rope_parameters")
    for key in by_layer_type.values:
        if key not in ("full_attention", "sliding_attention"):
            raise by_layer_type.unsupported(key, "put it under `full_attention` or `sliding_attention`")
    full = by_layer_type.section("full_attention")
    if config.has("rope_scaling"):
        scaling = config.section("rope_scaling")
        # transformers lays these over a `rope_type` of "default", which hides the older `type`.
        if "rope_type" not in scaling.values and scaling.get("type") not in (None, "default"):
            raise scaling.unsupported("type", "for Gemma 3, spell the key `rope_type`")
        full = scaling.with_defaults(full.values)

    def read(section: Fields, theta_key: str) -> Rope:
        rope = Rope(_read_type(section), _read_theta(section, config, theta_key))
        if rope.rope_type == "longrope":
            raise section.unsupported(_type_key(section), "longrope is not implemented for Gemma 3")
        _require_whole_heads(rope.rope_type, section, config)
        return _scaled(rope, section, section, config, head_dim)

    return read(full, "rope_theta"), read(by_layer_type.section("sliding_attention"), "rope_local_base_freq")


def _type_key(section: Fields) -> str:
    return "rope_type" if section.has("rope_type") else "type"


def _read_type(section: Fields, aliases: tuple[str, ...] = ()) -> str:
    key = _type_key(section)
    if section.get(key) == "dynamic":
        hint = "up to `max_position_embeddings` it changes nothing, so for such contexts remove the scaling"
        raise section.unsupported(key, hint)
    if section.has(key):
        return section.choice(key, _TYPES + aliases)
    if section.has("factor"):
        raise section.invalid("rope_type", "given, to say what `factor` means")
    return "default"


def _read_theta(section: Fields, config: Fields, key: str) -> float:
    fields, key = (section, "rope_theta") if section.has("rope_theta") else (config, key)
    theta = fields.number(key)
    if theta <= 1:
        raise fields.invalid(key, "a number above 1")
    return theta


def _read_fraction(section: Fields, config: Fields, head_dim: int) -> float:
    key = "partial_rotary_factor"
    fields = section if section.has(key) else config
    fraction = fields.optional_number(key) or 1.0
    width = int(head_dim * fraction)
    if width % 2 or not 0 < width <= head_dim:
        raise fields.invalid(key, f"a share of a head's {head_dim} dimensions that is an even number of them")
    return fraction


def _require_whole_heads(rope_type: str, section: Fields, config: Fields) -> None:
    # Without scaling, transformers rotates whole heads whatever the factor says. With scaling it fails.
    if rope_type != "default":
        fields = section if section.has("partial_rotary_factor") else config
        fields.require("partial_rotary_factor", 1, "only phi3 rotates part of a head")


def _require_nothing_hidden(hidden: Fields, rope: Rope) -> None:
    # Adding `rope_scaling` to a newer file makes transformers drop the model's own base without a word.
    for key in ("rope_theta", "partial_rotary_factor"):
        if hidden.get(key) not in (None, getattr(rope, key)):
            problem = f"is {hidden.get(key)}, but `rope_scaling` replaces it by {getattr(rope, key)}"
            raise hidden.error(key, problem, "move the keys of `rope_scaling` into `rope_parameters`")


def _scaled(rope: Rope, section: Fields, original: Fields, config: Fields, head_dim: int) -> Rope:
    if rope.rope_type == "default":
        return rope
    if rope.rope_type == "linear":
        return replace(rope, factor=section.number("factor"))
    context = config.integer("max_position_embeddings")
    key = "original_max_position_embeddings"
    trained = original.with_defaults({key: original.get(key) or context}).integer(key, least=2)
    rope = replace(rope, original_max_position_embeddings=trained)
    if rope.rope_type == "llama3":
        return _llama3(rope, section)
    if rope.rope_type == "yarn":
        # A `factor` of null is derived; an absent one is a mistake.
        derived = "factor" in section.values and not section.has("factor")
        return _yarn(rope, section, context / trained if derived else section.number("factor"))
    factor = section.optional_number("factor") or context / trained
    pairs = rope.width(head_dim) // 2
    return replace(
        rope,
        short_factor=section.numbers("short_factor", pairs),
        long_factor=section.numbers("long_factor", pairs),
        attention_factor=section.optional_number("attention_factor")
        or _rounded(math.sqrt(1 + math.log(max(factor, 1), trained))),
    )


def _llama3(rope: Rope, section: Fields) -> Rope:
    low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
    if high < low:
        raise section.invalid("high_freq_factor", f"at least `low_freq_factor`, {low}")
    return replace(rope, factor=section.number("factor"), low_freq_factor=low, high_freq_factor=high)


def _yarn(rope: Rope, section: Fields, factor: float) -> Rope:
    def unless_zero(key: str) -> float | None:
        return section.number(key) if section.get(key) else None

    def gain(strength: float) -> float:
        return 1 + strength * math.log(max(factor, 1)) / 10

    above, below = unless_zero("mscale"), unless_zero("mscale_all_dim")
    attention_factor = gain(above) / gain(below) if above and below else gain(1)
    return replace(
        rope,
        factor=factor,
        attention_factor=section.optional_number("attention_factor") or _rounded(attention_factor),
        beta_fast=unless_zero("beta_fast") or 32.0,
        beta_slow=unless_zero("beta_slow") or 1.0,
        truncate=section.with_defaults({"truncate": True}).flag("truncate"),
    )


def _rounded(value: float) -> float:
    # A logarithm's last bit may differ between the machine that exports and the one that compares settings.
    return round(value, 10)
