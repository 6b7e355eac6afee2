// The pool of keys and values, as words. A head's page is [PAGE, HEAD_SIZE] elements of KV_BITS
// bits; where those are eight, halves follow: [PAGE, HEAD_SIZE / 32] scales.

const CODE_WORDS = PAGE * HEAD_SIZE * KV_BITS / 32;
#if KV_BITS == 8
const PAGE_WORDS = CODE_WORDS + PAGE * HEAD_SIZE / 64;
#else
const PAGE_WORDS = CODE_WORDS;
#endif

// Returns the word at which a head starts in a page of a token's sequence. Heads count through the
// keys, and then the values.
fn head_page(token: u32, page: u32, head: u32) -> u32 {
    let pool_page = u32(op.page_table[u32(op.sequences[token]) * op.table_pages + page]);
    return ((pool_page * op.layers + op.layer) * 2 * KV_HEADS + head) * PAGE_WORDS;
}
