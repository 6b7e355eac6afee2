"""What the lowerings for CUDA and for WebGPU have in common."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fucina.device import Buffer, reads
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels.backend import Workspace
from fucina.llm.kernels.terms import Arguments, Constants, Terms, norm_arguments, paging_arguments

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
    """Where the matrices have experts, the rows of output for each token. Unless the product is
    gated, a token has as many rows of input."""

    @classmethod
    def of_projection(cls, op: ops.ProjectQkv, workspace: Workspace) -> Self:
        """Return the product of all three matrices. Unless it is `paged`, `store_heads` follows.

        A norm of a head, or the scale of a quantised one, needs more rows than a block has.
        """
        product = ops.Product(op.batch.count, op.x, op.query, op.queries, op.norm)
        beside = (op.key, op.value) if op.key and op.value else ()
        if beside and not (op.head_norms or op.normed_values or op.kv.quantised):
            return cls(product, beside, paged=op)
        width = sum(affine.weights.rows for affine in (op.query, *beside))
        return cls(replace(product, out=workspace((op.x.shape[0], width), np.float32)), beside)

    @property
    def affines(self) -> list[ops.Affine]:
        return [self.product.affine, *filter(None, [self.product.gate]), *self.beside]

    @property
    def out_rows(self) -> int:
        return self.product.out.shape[0]

    @property
    def input_rows_per_token(self) -> int:
        return 1 if self.product.gate else self.used


def input_terms(product: ops.Product) -> Terms:
    """Return what a kernel takes to gather and normalise a product's input."""
    norm = product.norm
    constants: Constants = {
        "GATHERED": product.rows is not None,
        "NORMED": norm is not None,
        "CENTRED": norm is not None and norm.kind == "layer",
    }
    return constants, {
        "count": product.count,
        "x": product.x,
        "rows": product.rows,
        **norm_arguments(norm),
        "norm_bias": norm.bias if norm else None,
    }


def paging_terms(batch: ops.Batch, kv: ops.KvLayer) -> Terms:
    """Return what `PAGE_TABLE` and `POOL` ask for, with the batch's count and places."""
    constants: Constants = {
        "QUERY_HEADS": kv.heads.query,
        "KV_HEADS": kv.heads.kv,
        "HEAD_SIZE": kv.heads.size,
        "KV": kv.pool.dtype,
        "PAGE": ops.PAGE,
        "HEAD_PAGE": ops.head_page_length(kv.heads.size, kv.pool.dtype),
    }
    return constants, paging_arguments(batch, kv)


def store_heads_terms(op: ops.ProjectQkv, projected: Buffer) -> Terms:
    """`projected` has each token's queries, and then any keys and values."""
    paging_constants, paging = paging_terms(op.batch, op.kv)
    query_norm, key_norm = op.head_norms or (None, None)
    constants: Constants = {
        "HEADS": projected.shape[1] // op.kv.heads.size,
        "HEADS_NORMED": op.head_norms is not None,
        "VALUES_NORMED": op.normed_values,
        "TURNED": op.turns is not None,
    }
    arguments: Arguments = {
        "projected": projected,
        "query_weight": query_norm.weight if query_norm else None,
        "key_weight": key_norm.weight if key_norm else None,
        "epsilon": query_norm.epsilon if query_norm else 0.0,
        "turns": op.turns,
        "queries": op.queries,
    }
    return constants | paging_constants, arguments | paging
