import numpy as np
import pytest

from fucina.llm.compiler.graph import Heads
from fucina.llm.kernels import reference
from fucina.llm.kernels.operations import Attend
from tests.llm.kernels.rig import Sequences

BATCHES = {
    "first-token": [(0, 1)],
    "deep-token": [(700, 1)],
    "page-edge": [(255, 1), (256, 1), (31, 1)],
    "prompt": [(0, 70)],
    "mixed": [(240, 37), (0, 3), (530, 1)],
}


def check_attention(rig, heads, kv_type, window, chunks, sharpness=1.0, sinks=None):
    step = Sequences(rig, chunks)
    pool = step.empty_pool(heads)
    for sequence, length in enumerate(step.lengths):
        pool[step.slots(sequence, np.arange(length))] = rig.normal(length, 2, heads.kv, heads.size)
    queries = rig.normal(step.count, heads.query, heads.size)
    scale = sharpness * heads.size**-0.5
    out = rig.output(step.count, heads.query * heads.size)
    flat = rig.rows(queries.reshape(step.count, -1))

    kv = step.upload_pool(pool, heads, kv_type)
    uploaded = None if sinks is None else rig.upload(sinks)

    rig.execute(Attend(step.batch, flat, kv, scale, window, out, uploaded))

    pool, expected = step.read_pool(kv), []
    for query, sequence, position in zip(queries, step.sequences, step.positions, strict=True):
        seen = pool[step.slots(sequence, np.arange(position + 1)[-window:])]
        expected.append(reference.attend(query, seen[:, 0], seen[:, 1], scale, sinks).ravel())
    rig.expect_rows(out, np.array(expected))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("heads", "kv_type", "window"),
    [
        (Heads(6, 2, 64), np.float16, 0),
        (Heads(2, 2, 24), np.float32, 0),
        (Heads(8, 1, 128), np.float16, 45),
        (Heads(4, 2, 96), np.uint8, 0),
    ],
    ids=["grouped", "f32", "window", "q8_0"],
)
def test_attention(rig, heads, kv_type, window, batch):
    check_attention(rig, heads, kv_type, window, BATCHES[batch])


@pytest.mark.parametrize("batch", ["deep-token", "mixed"])
def test_attention_with_scores_past_the_range_of_exp(rig, batch):
    check_attention(rig, Heads(2, 2, 24), np.float32, 0, BATCHES[batch], sharpness=40.0)


@pytest.mark.parametrize("batch", ["deep-token", "mixed"])
def test_attention_with_large_heads(rig, batch):
    check_attention(rig, Heads(2, 1, 256), np.float16, 300, BATCHES[batch])
