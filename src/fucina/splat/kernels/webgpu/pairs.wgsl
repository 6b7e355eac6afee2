// Lists the pairs of a tile and a splat that reaches it, nearest splat first, as three kernels.
// A splat's rank is its place in depth order. A workgroup has a chunk of ranks, one to a thread.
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

struct Share {
    chunk: u32,
    first_pair: u32,
    end_pair: u32,
}

// Large splats are often neighbours in depth, so the list is also cut into windows, one more than
// there are workgroups beyond the chunks. A workgroup has those splats of one chunk whose first
// pairs lie in one window: the first workgroups start with a chunk, and the others with a window.
fn own_share(chunks: u32) -> Share {
    const LEAST_WINDOW = 4096u;
    let pairs = u32(op.state[0].pairs);
    let window = max(pairs / (blocks.x - chunks + 1) + 1, LEAST_WINDOW);
    if (block.x < chunks) {
        let first = op.counts[block.x];
        return Share(block.x, first, min((first / window + 1) * window, pairs));
    }
    let first = min(block.x - chunks + 1, pairs / window + 1) * window;
    var chunk = 0u; // The last that starts before the window.
    var end = select(0, chunks, first < pairs);
    while (chunk + 1 < end) {
        let middle = (chunk + end) / 2;
        if (op.counts[middle] < first) { chunk = middle; } else { end = middle; }
    }
    return Share(chunk, first, min(first + window, pairs));
}

// The splats' tile columns are lined up in slots, and dealt out one to a thread. So one large splat
// among small ones keeps every thread busy, and neighbouring threads write neighbouring pairs.
fn emit_pairs() {
    let splats = u32(op.state[0].splats);
    let share = own_share((splats + CHUNK - 1) / CHUNK);
    if (share.first_pair >= share.end_pair) { return; } // As after an overflow.
    let rank = share.chunk * CHUNK + thread;
    let count = select(0, op.pair_counts[min(rank, splats - 1)], rank < splats);
    let start = op.counts[share.chunk] + scan(count).before;
    var next_pair = op.counts[share.chunk] + scan(select(0, count, start < share.first_pair)).total;
    var columns = Span();
    if (count > 0 && share.first_pair <= start && start < share.end_pair) {
        let splat = op.splat_ids[rank];
        let ellipse = load_ellipse(splat);
        columns = tile_columns(ellipse);
        owners[thread] = Owner(ellipse, splat, columns.first);
    }
    let slots = scan(columns.end - columns.first);
    first_slots[thread] = slots.before;
    workgroupBarrier(); // Threads read each other's owners and slots.

    for (var first_slot = 0u; first_slot < slots.total; first_slot += THREADS) {
        let slot = min(first_slot + thread, slots.total - 1);
        let index = owner_of(slot);
        let owner = owners[index];
        let column = owner.first_column + slot - first_slots[index];
        let rows = tile_rows(owner.ellipse, column);
        let height = select(0, rows.end - rows.first, first_slot + thread < slots.total);
        let pairs = scan(height);
        for (var i = 0u; i < height; i++) {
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
