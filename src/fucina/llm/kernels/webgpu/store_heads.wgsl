// Normalises and turns projected heads, and puts them among the queries or in the pool.
//
// Workgroup (x, y) has head y of token x, counting through the queries, keys and values. A thread
// has four of its elements.
#include "heads.wgsl"
#include "reduce.wgsl"

#view projected: vec4f
#view queries: vec4f
#if HEADS_NORMED
#view query_weight: vec4f
#view key_weight: vec4f
#endif

const QUARTETS = HEAD_SIZE / 4;

#if KV_BITS == 8
#view pool: atomic<u32>

var<workgroup> peaks: array<u32, THREADS>;

// Every thread must call it. Eight of them have a block.
fn store_codes(quartet: vec4f, token: u32, head: u32) {
    let sizes = magnitude_bits(quartet);
    peaks[thread] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    workgroupBarrier(); // The peaks are whole.
    if (thread >= QUARTETS) { return; }
    var peak_bits = 0u;
    for (var i = 0u; i < 8; i++) { peak_bits = max(peak_bits, peaks[thread / 8 * 8 + i]); }
    let peak = bitcast<f32>(peak_bits);

    let position = u32(op.positions[token]);
    let start = head_page(token, position / PAGE, head);
    let word = position % PAGE * QUARTETS + thread;
    atomicStore(&op.pool[start + word], pack4x8snorm(quartet / select(1, peak, peak > 0)));
    if (thread % 8 == 0) {
        // A scale is half a word, and the other half may be another token's.
        let shift = word / 8 % 2 * 16;
        let scale = narrow(vec4f(peak / 127, 0, 0, 0)).x;
        atomicAnd(&op.pool[start + CODE_WORDS + word / 16], ~(0xffffu << shift));
        atomicOr(&op.pool[start + CODE_WORDS + word / 16], scale << shift);
    }
}
#endif

fn store_heads() {
    let token = block.x;
    let head = block.y;
    if (token >= u32(op.count[0])) { return; }
    let is_value = head >= QUERY_HEADS + KV_HEADS;
    let own = min(thread, QUARTETS - 1);
    var quartet = op.projected[(token * HEADS + head) * QUARTETS + own];

#if HEADS_NORMED
    let squares = workgroup_sum(select(vec4f(), quartet * quartet, thread < QUARTETS));
    if (VALUES_NORMED || !is_value) {
        quartet *= inverseSqrt(sum_of(squares) / HEAD_SIZE + op.epsilon);
    }
    if (!is_value) {
        quartet *= select(op.key_weight[own], op.query_weight[own], head < QUERY_HEADS);
    }
#endif
    if (!is_value) { quartet = turn(quartet, token, 4 * own); }

    if (head < QUERY_HEADS) {
        if (thread < QUARTETS) {
            op.queries[(token * QUERY_HEADS + head) * QUARTETS + own] = quartet;
        }
        return;
    }
#if KV_BITS == 8
    store_codes(quartet, token, head - QUERY_HEADS);
#else
    if (thread < QUARTETS) { store_in_pool(quartet, token, head - QUERY_HEADS, 4 * own); }
#endif
}
