// One pass of a stable radix sort, as three kernels. None waits for another workgroup, so none
// needs a guarantee of progress. In the first and the last, thread d also looks after digit d.
#include "workgroup.wgsl"
#view count: u32
#view counts: u32 = digit_counts
#view digit_totals: u32

#if !SCAN_DIGITS
const_assert THREADS == DIGITS && CHUNK % THREADS == 0;
#endif
const KEYS_PER_THREAD = CHUNK / THREADS;

#if COUNT_DIGITS

var<workgroup> histogram: array<atomic<u32>, DIGITS>;

// A workgroup has a chunk of keys.
fn count_digits() {
    let count = op.count[0];
    let first = block.x * CHUNK + thread;
    if (block.x * CHUNK >= count) { return; }
    var keys: array<u32, KEYS_PER_THREAD>;
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) {
        keys[i] = op.keys[min(first + i * THREADS, count - 1)];
    }
    atomicStore(&histogram[thread], 0);
    workgroupBarrier(); // The histogram is cleared before anyone adds to it.
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) {
        if (first + i * THREADS < count) {
            atomicAdd(&histogram[(keys[i] >> op.shift) % DIGITS], 1);
        }
    }
    workgroupBarrier(); // All have added.
    op.counts[thread * op.chunks + block.x] = atomicLoad(&histogram[thread]);
}

#elif SCAN_DIGITS
#include "scan_counts.wgsl"

// A workgroup has a digit, and a thread a run of chunks.
fn scan_digits() {
    let total = scan_counts(block.x * op.chunks, (op.count[0] + CHUNK - 1) / CHUNK);
    if (thread == 0) { op.digit_totals[block.x] = total; }
}

#elif SCATTER_DIGITS
#view values: u32
#view sorted_values: u32

// Threads rank keys in teams, with a bit of a word for each member. A team need not be a subgroup.
const TEAM = 32u;
const TEAMS = THREADS / TEAM;

var<workgroup> peers: array<array<atomic<u32>, DIGITS>, TEAMS>;
var<workgroup> starts: array<array<u32, DIGITS>, TEAMS>;
var<workgroup> chunk_to_output: array<u32, DIGITS>;
var<workgroup> in_order: array<u32, CHUNK>;

fn digit_of(key: u32) -> u32 { return (key >> op.shift) % DIGITS; }

// Returns how many keys with this digit the team has met before this thread's, and counts them all.
fn rank_in_team(digit: u32) -> u32 {
    let team = thread / TEAM;
    let own = 1u << (thread % TEAM);
    atomicXor(&peers[team][digit], own);
    workgroupBarrier(); // Every peer has set its bit, and the last key's count is in.
    let members = atomicLoad(&peers[team][digit]);
    let before = starts[team][digit];
    workgroupBarrier(); // Every peer has read both.
    let earlier = countOneBits(members & (own - 1));
    if (earlier == 0) {
        starts[team][digit] = before + countOneBits(members);
        atomicXor(&peers[team][digit], members); // It may come after the next key's bits.
    }
    return before + earlier;
}

// Turns the teams' counts of this thread's digit into their starts in the sorted chunk.
fn place_digit(in_earlier_digits: u32, in_earlier_chunks: u32) {
    var in_chunk = 0u;
    #unroll
    for (var team = 0u; team < TEAMS; team++) { in_chunk += starts[team][thread]; }
    var start = scan(in_chunk).before;
    chunk_to_output[thread] = in_earlier_digits + in_earlier_chunks - start;
    #unroll
    for (var team = 0u; team < TEAMS; team++) {
        let here = starts[team][thread];
        starts[team][thread] = start;
        start += here;
    }
}

// A workgroup has a chunk, and a team a run of it. Keys, and then values, are sorted in workgroup
// memory first, so that neighbouring threads write neighbouring places.
fn scatter_digits() {
    let first = block.x * CHUNK;
    if (first >= op.count[0]) { return; }
    let size = min(op.count[0] - first, CHUNK);

    // Padding has the last digit and comes last, so it stays behind every key.
    var keys: array<u32, KEYS_PER_THREAD>;
    var values: array<u32, KEYS_PER_THREAD>;
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) {
        let place = (thread / TEAM * KEYS_PER_THREAD + i) * TEAM + thread % TEAM;
        keys[i] = select(0xffffffff, op.keys[first + min(place, size - 1)], place < size);
        values[i] = op.values[first + min(place, size - 1)];
    }
    let in_earlier_chunks = op.counts[thread * op.chunks + block.x];
    #unroll
    for (var team = 0u; team < TEAMS; team++) {
        starts[team][thread] = 0;
        atomicStore(&peers[team][thread], 0);
    }
    let in_earlier_digits = scan(op.digit_totals[thread]).before; // Its barriers publish the zeros.

    var places: array<u32, KEYS_PER_THREAD>;
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) { places[i] = rank_in_team(digit_of(keys[i])); }
    workgroupBarrier(); // The counts are final.
    place_digit(in_earlier_digits, in_earlier_chunks);
    workgroupBarrier(); // The starts are final.
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) {
        places[i] += starts[thread / TEAM][digit_of(keys[i])];
        in_order[places[i]] = keys[i];
    }
    workgroupBarrier(); // The keys are in order.

    var outputs: array<u32, KEYS_PER_THREAD>;
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) {
        let place = i * THREADS + thread;
        outputs[i] = chunk_to_output[digit_of(in_order[place])] + place;
        if (place < size) { op.sorted_keys[outputs[i]] = in_order[place]; }
    }
    workgroupBarrier(); // The keys have been read.
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) { in_order[places[i]] = values[i]; }
    workgroupBarrier(); // The values are in order.
    #unroll
    for (var i = 0u; i < KEYS_PER_THREAD; i++) {
        let place = i * THREADS + thread;
        if (place < size) { op.sorted_values[outputs[i]] = in_order[place]; }
    }
}

#endif
