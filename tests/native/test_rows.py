import numpy as np
import pytest

from edge._native.batcher import Batcher, Budget, Job
from edge._native.rows import gather, scatter
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor, TensorSpec
from edge.ipc.slot import Slot


@pytest.mark.parametrize("size_bytes", [8 << 20, (8 << 20) + 77])
def test_rows_too_large_for_the_cache_arrive_whole_at_any_alignment(size_bytes):
    rows = [np.random.default_rng(seed).bytes(size_bytes) for seed in range(3)]
    batcher, slot = Batcher(Budget(8, 1 << 30), Budget(8, 1 << 30), 0, ()), Slot()
    batcher.configure(3)
    for row in rows:
        tensors = [Tensor("x", "UINT8", (1, size_bytes), row)]
        batcher.add(Job(InferRequest("model", "", tensors), None, 0), tensors, False)
    batch = batcher.take(0)
    placements, _ = gather(batch, slot)
    assert scatter(batch, slot, placements, (TensorSpec("x", "UINT8", (-1, size_bytes)),))
    assert [job.outputs[0].data == row for job, row in zip(batch, rows, strict=True)] == [True] * 3
    slot.close()
