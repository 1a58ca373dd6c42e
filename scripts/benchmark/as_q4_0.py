"""Runs in an environment with gguf.

as_q4_0.py CHECKPOINT FILE
"""

import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (safetensors needs its bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file


def convert(checkpoint: str, destination: str) -> None:
    """The numbers of llama.cpp's Q4_0, in float32. At these widths, it gives a tied embedding Q8_0."""
    tensors = {}
    for key, tensor in load_file(Path(checkpoint, "model.safetensors")).items():
        kind = gguf.GGMLQuantizationType["Q4_0" if ".layers." in key else "Q8_0"]
        wide = tensor.astype(np.float32)
        tensors[key] = gguf.dequantize(gguf.quantize(wide, kind), kind) if wide.ndim == 2 else wide
    save_file(tensors, destination, {"format": "pt"})


if __name__ == "__main__":
    convert(*sys.argv[1:])
