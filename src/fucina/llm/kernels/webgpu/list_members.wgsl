// Lists the assignments of each expert, which a workgroup has. No sum depends on their order.

var<workgroup> load: atomic<u32>;

fn list_members() {
    let expert = block.x;
    if (thread == 0) { atomicStore(&load, 0); }
    workgroupBarrier(); // The count starts at zero.
    for (var i = thread; i < u32(op.count[0]) * USED; i += THREADS) {
        if (u32(op.chosen[i]) == expert) {
            op.members[expert * op.capacity + atomicAdd(&load, 1)] = i32(i);
        }
    }
    workgroupBarrier(); // All are counted.
    if (thread == 0) { op.loads[expert] = i32(atomicLoad(&load)); }
}
