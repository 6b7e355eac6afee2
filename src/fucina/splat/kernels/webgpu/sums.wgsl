// A splat's sums over pixels, as `layout.SUMS` explains them.
#include "floats.wgsl"
#include "footprint.wgsl"

// Four running sums. With KAHAN, what each addition rounds away is carried into the next.
struct Running {
    sum: vec4f,
    excess: vec4f,
}

fn plus_product(running: Running, a: vec4f, b: vec4f) -> Running {
#if KAHAN
    let term = rounded4(fma(a, b, -running.excess));
    let sum = rounded4(running.sum + term);
    return Running(sum, rounded4(rounded4(sum - running.sum) - term));
#else
    return Running(fma(a, b, running.sum), vec4f(0));
#endif
}

// Sums down a column of pixels. All the sums that involve `dx` follow from these.
struct ColumnSums {
    moments: Running, // Plain, times dl, and times dl twice. The fourth is not used.
    colour: Running,  // The fourth is the score.
}

// Returns (across, tilt, down). The exponent's gradient by the splat's centre, with the image's
// sides as units, is (across + tilt * dl, down * dl).
fn pull_of(f: Footprint, dx: f32) -> vec3f {
    const UNIT = -2 * 0.693147181; // From a falloff to the inverse of its variance.
    let size = UNIT * vec2f(vec2i(op.step[0].width, op.step[0].height));
    return size.xxy * vec3f(f.falloff_x * dx, -f.falloff_line * f.slope, f.falloff_line);
}

fn pull_size(pull: vec3f, dl: f32) -> f32 {
    return length(vec2f(fma(pull.y, dl, pull.x), pull.z * dl));
}

// `hit` is a weight and a derivative by the exponent. `pixel` is the gradient by colour, and the
// score's weight. A `pull` of zero leaves the score as it is.
fn plus_pixel(sums: ColumnSums, dl: f32, hit: vec2f, pixel: vec4f, pull: f32) -> ColumnSums {
    return ColumnSums(
        plus_product(sums.moments, vec4f(hit.yy, hit.y * dl, 0), vec4f(1, dl, dl, 0)),
        plus_product(sums.colour, vec4f(hit.xxx, abs(hit.y) * pull), pixel),
    );
}

const SUM_FIELDS = 10u;
alias Totals = array<Running, 3>; // In the order of the fields of `Sums`.

fn plus_column(totals: Totals, sums: ColumnSums, dx: f32) -> Totals {
    let moments = sums.moments.sum;
    let colour = sums.colour.sum;
    return Totals(
        plus_product(totals[0], vec4f(moments.xxy, moments.x * dx), vec4f(1, dx, 1, dx)),
        plus_product(totals[1], vec4f(moments.yz, colour.rg), vec4f(dx, 1, 1, 1)),
        plus_product(totals[2], vec4f(colour.ba, 0, 0), vec4f(1)),
    );
}

#if HAS_FLOAT_ATOMICS
#view sums: atomic<f32>
#else
#view sums: atomic<u32>
#endif

fn add_to_splat(splat: i32, field: u32, value: f32) {
    if (value == 0 || splat < 0) { return; }
    let place = 12 * u32(splat) + field;
#if HAS_FLOAT_ATOMICS
    atomicAdd(&op.sums[place], value);
#else
    var seen = atomicLoad(&op.sums[place]);
    loop {
        let sum = bitcast<u32>(bitcast<f32>(seen) + value);
        let attempt = atomicCompareExchangeWeak(&op.sums[place], seen, sum);
        if (attempt.exchanged) { break; }
        seen = attempt.old_value;
    }
#endif
}
