"""The constants and arguments by which `pages.wgsl` finds keys and values."""

from fucina.llm.kernels import gpu
from fucina.llm.kernels.operations import Batch, KvLayer


def paging_terms(batch: Batch, kv: KvLayer) -> gpu.Terms:
    """WGSL sees the pool as words, so it needs the width of an element too."""
    constants, arguments = gpu.paging_terms(batch, kv)
    return constants | {"KV_BITS": 8 * kv.pool.dtype.itemsize}, arguments
