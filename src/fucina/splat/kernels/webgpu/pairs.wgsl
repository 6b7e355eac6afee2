// Lists the pairs of a tile and a splat that reaches it, nearest splat first, as three kernels.
// A splat's rank is its place in depth order. A workgroup has a chunk of ranks, one for each thread.
// APPEND_PAIRS lists them in one kernel, in no order.
#include "workgroup.wgsl"
#view counts: u32 = chunk_pairs
#view pair_counts: u32
#view pair_splats: u32
#view splat_ids: u32

const_assert CHUNK == THREADS;

#if COUNT_PAIRS
#include "reach.wgsl"

fn count_pairs() {
    let splats = u32(op.state[0].splats);
    let rank = block.x * CHUNK + thread;
    if (block.x * CHUNK >= splats) { return; }
    var count = 0u;
    if (rank < splats) {
        let splat = op.splat_ids[rank];
        if (op.depth_keys[rank] != HIDDEN) { count = tiles_reached(load_ellipse(splat)); }
        op.pair_counts[rank] = count;
    }
    let total = scan(count).total;
    if (thread == 0) { op.counts[block.x] = total; }
}

#elif SCAN_PAIRS
#include "pair_total.wgsl"
#include "scan_counts.wgsl"

// The scan's total may wrap around. A coarser sum, short of it by less than 2^32, tells how often.
fn scan_pairs() {
    const DROPPED_BITS = 12;
    let chunks = (u32(op.state[0].splats) + CHUNK - 1) / CHUNK;
    var own = 0u;
    for (var chunk = thread; chunk < chunks; chunk += THREADS) {
        own += op.counts[chunk] >> DROPPED_BITS;
    }
    let coarse = scan(own).total;
    storageBarrier(); // Each count has been read before it is replaced.
    let low = scan_counts(0, chunks);
    let high = (coarse >> (32 - DROPPED_BITS)) + u32(low < (coarse << DROPPED_BITS));
    if (thread == 0) { publish_pairs(low, high); }
}

#elif EMIT_PAIRS
#include "reach.wgsl"

struct Owner {
    ellipse: Ellipse,
    splat: u32,
    first_column: u32,
}

var<workgroup> owners: array<Owner, THREADS>;
var<workgroup> first_slots: array<u32, THREADS>;

// Returns the last thread whose first slot is not past `slot`.
fn owner_of(slot: u32) -> u32 {
    var owner = 0u;
    for (var stride = u32(THREADS / 2); stride > 0; stride /= 2) {
        owner += select(0, stride, first_slots[owner + stride] <= slot);
    }
    return owner;
}

// The splats' tile columns are lined up in slots, and dealt out one to a thread. So one large splat
// among small ones keeps every thread busy, and neighbouring threads write neighbouring pairs.
fn emit_pairs() {
    let splats = u32(op.state[0].splats);
    let rank = block.x * CHUNK + thread;
    if (op.state[0].overflow != 0 || block.x * CHUNK >= splats) { return; }
    var columns = Span();
    if (rank < splats && op.pair_counts[rank] > 0) {
        let splat = op.splat_ids[rank];
        let ellipse = load_ellipse(splat);
        columns = tile_columns(ellipse);
        owners[thread] = Owner(ellipse, splat, columns.first);
    }
    let slots = scan(columns.end - columns.first);
    first_slots[thread] = slots.before;
    workgroupBarrier();

    var next_pair = op.counts[block.x];
    for (var first_slot = 0u; first_slot < slots.total; first_slot += THREADS) {
        let slot = min(first_slot + thread, slots.total - 1);
        let index = owner_of(slot);
        let owner = owners[index];
        let column = owner.first_column + slot - first_slots[index];
        let rows = tile_rows(owner.ellipse, column);
        let count = select(0, rows.end - rows.first, first_slot + thread < slots.total);
        let pairs = scan(count);
        for (var i = 0u; i < count; i++) {
            op.tile_keys[next_pair + pairs.before + i] = tile_at(rows.first + i, column);
            op.pair_splats[next_pair + pairs.before + i] = owner.splat;
        }
        next_pair += pairs.total;
    }
}

#elif APPEND_PAIRS
#include "reach.wgsl"
#view claimed: atomic<u32>
#view pair_tiles: u32

// Takes `count` places, and returns the first. The counter's second word takes the carry.
fn claim(count: u32) -> u32 {
    let first = atomicAdd(&op.claimed[0], count);
    if (first + count < first) { atomicAdd(&op.claimed[1], 1); }
    return first;
}

// A thread has a splat. Unless each pair takes its own atomic, a subgroup takes one for all of its.
// The counter runs on past the last place, and so tells how many are needed.
fn append_pairs() {
    let splat = block.x * THREADS + thread;
    var ellipse = Ellipse(); // It reaches no tile.
    if (splat < u32(op.state[0].splats) && op.depth_keys[splat] != HIDDEN) {
        ellipse = load_ellipse(splat);
    }
    var pair = 0u;
#if !CLAIMS_EACH_PAIR
    let count = tiles_reached(ellipse);
    let total = subgroupAdd(count);
    if (lane == 0 && total > 0) { pair = claim(total); }
    pair = subgroupBroadcastFirst(pair) + subgroupExclusiveAdd(count);
#endif
    let columns = tile_columns(ellipse);
    for (var column = columns.first; column < columns.end; column++) {
        let rows = tile_rows(ellipse, column);
        for (var row = rows.first; row < rows.end; row++) {
            if (CLAIMS_EACH_PAIR) { pair = claim(1); }
            if (pair < op.pairs) {
                op.pair_splats[pair] = splat;
                op.pair_tiles[pair] = tile_at(row, column);
            }
            pair++;
        }
    }
}

#endif
