// Brings a render nearer to its photograph before the loss, and takes the gradient back through
// that, as shared/adjust.h explains. A workgroup has a row of the image.
#include "floats.wgsl"
#include "workgroup.wgsl"

fn gains_of_step() -> vec3f {
#if EXPOSED
    let view = op.visits[min(u32(op.state[0].steps), op.planned - 1)].view;
    let logs = op.exposures[view].log_gains;
    return exp(vec3f(logs[0], logs[1], logs[2]));
#else
    return vec3f(1);
#endif
}

fn is_kept(pixel: u32) -> bool {
#if MASKED
    let byte = u32(op.step[0].target_) * op.rows * op.pitch + pixel;
    return extractBits(op.masks[byte / 4], 8 * (byte % 4), 8) != 0;
#else
    return true;
#endif
}

#if ADJUST
#include "targets.wgsl"

fn adjust() {
    if (block.x >= u32(op.step[0].height)) { return; }
    let gains = gains_of_step();
    let plane = op.rows * op.pitch;
    for (var x = thread; x < u32(op.step[0].width); x += THREADS) {
        let pixel = block.x * op.pitch + x;
        let kept = is_kept(pixel);
        let alpha = target_channel(3, pixel);
        #unroll
        for (var c = 0u; c < 3; c++) {
            let ours = gains[c] * op.image[c * plane + pixel];
            op.adjusted[c * plane + pixel] = select(alpha * target_channel(c, pixel), ours, kept);
        }
        op.adjusted[3 * plane + pixel] = select(alpha, op.image[3 * plane + pixel], kept);
    }
}

#else

// A row's sums are the derivatives by the logarithms of the gains. The gradient is by the colours
// over the background and by alpha apart from them, and the background takes no gain.
fn adjust_backward() {
    if (block.x >= u32(op.step[0].height)) { return; }
    let gains = gains_of_step();
    let plane = op.rows * op.pitch;
    var sums = vec3f(0);
    for (var x = thread; x < u32(op.step[0].width); x += THREADS) {
        let pixel = block.x * op.pitch + x;
        let kept = is_kept(pixel);
        var by_alpha = only_if(kept, op.image_gradient[3 * plane + pixel]);
        #unroll
        for (var c = 0u; c < 3; c++) {
            let by_adjusted = only_if(kept, op.image_gradient[c * plane + pixel]);
            let by_colour = gains[c] * by_adjusted;
            op.image_gradient[c * plane + pixel] = by_colour;
            by_alpha += op.step[0].background[c] * (by_colour - by_adjusted);
            sums[c] += by_colour * op.image[c * plane + pixel];
        }
        op.image_gradient[3 * plane + pixel] = by_alpha;
    }
#if EXPOSED
    #unroll
    for (var c = 0u; c < 3; c++) {
        let sum = add_up(sums[c]);
        if (thread == 0) { op.row_sums[3 * block.x + c] = sum; }
    }
#endif
}

#endif
