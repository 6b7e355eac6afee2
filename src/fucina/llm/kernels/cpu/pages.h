// The pool of keys and values. A head's page of keys is [SIZE][PAGE], so that scores come out one
// position to a lane; its page of values is [PAGE][SIZE]. With QUANTISED_KV those hold int8 codes,
// and are followed by half scales: [BLOCKS][PAGE] for keys, and [PAGE][BLOCKS] for values.
#pragma once

#include "kernel.h"

enum { KEYS, VALUES };
enum { KV_BLOCK = 32, BLOCKS = SIZE / KV_BLOCK };

INLINE const int32_t *pages_of(const Operands *op, int token) {
    return op->page_table + op->sequences[token] * op->table_width;
}

// The offset in the pool of one head's page.
INLINE int64_t head_page(const Operands *op, int page, int part, int head) {
    return (((page * op->layers + op->layer) * 2 + part) * KV_HEADS + head) * HEAD_PAGE;
}
