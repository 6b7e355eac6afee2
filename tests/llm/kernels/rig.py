"""Builds operations on guarded buffers, each part beside the float64 value that it stands for."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from fucina.evidence.harness import Harness
from fucina.llm.kernels import backend_for, reference
from fucina.llm.kernels.operations import PAGE, Affine, Batch, KvLayer, Normalisation, Weights

# Where a block keeps its float16 fields, and their size for weights of about 1.
HALVES = {
    "Q8_0": {0: 1 / 74},
    "Q4_0": {0: 1 / 4.6},
    "Q4_1": {0: 1 / 4.6, 2: -1.6},
    "Q5_0": {0: 1 / 9},
    "Q5_1": {0: 1 / 9, 2: -1.7},
    "Q2_K": {80: 1 / 14, 82: 1.5 / 14},
    "Q3_K": {108: 1 / 42},
    "Q4_K": {0: 1 / 250, 2: 7.5 / 250},
    "Q5_K": {0: 1 / 500, 2: 15.5 / 500},
    "Q6_K": {208: 1 / 1400},
    "IQ2_XXS": {0: 1 / 50},
    "IQ4_NL": {0: 1 / 68},
    "IQ4_XS": {0: 1 / 1230},
    "MXFP4": {},
}
FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def random_blocks(rng, weight_format, rows, columns):
    """GGUF rows with every code and group scale drawn from its whole range."""
    size = columns**-0.5
    if not weight_format.quantised:
        values = rng.normal(0, size, (rows, columns)).astype(FLOATS[weight_format.name])
        return values.view(np.uint8)
    shape = (rows, columns // weight_format.block_size)
    blocks = rng.integers(0, 256, (*shape, weight_format.block_bytes), np.uint8)
    factors = size * rng.uniform(0.7, 1.3, shape) * rng.choice([-1, 1], shape)
    for offset, typical in HALVES[weight_format.name].items():
        halves = (factors * typical).astype(np.float16)
        blocks[..., offset : offset + 2] = halves[..., None].view(np.uint8)
    if weight_format.name == "MXFP4":
        blocks[..., 0] = 128 + np.log2(size / 8) + rng.integers(0, 3, shape)
    assert gguf.GGML_QUANT_SIZES[weight_format.ggml_type][1] == weight_format.block_bytes
    return blocks.reshape(rows, -1)


class Rig(Harness):
    def __init__(self, device):
        super().__init__(device)
        self.backend = backend_for(device)
        self.rng = np.random.default_rng(0)

    def execute(self, operation):
        self.run(*self.backend.lower(operation, self.allocate))

    def require(self, weight_format):
        if weight_format not in self.backend.formats:
            pytest.skip(f"this backend widens {weight_format}")

    def capacity(self, count):
        return next(bucket for bucket in self.backend.buckets if bucket >= count)

    def count(self, count):
        return self.upload(np.array([count], np.int32))

    def rows(self, array):
        """Upload per-token rows into a buffer of their bucket's capacity; the rest is poison."""
        buffer = self.allocate((self.capacity(len(array)), *array.shape[1:]), array.dtype)
        self.device.write(buffer[: len(array)], array)
        return buffer

    def output(self, count, width):
        return self.allocate((self.capacity(count), width), np.float32)

    def expect_rows(self, buffer, expected):
        self.expect(buffer[: len(expected)], expected)
        self.expect_unwritten(buffer[len(expected) :])

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def weights(self, weight_format, rows, columns, experts=0):
        parts = [random_blocks(self.rng, weight_format, rows, columns) for _ in range(experts or 1)]
        return self.pack(weight_format, parts, columns, experts)

    def pack(self, weight_format, parts, columns, experts=0):
        self.require(weight_format)
        data = np.concatenate([self.backend.pack(weight_format, part) for part in parts])
        values = np.stack([reference.weight_values(weight_format, part) for part in parts])
        weights = Weights(self.upload(data), weight_format, len(parts[0]), columns, experts)
        return weights, values if experts else values[0]

    def affine(self, weight_format, rows, columns, biased=False):
        """Return an affine map, and the function that it should compute."""
        weights, values = self.weights(weight_format, rows, columns)
        bias = self.normal(rows) if biased else np.zeros(rows)
        return Affine(weights, self.upload(bias) if biased else None), lambda h: h @ values.T + bias

    def norm(self, kind, width):
        """Return a normalisation, and the function that it should compute."""
        weight = 1 + self.normal(width) / 4
        bias = self.normal(width) / 4 if kind == "layer" else None
        norm = Normalisation(
            kind, 0.05, self.upload(weight), None if bias is None else self.upload(bias)
        )
        return norm, lambda x: reference.normalise(x, kind, 0.05, weight, bias)


