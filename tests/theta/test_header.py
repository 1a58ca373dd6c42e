import json
import os
import random

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import save_file

from sharding import InputError, load_theta


def entry(start, stop, shape=None, dtype="U8"):
    return {
        "dtype": dtype,
        "shape": [stop - start] if shape is None else shape,
        "data_offsets": [start, stop],
    }


def file_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


FOUR = json.dumps(entry(0, 4)).encode()
BAD_FILES = {
    "is an empty file": b"",
    "is a git-lfs pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "is an HTML page": b"\n<!DOCTYPE html><html><body>404</body></html>",
    "is text, not the weights: it begins 'Entry not found'": b"Entry not found",
    "is a GGUF file": b"GGUF\x03\0\0\0" + bytes(40),
    "pickled PyTorch checkpoint": b"PK\x03\x04\0\0\x08\x08" + bytes(40),
    "is truncated: 1,500 bytes are missing": file_bytes({"a": entry(0, 2000)}, bytes(500)),
    "inside its header: at least 12 bytes": file_bytes({"a": entry(0, 0)})[:-12],
    "inside its header: at least 5 bytes": bytes(3),
    "has 3 bytes after its last tensor": file_bytes({"a": entry(0, 4)}, bytes(7)),
    "a hole of 2 bytes before `b`": file_bytes({"a": entry(0, 4), "b": entry(6, 8)}, bytes(8)),
    "`b` overlaps `a`": file_bytes({"a": entry(0, 4), "b": entry(2, 8)}, bytes(8)),
    "the key `a` appears twice": file_bytes(b'{"a":%s,"\\u0061":%s}' % (FOUR, FOUR), bytes(4)),
    "`a` is F32[3], which takes 12 bytes, not 4": file_bytes({"a": entry(0, 4, [3], "F32")}, bytes(4)),
    "impossible size -2": file_bytes({"a": entry(0, 4, [-2, -2])}, bytes(4)),
    "impossible size True": file_bytes({"a": entry(0, 1, [True])}, bytes(1)),
    "impossible size 1099511627776": file_bytes({"a": entry(0, 0, [0, 2**40, 2**40])}),
    "at most 32 sizes": file_bytes({"a": entry(0, 1, [1] * 33)}, bytes(1)),
    "unknown dtype `F31`": file_bytes({"a": entry(0, 4, [1], "F31")}, bytes(4)),
    "dtype F4, which is not supported": file_bytes({"a": entry(0, 4, [8], "F4")}, bytes(4)),
    "needs a dtype, a shape and two data_offsets": file_bytes({"a": {}}),
    "must map text to text": file_bytes({"__metadata__": {"step": 3}}),
    "not a JSON object": file_bytes([]),
    "not valid Unicode": file_bytes({"\ud800": entry(0, 0)}),
    "nested too deeply": file_bytes(b"[" * 100_000),
    "more than 5,000,000 JSON items": file_bytes(b"[" + b"[]," * 2_600_000),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_for_what_it_is(tmp_path, refusal, message):
    (tmp_path / "model.safetensors").write_bytes(BAD_FILES[message])
    error = refusal(tmp_path)
    assert message in error.message
    assert "model.safetensors" in error.message
    assert error.hint


def test_a_header_past_the_limit_is_refused_unread(tmp_path, refusal):
    path = tmp_path / "model.safetensors"
    path.write_bytes((100_000_001).to_bytes(8, "little") + b"{")
    os.truncate(path, 200_000_000)
    assert "a header of 100,000,001 bytes, and the limit is 100,000,000" in refusal(path).message


@pytest.mark.parametrize("padding", [0, 3, 60 - 8, 64 - 8])
def test_any_alignment_and_any_key_reads_right(tmp_path, padding):
    key, array = 'a"\\ [bold]<b>重み😀', np.arange(12, dtype=np.float32).reshape(3, 4)
    header = json.dumps({key: entry(0, 48, [3, 4], "F32"), "none": entry(48, 48, [0, 3])}).encode()
    (tmp_path / "w").write_bytes(file_bytes(header.ljust(256 + padding), array.tobytes()))
    theta = load_theta(tmp_path / "w")
    np.testing.assert_array_equal(theta[key][1:].read(), array[1:])
    np.testing.assert_array_equal(theta[key][:, 1:].read(), array[:, 1:])
    assert theta["none"].read().shape == (0, 3)


def test_every_dtype_reads_as_torch_wrote_it(tmp_path):
    names = (
        "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    )
    names += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    tensors = {name: torch.tensor([[1.0, 2], [4, 8]]).to(getattr(torch, name)) for name in names.split()}
    save_file(tensors, tmp_path / "model.safetensors")
    theta = load_theta(tmp_path)
    for name, tensor in tensors.items():
        assert theta[name].dtype.name == name
        assert theta[name][:, 1].read().tolist() == tensor[:, 1].tolist()


ODD_VALUES = [None, True, -1, 0, 1, 2, 8, 1.0, 2**63, 2**64, "1", "F16", "f32", "BOOL", [], [0], [2, 2], {}]


def mutant(rng):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for key in rng.sample("wxyz", rng.randint(0, 4)):
        shape = [rng.choice([0, 1, 2, 2, 3]) for _ in range(rng.randint(0, 3))]
        dtype, width = rng.choice([("U8", 1), ("BF16", 2), ("F32", 4)])
        header[key] = entry(end, end := end + width * int(np.prod(shape)), shape, dtype)
    header = dict(rng.sample(list(header.items()), len(header)))
    if rng.random() < 0.5:
        holder = header
        while True:
            place = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[place] and isinstance(holder[place], dict | list)) or rng.random() < 0.1:
                break
            holder = holder[place]
        holder[place] = rng.choice(ODD_VALUES)
        if rng.random() < 0.15:
            del holder[place]
    text = bytearray(json.dumps(header).encode())
    if rng.random() < 0.4:
        at = rng.randint(0, len(text))
        text[at : at + rng.randint(0, 1)] = rng.choice(
            [b"", *(bytes([c]) for c in b' \n\0\xff\\"01-e.,:[]{}')]
        )
    data = bytearray(file_bytes(bytes(text), rng.randbytes(max(0, end + rng.choice([0] * 12 + [-1, 1])))))
    if rng.random() < 0.05:
        data[rng.randrange(8)] ^= 1 << rng.randrange(8)
    return bytes(data)


def test_verdicts_and_bytes_match_the_safetensors_library(tmp_path):
    rng, path, accepted = random.Random(0), tmp_path / "fuzzed.safetensors", 0
    rounds = int(os.environ.get("FUZZ_ROUNDS", 1500))
    for _ in range(rounds):
        path.write_bytes(data := mutant(rng))
        try:
            theirs = {key: (tuple(t["shape"]), t["data"]) for key, t in safetensors.deserialize(data)}
        except safetensors.SafetensorError:
            theirs = None
        try:
            ours = {key: (t.shape, t.read().tobytes()) for key, t in load_theta(path).items()}
        except InputError as error:
            ours = None
            if "impossible size" in error.message and theirs:  # empty, but with more indices than numpy has
                assert any(max(shape, default=0) >= 2**63 for shape, _ in theirs.values())
                continue
        assert ours == theirs, data
        accepted += ours is not None
    assert 0.2 < accepted / rounds < 0.8
