// Counts a step that did not overflow, and makes the next one of the plan current.

fn finish_step() {
    if (thread > 0 || op.state[0].overflow != 0) { return; }
    let done = op.state[0].steps + 1;
    op.state[0].steps = done;
    if (u32(done) < op.planned) { op.step[0] = op.plan[done]; }
}
