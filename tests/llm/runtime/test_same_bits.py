"""On the CPU, a sequence's logits do not depend on the chunks, the batch or the threads."""

import numpy as np
import pytest

from fucina.device.cpu import CCompiler, CpuDevice
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import Shape
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import GREEDY

DENSE = Shape("dense", 2, 256, (6, 2, 128), 512, 333)
ROUTED = Shape("routed", 2, 96, (4, 4, 32), 64, 333, tied=True, experts=(5, 2))
TEXT = np.random.default_rng(0).integers(0, 333, 400).tolist()


def logits_by_position(engine, sizes, rng=None):
    """Feed `TEXT`, beside other sequences if there is an `rng`; keep each chunk's last logits."""
    sequence, found = engine.pages.open(), {}
    others = [engine.pages.open() for _ in range(3 if rng else 0)]
    for size in sizes:
        tokens = TEXT[sequence.length : sequence.length + size]
        outputs = min(len(tokens), 60)
        chunks = [Chunk(sequence, tokens, [GREEDY] * outputs)]
        for other in others:
            if rng.random() < 0.5 and other.length < 400:
                noise = rng.integers(0, 333, rng.choice([1, 1, 2, 30])).tolist()
                chunks.insert(rng.integers(len(chunks) + 1), Chunk(other, noise))
        engine.step(chunks)
        found |= zip(
            range(sequence.length - outputs, sequence.length), engine.logits(), strict=True
        )
        if sequence.length == len(TEXT):
            break
    for each in (sequence, *others):
        engine.pages.close(each)
    return found


@pytest.mark.parametrize(
    ("shape", "quant", "kv", "target"),
    [
        (DENSE, "Q4_K_M", "f16", {}),
        (DENSE, "F16", "f32", {}),
        (ROUTED, "Q8_0", "q8_0", {}),
        (ROUTED, "Q5_0", "f16", {"portable": True}),
        (DENSE, "Q2_K", "f16", {"avx512": False}),
    ],
    ids=["k-formats", "floats", "experts", "portable", "avx2"],
)
def test_logits_have_the_same_bits(shape, quant, kv, target):
    limits = Limits(context=512, kv=kv, contexts=8)
    compiler, rng = CCompiler(**target), np.random.default_rng(1)
    with CpuDevice(1, compiler) as device:
        expected = logits_by_position(random_engine(shape, quant, device, limits), [1] * len(TEXT))
    assert len({row.tobytes() for row in expected.values()}) == len(TEXT)
    for threads in (2, 5):
        with CpuDevice(threads, compiler) as device:
            engine = random_engine(shape, quant, device, limits)
            runs = [logits_by_position(engine, [len(TEXT)])]
            for _ in range(2):
                sizes = rng.choice([1, 1, 2, 3, 5, 17, 66], len(TEXT))
                runs.append(logits_by_position(engine, sizes, rng))
        for run in runs:
            assert all(row.tobytes() == expected[at].tobytes() for at, row in run.items())
