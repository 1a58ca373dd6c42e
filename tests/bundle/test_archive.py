import tracemalloc

import iree.runtime
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from sharding import load_theta
from sharding.bundle.archive import CHUNK_BYTES, archive_chunks, archive_size
from tests.support.sparse import write_sparse_checkpoint


def test_iree_reads_back_every_tensor_aligned(tmp_path):
    arrays = {
        "odd": np.arange(7, dtype=np.int8),
        'вес "\\': np.arange(30).reshape(5, 6).astype(ml_dtypes.bfloat16),
        "scalar": np.array(2.5, np.float32),
    }
    save_file(arrays, tmp_path / "model.safetensors")
    theta = load_theta(tmp_path)
    tensors = [theta["odd"], theta['вес "\\'][:, 1:4], theta["scalar"]]
    (tmp_path / "device0.irpa").write_bytes(b"".join(archive_chunks(tensors)))

    index = iree.runtime.ParameterIndex()
    index.load(str(tmp_path / "device0.irpa"))
    arrays['вес "\\'] = arrays['вес "\\'][:, 1:4]
    assert {key: bytes(entry.file_view) for key, entry in index.items()} == {
        key: array.tobytes() for key, array in arrays.items()
    }
    assert {entry.file_storage[1] % 64 for _, entry in index.items()} == {0}
    assert (tmp_path / "device0.irpa").stat().st_size == archive_size(tensors)


def test_memory_stays_bounded_however_large_a_tensor_is(tmp_path):
    write_sparse_checkpoint(tmp_path, {}, {"large": (8192, 8192)})
    half = load_theta(tmp_path)["large"][:, :4096]
    tracemalloc.start()
    try:
        size = sum(len(chunk) for chunk in archive_chunks([half]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 8 * CHUNK_BYTES
    assert peak < 3 * CHUNK_BYTES