class Sequences:
    """A batch of `(first position, length)` chunks, over a pool whose pages are shuffled."""

    LAYERS, LAYER = 2, 1

    def __init__(self, rig, chunks, tokens=None):
        self.rig = rig
        self.lengths = [first + length for first, length in chunks]
        self.positions = np.concatenate([np.arange(a, a + n) for a, n in chunks]).astype(np.int32)
        self.sequences = np.repeat(np.arange(len(chunks)), [n for _, n in chunks]).astype(np.int32)
        self.count = len(self.positions)
        needed = [-(-length // PAGE) for length in self.lengths]
        self.pages = sum(needed) + 1
        free = iter(rig.rng.permutation(self.pages))
        self.table = np.full((len(chunks), max(needed) + 1), -1, np.int32)
        for row, count in zip(self.table, needed, strict=True):
            row[:count] = [next(free) for _ in range(count)]
        self.batch = Batch(
            rig.count(self.count),
            rig.rows(np.zeros(self.count, np.int32) if tokens is None else tokens),
            rig.rows(self.positions),
            rig.rows(self.sequences),
            rig.upload(self.table),
        )

    def empty_pool(self, heads):
        """Return NaN in the shape [pages, layers, 2, kv heads, PAGE, size]."""
        return np.full((self.pages, self.LAYERS, 2, heads.kv, PAGE, heads.size), np.nan, np.float32)

    def slots(self, sequences, positions):
        """Index a pool, to give [tokens, 2, kv heads, size]."""
        everything = slice(None)
        pages = self.table[sequences, positions // PAGE]
        return pages, self.LAYER, everything, everything, positions % PAGE

    def upload_pool(self, pool, heads, dtype):
        if dtype != np.uint8:
            return KvLayer(self.rig.upload(self._flatten(pool.astype(dtype))), self.LAYER, heads)
        blocks = pool.reshape(*pool.shape[:-1], -1, 32)
        scales = np.abs(blocks).max(axis=-1) / 127
        codes = np.nan_to_num(blocks / scales[..., None], nan=-1).round().reshape(pool.shape)
        parts = (self._flatten(part) for part in (codes.astype(np.int8), scales.astype(np.float16)))
        stored = np.concatenate([part.view(np.uint8) for part in parts], axis=-1)
        return KvLayer(self.rig.upload(stored), self.LAYER, heads)

    def read_pool(self, kv):
        """Return the values that a pool stands for, in the shape of `empty_pool`."""
        flat = self.rig.device.read(kv.pool)
        if not kv.quantised:
            return self._unflatten(flat).astype(np.float32)
        codes, scales = (part.copy() for part in np.split(flat, [PAGE * kv.heads.size], axis=-1))
        scales = self._unflatten(scales.view(np.float16)).astype(np.float32)
        return self._unflatten(codes.view(np.int8)) * scales.repeat(32, axis=-1)

    def _flatten(self, pages):
        flat = pages.reshape(*pages.shape[:4], -1).copy()
        if self.rig.backend.transposed_keys:
            flat[:, :, 0] = pages[:, :, 0].swapaxes(-1, -2).reshape(flat[:, :, 0].shape)
        return flat

    def _unflatten(self, flat):
        pages = flat.reshape(*flat.shape[:4], PAGE, -1).copy()
        if self.rig.backend.transposed_keys:
            keys = flat[:, :, 0]
            pages[:, :, 0] = keys.reshape(*keys.shape[:3], -1, PAGE).swapaxes(-1, -2)
        return pages
