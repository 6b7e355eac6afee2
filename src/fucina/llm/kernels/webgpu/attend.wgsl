// Attention over paged keys and values, with a running softmax.
//
// Workgroup (x, y, z) takes every SPLITS-th page from the z-th on, a page at a time. Four threads
// share each key. For the values, a thread has eight elements, an octet, and a subset of the
// page's slots. Each subset has its own softmax until the end.
#include "attention.wgsl"
#include "pages.wgsl"

const OCTETS = HEAD_SIZE / 8;
#if THREADS / OCTETS < PAGE
const SUBSETS = THREADS / OCTETS;
#else
const SUBSETS = PAGE;
#endif
const TURNS = (PAGE + SUBSETS - 1) / SUBSETS; // The most slots of a subset.

#if KV_BITS == 8
#view pool: u32
#else
#view pool: vec4u
#endif

// `page` is the word at which a head's page starts.
fn load_octet(page: u32, slot: u32, octet: u32) -> mat2x4f {
    let index = slot * OCTETS + octet;
#if KV_BITS == 32
    let at = page / 4 + 2 * index;
    return mat2x4f(bitcast<vec4f>(op.pool[at]), bitcast<vec4f>(op.pool[at + 1]));
#elif KV_BITS == 16
    let words = op.pool[page / 4 + index];
    return mat2x4f(widen(words.xy), widen(words.zw));
#else
    let scales = unpack2x16float(op.pool[page + CODE_WORDS + index / 8]);
    let at = page + 2 * index;
    let codes = mat2x4f(signed_bytes(op.pool[at]), signed_bytes(op.pool[at + 1]));
    return select(scales.x, scales.y, index / 4 % 2 == 1) * codes;
#endif
}

var<workgroup> queries: array<vec4f, 8 * OCTETS>; // [element of an octet, octet]
var<workgroup> score_parts: array<vec4f, THREADS>; // [slot, quarter]
var<workgroup> softmaxes: array<Softmax, SUBSETS>;
var<workgroup> subset_sums: array<vec4f, SUBSETS * HEAD_SIZE>; // [subset, as the queries]

fn element_at(index: u32) -> u32 { return index % OCTETS * 8 + index / OCTETS; }

fn stage_queries() {
    let starts = (block.x * QUERY_HEADS + team_heads()) * HEAD_SIZE;
    for (var i = thread; i < HEAD_SIZE; i += THREADS) {
        let at = starts + element_at(i);
        let query = vec4f(op.queries[at.x], op.queries[at.y], op.queries[at.z], op.queries[at.w]);
        queries[i] = op.scale * query;
    }
}

// Returns what every fourth octet of a key adds to its scores.
fn score_part(keys: u32, slot: u32) -> vec4f {
    var part = vec4f();
    #unroll
    for (var first = 0u; first < OCTETS; first += 4) {
        let octet = first + thread % 4;
        if (OCTETS % 4 == 0 || octet < OCTETS) {
            let key = load_octet(keys, slot, octet);
            #unroll
            for (var i = 0u; i < 8; i++) {
                part += queries[i * OCTETS + octet] * key[i / 4][i % 4];
            }
        }
    }
    return part;
}

fn scores_of(slot: u32) -> vec4f {
    let at = 4 * slot;
    return (score_parts[at] + score_parts[at + 1]) + (score_parts[at + 2] + score_parts[at + 3]);
}

// This thread's softmax, and its octet's weighted sums.
var<private> own: Softmax;
var<private> sums: array<vec4f, 8>;

// Slots out of reach may hold anything, so the nearest within it is read instead, with no weight.
fn take_page(page: u32, reach: Reach) {
    let first = max(reach.first, page * PAGE) - page * PAGE;
    let last = min(reach.last - page * PAGE, PAGE - 1);
    let keys = head_page(block.x, page, kv_head());
    var values: array<mat2x4f, TURNS>;
    #unroll
    for (var i = 0u; i < TURNS; i++) {
        let slot = clamp(thread / OCTETS + i * SUBSETS, first, last);
        values[i] = load_octet(keys + KV_HEADS * PAGE_WORDS, slot, thread % OCTETS);
    }
    workgroupBarrier(); // The queries are whole, and the last page's scores have been read.
    score_parts[thread] = score_part(keys, clamp(thread / 4, first, last));
    workgroupBarrier(); // The scores are whole.

    var scores: array<vec4f, TURNS>;
    var top = own.top;
    #unroll
    for (var i = 0u; i < TURNS; i++) {
        scores[i] = scores_of(min(thread / OCTETS + i * SUBSETS, PAGE - 1));
        top = max(top, scores[i]);
    }
    let kept = worth(own.top, top);
    own = Softmax(top, kept * own.total);
    #unroll
    for (var j = 0u; j < 8; j++) { sums[j] *= kept; }
    #unroll
    for (var i = 0u; i < TURNS; i++) {
        let slot = thread / OCTETS + i * SUBSETS;
        let weights = select(vec4f(), exp(scores[i] - top), first <= slot && slot <= last);
        own.total += weights;
        #unroll
        for (var j = 0u; j < 8; j++) { sums[j] += weights * values[i][j / 4][j % 4]; }
    }
}

// Leaves every subset's sums in workgroup memory, against the softmax that it returns.
fn join_subsets() -> Softmax {
    let subset = thread / OCTETS;
    if (subset < SUBSETS && thread % OCTETS == 0) { softmaxes[subset] = own; }
    workgroupBarrier(); // The softmaxes are whole.
    var all = Softmax(vec4f(LOWEST), vec4f());
    for (var i = 0u; i < SUBSETS; i++) { all.top = max(all.top, softmaxes[i].top); }
    for (var i = 0u; i < SUBSETS; i++) {
        all.total += worth(softmaxes[i].top, all.top) * softmaxes[i].total;
    }
    if (subset < SUBSETS) {
        let kept = worth(own.top, all.top);
        #unroll
        for (var j = 0u; j < 8; j++) {
            subset_sums[subset * HEAD_SIZE + j * OCTETS + thread % OCTETS] = kept * sums[j];
        }
    }
    workgroupBarrier(); // The sums are whole.
    return all;
}

fn attend() {
    if (block.x >= u32(op.count[0])) { return; }
    let reach = token_reach();
    let first_page = reach.first / PAGE + block.z;
    if (first_page > reach.last / PAGE) { return; }

    stage_queries();
    own.top = vec4f(LOWEST);
    for (var page = first_page; page <= reach.last / PAGE; page += SPLITS) {
        take_page(page, reach);
    }
    let all = join_subsets();

    for (var i = thread; i < HEAD_SIZE; i += THREADS) {
        var sum = vec4f();
        for (var subset = 0u; subset < SUBSETS; subset++) {
            sum += subset_sums[subset * HEAD_SIZE + i];
        }
#if SPLITS == 1
        finish(element_at(i), sum, all);
#else
        op.partials[partial_start(block.z) + element_at(i)] = sum;
#endif
    }
#if SPLITS > 1
    if (thread == 0) {
        op.partials[partial_start(block.z) + HEAD_SIZE] = all.top;
        op.partials[partial_start(block.z) + HEAD_SIZE + 1] = all.total;
    }
#endif
}
