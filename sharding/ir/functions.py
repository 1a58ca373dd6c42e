"""The names of a module's functions."""

FORWARD = "forward"  # the one function of a model that is no decoder
STEP = "step"  # a decoder's, over the tokens of any rows
PREFILL, DECODE = PADDED = "prefill", "decode"  # wrappers of `step` that take a padded rectangle
ENCODE = "encode"  # of a text, a sound or an image
DRAFT = "draft"  # a step of a multi-token prediction layer, on the last stage
TRUNK = "trunk"  # the last stage's `step`, up to its projection to the vocabulary
HEAD = "head"  # the rest of that, on the first stage


def slice_name(number: int) -> str:
    """The functions of these names, called in turn, do what `encode` does."""
    return f"{ENCODE}_{number}"
