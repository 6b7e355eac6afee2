"""What the lowerings for CUDA and for WebGPU have in common."""

from dataclasses import dataclass

import numpy as np

from fucina.device import Buffer, reads
from fucina.device.kernel import Constant
from fucina.llm.kernels import operations as ops

Terms = tuple[dict[str, Constant], dict[str, Buffer | float | None]]
"""Some of a kernel's constants, and some of a launch's arguments."""

PAGE_TABLE = reads("page_table", np.int32, ("table_rows", "table_pages"))
POOL = "KV", ("pages", "layers", 2, "KV_HEADS", "HEAD_PAGE"), 16


@dataclass(frozen=True)
class FusedProduct:
    """A product, with what the kernels can fuse into it."""

    product: ops.Product
    beside: tuple[ops.Affine, ...] = ()
    """The key and value matrices. Their outputs follow the product's own, or go to a pool."""
    paged: ops.ProjectQkv | None = None
    """Gives the turns and the pool, if the product is to see to those."""
    used: int = 1

    @property
    def affines(self) -> list[ops.Affine]:
        return [self.product.affine, *filter(None, [self.product.gate]), *self.beside]


def paging_terms(batch: ops.Batch, kv: ops.KvLayer) -> Terms:
    """Return what `PAGE_TABLE` and `POOL` ask for, with the batch's count and places."""
    constants: dict[str, Constant] = {
        "QUERY_HEADS": kv.heads.query,
        "KV_HEADS": kv.heads.kv,
        "HEAD_SIZE": kv.heads.size,
        "KV": kv.pool.dtype,
        "PAGE": ops.PAGE,
        "HEAD_PAGE": ops.head_page_length(kv.heads.size, kv.pool.dtype),
    }
    return constants, {**ops.paging_arguments(batch, kv)}
