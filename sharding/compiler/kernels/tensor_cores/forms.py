"""What is constant in a Triton kernel. The launches write these, and the kernels read them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """How a weight's part lies along the rows or the columns of a tile."""

    tile: int
    step: int  # so many of the weight's elements have one number; 0 is all
    per_word: int  # so many numbers have one stored element
    shared: int  # so many of the tile's elements are known to have the same stored element
    is_ragged: bool  # a tile may reach past the weight's end
    takes_whole_words: bool  # of values that are packed along this axis


@dataclass(frozen=True)
class PartForm:
    """A `theta.formats.Part`, as one tile of a weight reads it."""

    index: int  # among the kernel's parts
    rows: Axis
    columns: Axis
    is_transposed: bool
    numbers: str
    bits: int
    fields: int  # four bits for the place of each of a word's numbers; 0 if they are in order
    lacks: int


@dataclass(frozen=True)
class WeightForm:
    values: PartForm
    scale: PartForm | None
    zero_point: PartForm | None
    groups: PartForm | None
    global_scale: PartForm | None
    group_count: int  # with activation order
    middle: int
    divides: bool
    scales_products: bool  # and not the tile, along whose depth each output has just one scale
    is_transposed: bool  # its rows are the inputs
    window_stride: int  # see `WeightParts.window`
    window_first: int
    has_float8: bool  # the card converts e4m3 itself


@dataclass(frozen=True)
class MatmulForm:
    weight: WeightForm
    rows: int  # of a tile
    outputs: int
    depth: int
    is_depth_ragged: bool
    weight_goes_first: bool  # the tile is computed transposed
    may_split: bool
    activation: str  # of the first weight's product, which then multiplies the second's
    is_stack: bool  # x has a matrix for each of the weight's
    experts: int
    padded_experts: int
    shared_by: int


@dataclass(frozen=True)
class Span:
    """Some columns of a head. Triton's tensors are a power of two wide."""

    start: int
    width: int
    padded: int


@dataclass(frozen=True)
class HeadForm:
    """A key's product is summed over two spans, so that one of 192 or 576 needs no padding."""

    main: Span
    rest: Span | None
    values: Span
    are_values_main: bool  # as in a latent, which is then read once
    query_width: int
    queries: int  # of a tile
    keys: int
    scale: float


@dataclass(frozen=True)
class CacheForm:
    planes: int
    kv_heads: int
    slots: int  # of a page
    width: int
    heads: int  # of the queries
    padded_heads: int
    group: int  # the most that share a KV head; 0 if those are not neighbours
    has_float8: bool


@dataclass(frozen=True)
class PagedForm:
    head: HeadForm
    cache: CacheForm
    window: int
    chunk: int
    soft_cap: float
    reach: int  # of the distance bias
    is_last_seen_by_token: bool
    few_tokens: int  # rows of up to so many are the short ones
    takes_short_rows: bool
    note_width: int
    result_width: int  # see `Attending.result`


@dataclass(frozen=True)
class JoinForm:
    heads: int
    value_width: int
    note_width: int
    result_width: int
    columns: int  # of a workgroup
    most_parts: int
    few_tokens: int


@dataclass(frozen=True)
class IndexedForm:
    head: HeadForm
    cache: CacheForm
    tokens_per_entry: int
    chosen_heads: int
    head_tiles: int


@dataclass(frozen=True)
class WholeForm:
    head: HeadForm
    is_mask_added: bool
    is_mask_by_query: bool
