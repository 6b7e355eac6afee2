"""The operands by which a kernel finds keys and values. `pages.wgsl` uses them."""

import numpy as np

from fucina.device import reads
from fucina.device.kernel import Constant
from fucina.llm.kernels.operations import PAGE, Batch, KvLayer, head_page_length
from fucina.llm.kernels.webgpu.context import Terms

PAGE_TABLE = reads("page_table", np.int32, ("table_rows", "table_pages"))
POOL = "KV", ("pages", "layers", 2, "KV_HEADS", "HEAD_PAGE"), 16


def paging_terms(batch: Batch, kv: KvLayer) -> Terms:
    """Return what `PAGE_TABLE` and `POOL` ask for, with the batch's count and places."""
    constants: dict[str, Constant] = {
        "QUERY_HEADS": kv.heads.query,
        "KV_HEADS": kv.heads.kv,
        "HEAD_SIZE": kv.heads.size,
        "KV": kv.pool.dtype,
        "KV_BITS": 8 * kv.pool.dtype.itemsize,
        "PAGE": PAGE,
        "HEAD_PAGE": head_page_length(kv.heads.size, kv.pool.dtype),
    }
    return constants, {
        "count": batch.count,
        "positions": batch.positions,
        "sequences": batch.sequences,
        "page_table": batch.page_table,
        "pool": kv.pool,
        "layer": kv.layer,
    }
