"""Builds operations on guarded buffers, each part beside the float64 value that it stands for."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fucina.device import Buffer, Device
from fucina.device.buffer import Array, ceil_div
from fucina.errors import UnsupportedError
from fucina.evidence.harness import Harness
from fucina.evidence.variants import Choices
from fucina.llm.bench.random_weights import SCALES
from fucina.llm.compiler.graph import Heads
from fucina.llm.formats import Format
from fucina.llm.kernels import backend_for, reference
from fucina.llm.kernels.operations import (
    PAGE,
    Batch,
    KvLayer,
    Normalisation,
    Operation,
)
from fucina.llm.kernels.variants import stages

Function = Callable[[Array], Array]
Chunks = Sequence[tuple[int, int]]
"""For each sequence of a step, its first position and its number of tokens."""

FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def random_blocks(
    rng: np.random.Generator, weight_format: Format, rows: int, columns: int
) -> Array:
    """GGUF rows with every code and group scale drawn from its whole range."""
    size = columns**-0.5
    if not weight_format.quantised:
        values: Array = rng.normal(0, size, (rows, columns)).astype(FLOATS[weight_format.name])
        return values.view(np.uint8)
    shape = (rows, columns // weight_format.block_size)
    blocks = rng.integers(0, 256, (*shape, weight_format.block_bytes), np.uint8)
    factors = size * rng.uniform(0.7, 1.3, shape) * rng.choice([-1, 1], shape)
    for offset, typical in SCALES[weight_format.name].items():
        halves = (factors * typical).astype(np.float16)
        blocks[..., offset : offset + 2] = halves[..., None].view(np.uint8)
    if weight_format.name == "MXFP4":
        blocks[..., 0] = 128 + np.log2(size / 8) + rng.integers(0, 3, shape)
    return blocks.reshape(rows, -1)


class Rig(Harness):
    def __init__(self, device: Device, choices: Choices | None = None) -> None:
        self.backend = backend_for(device, choices=choices or Choices(stages(device.backend)))
        super().__init__(device, self.backend.choices)
        self.rng = np.random.default_rng(0)

    @classmethod
    def on(cls, harness: Harness) -> "Rig":
        """Return a rig whose launches count as the harness's."""
        rig = cls(harness.device, harness.choices)
        rig.launched = harness.launched
        return rig

    def execute(self, operation: Operation) -> None:
        self.run(*self.backend.launches(operation, self.allocate))

    def require(self, weight_format: Format) -> None:
        if weight_format not in self.backend.formats:
            raise UnsupportedError(f"This backend has no kernel for {weight_format}.")

    def capacity(self, count: int) -> int:
        return next(bucket for bucket in self.backend.buckets if bucket >= count)

    def count(self, count: int) -> Buffer:
        return self.upload(np.array([count], np.int32))

    def rows(self, array: Array) -> Buffer:
        """Upload per-token rows into a buffer of their bucket's capacity; the rest is poison."""
        buffer = self.allocate((self.capacity(len(array)), *array.shape[1:]), array.dtype)
        self.device.write(buffer[: len(array)], array)
        return buffer

    def output(self, count: int, width: int) -> Buffer:
        return self.allocate((self.capacity(count), width), np.float32)

    def expect_rows(self, buffer: Buffer, expected: Array) -> None:
        self.expect(buffer[: len(expected)], expected)
        self.expect_unwritten(buffer[len(expected) :])

    def normal(self, *shape: int) -> Array:
        return self.rng.normal(size=shape).astype(np.float32)

    def norm(self, kind: Literal["rms", "layer"], width: int) -> tuple[Normalisation, Function]:
        """Return a normalisation, and the function that it should compute."""
        weight = 1 + self.normal(width) / 4
        bias = self.normal(width) / 4 if kind == "layer" else None
        norm = Normalisation(
            kind, 0.05, self.upload(weight), None if bias is None else self.upload(bias)
        )
        return norm, lambda x: reference.normalise(x, kind, 0.05, weight, bias)


class Sequences:
    """A batch of chunks, over a pool whose pages are shuffled."""

    LAYERS, LAYER = 2, 1

    def __init__(self, rig: Rig, chunks: Chunks, tokens: Array | None = None) -> None:
        self.rig = rig
        self.lengths = [first + length for first, length in chunks]
        self.positions = np.concatenate([np.arange(a, a + n) for a, n in chunks]).astype(np.int32)
        self.sequences = np.repeat(np.arange(len(chunks)), [n for _, n in chunks]).astype(np.int32)
        self.count = len(self.positions)
        needed = [ceil_div(length, PAGE) for length in self.lengths]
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

    def empty_pool(self, heads: Heads) -> Array:
        """Return NaN in the shape [pages, layers, 2, kv heads, PAGE, size]."""
        return np.full((self.pages, self.LAYERS, 2, heads.kv, PAGE, heads.size), np.nan, np.float32)

    def slots(self, sequences: ArrayLike, positions: Array) -> tuple[Any, ...]:
        """Index a pool, to give [tokens, 2, kv heads, size]."""
        everything = slice(None)
        pages = self.table[np.asarray(sequences), positions // PAGE]
        return pages, self.LAYER, everything, everything, positions % PAGE

    def upload_pool(self, pool: Array, heads: Heads, dtype: DTypeLike) -> KvLayer:
        if dtype != np.uint8:
            return KvLayer(self.rig.upload(self._flatten(pool.astype(dtype))), self.LAYER, heads)
        blocks = pool.reshape(*pool.shape[:-1], -1, 32)
        scales = np.abs(blocks).max(axis=-1) / 127
        codes = np.nan_to_num(blocks / scales[..., None], nan=-1).round().reshape(pool.shape)
        parts = (self._flatten(part) for part in (codes.astype(np.int8), scales.astype(np.float16)))
        stored = np.concatenate([part.view(np.uint8) for part in parts], axis=-1)
        return KvLayer(self.rig.upload(stored), self.LAYER, heads)

    def read_pool(self, kv: KvLayer) -> Array:
        """Return the values that a pool stands for, in the shape of `empty_pool`."""
        flat = self.rig.device.read(kv.pool)
        if not kv.quantised:
            return self._unflatten(flat).astype(np.float32)
        codes, scales = (part.copy() for part in np.split(flat, [PAGE * kv.heads.size], axis=-1))
        scales = self._unflatten(scales.view(np.float16)).astype(np.float32)
        values: Array = self._unflatten(codes.view(np.int8)) * scales.repeat(32, axis=-1)
        return values

    def _flatten(self, pages: Array) -> Array:
        flat = pages.reshape(*pages.shape[:4], -1).copy()
        if self.rig.backend.transposed_keys:
            flat[:, :, 0] = pages[:, :, 0].swapaxes(-1, -2).reshape(flat[:, :, 0].shape)
        return flat

    def _unflatten(self, flat: Array) -> Array:
        pages = flat.reshape(*flat.shape[:4], PAGE, -1).copy()
        if self.rig.backend.transposed_keys:
            keys = flat[:, :, 0]
            pages[:, :, 0] = keys.reshape(*keys.shape[:3], -1, PAGE).swapaxes(-1, -2)
        return pages
