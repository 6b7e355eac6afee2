// Sums and votes of a whole workgroup, for subgroups of any size and for none. Every thread must
// make each call.

struct Scanned {
    before: u32, // The sum over the threads before this one,
    total: u32,  // and over all.
}

#if HAS_SUBGROUPS

var<workgroup> partial_sums: array<u32, THREADS / MIN_LANES>;

fn scan(value: u32) -> Scanned {
    let inclusive = subgroupInclusiveAdd(value);
    workgroupBarrier(); // An earlier call's readers have finished.
    if (lane == lanes - 1) { partial_sums[subgroup] = inclusive; }
    workgroupBarrier(); // Every subgroup's sum is in.
    var sums = vec2u(0);
    for (var other = lane; other < subgroups; other += lanes) {
        sums += partial_sums[other] * vec2u(u32(other < subgroup), 1);
    }
    // With NVIDIA's driver 580, one subgroupAdd of this vector gives a wrong total.
    sums = vec2u(subgroupAdd(sums.x), subgroupAdd(sums.y));
    return Scanned(sums.x + inclusive - value, sums.y);
}

fn add_up(value: f32) -> f32 {
    let part = subgroupAdd(value);
    workgroupBarrier(); // An earlier call's readers have finished.
    if (lane == 0) { partial_sums[subgroup] = bitcast<u32>(part); }
    workgroupBarrier(); // Every subgroup's sum is in.
    var total = 0.0;
    for (var other = lane; other < subgroups; other += lanes) {
        total += bitcast<f32>(partial_sums[other]);
    }
    return subgroupAdd(total);
}

#else

var<workgroup> partial_sums: array<u32, THREADS>;

// Returns the value of the thread `distance` before this one, or zero if there is none.
fn from_earlier_thread(value: u32, distance: u32) -> u32 {
    workgroupBarrier(); // An earlier call's readers have finished.
    partial_sums[thread] = value;
    workgroupBarrier(); // Every value is in.
    return select(0, partial_sums[(thread - distance) % THREADS], thread >= distance);
}

fn from_last_thread(value: u32) -> u32 {
    from_earlier_thread(value, 0);
    return partial_sums[THREADS - 1];
}

fn scan(value: u32) -> Scanned {
    var sum = value;
    for (var reach = 1u; reach < THREADS; reach *= 2) { sum += from_earlier_thread(sum, reach); }
    return Scanned(sum - value, from_last_thread(sum));
}

fn add_up(value: f32) -> f32 {
    var sum = value;
    for (var reach = 1u; reach < THREADS; reach *= 2) {
        sum += bitcast<f32>(from_earlier_thread(bitcast<u32>(sum), reach));
    }
    return bitcast<f32>(from_last_thread(bitcast<u32>(sum)));
}

#endif

var<workgroup> any_vote: atomic<u32>;

// It is a barrier too.
fn in_any_thread(condition: bool) -> bool {
    workgroupBarrier(); // An earlier call's readers have finished.
#if HAS_SUBGROUPS
    let vote = subgroupAny(condition);
    if (lanes == THREADS) { return vote; }
    let votes = vote && lane == 0;
#else
    let votes = condition;
#endif
    if (thread == 0) { atomicStore(&any_vote, 0); }
    workgroupBarrier(); // The vote is cleared before anyone casts one.
    if (votes) { atomicStore(&any_vote, 1); }
    workgroupBarrier(); // All have voted.
    return atomicLoad(&any_vote) != 0;
}
