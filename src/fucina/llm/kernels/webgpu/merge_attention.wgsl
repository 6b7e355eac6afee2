// Joins the splits of `attend`: WGSL gives one workgroup no way to wait for another's results.
//
// A thread has an element. Splits past the token's last page have written nothing.
#include "attention.wgsl"

var<workgroup> softmaxes: array<Softmax, SPLITS>;

fn merge_attention() {
    if (block.x >= u32(op.count[0])) { return; }
    let reach = token_reach();
    let splits = min(reach.last / PAGE - reach.first / PAGE + 1, SPLITS);
    if (thread < splits) {
        let at = partial_start(thread) + HEAD_SIZE;
        softmaxes[thread] = Softmax(op.partials[at], op.partials[at + 1]);
    }
    workgroupBarrier(); // The softmaxes are whole.
    var top = vec4f(LOWEST);
    for (var split = 0u; split < splits; split++) { top = max(top, softmaxes[split].top); }

    for (var element = thread; element < HEAD_SIZE; element += THREADS) {
        var sum = vec4f();
        var total = vec4f();
        // Four at a time, so that their loads overlap.
        for (var first = 0u; first < splits; first += 4) {
            #unroll
            for (var i = 0u; i < 4; i++) {
                let split = min(first + i, splits - 1);
                let kept = select(vec4f(), worth(softmaxes[split].top, top), first + i < splits);
                sum += kept * op.partials[partial_start(split) + element];
                total += kept * softmaxes[split].total;
            }
        }
        finish(element, sum, Softmax(top, total));
    }
}
