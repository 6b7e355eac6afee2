// The cosine and sine of each rotary angle. A workgroup has a token, and a thread a pair.
//
// Far into the context, a float cannot hold an angle, and WGSL has no doubles. So angles are
// fractions of a turn in fixed point, where whole turns overflow and drop out. Its own sine may be
// off by 2^-11, so a series stands in for that.

const TURNS_PER_RADIAN = vec2u(0x9391054a, 0x28be60db); // Times 2^64; the low word first.

fn high_product(a: u32, b: u32) -> u32 {
    let middle = (a >> 16) * (b & 0xffff) + (((a & 0xffff) * (b & 0xffff)) >> 16);
    let other = (a & 0xffff) * (b >> 16) + (middle & 0xffff);
    return (a >> 16) * (b >> 16) + (middle >> 16) + (other >> 16);
}

fn add_low(sum: vec2u, term: u32) -> vec2u {
    return vec2u(sum.x + term, sum.y + u32(sum.x + term < term));
}

// Returns `position * frequency` in turns, times 2^32. The frequency is a positive double's words.
fn phase_of(position: u32, frequency: vec2u) -> u32 {
    // The frequency is `fraction * 2^(-64 - shift)`, and a position turns by `rate` in those units.
    let shift = 1022 - i32(frequency.y >> 20);
    let fraction = vec2u(frequency.x << 11, 0x80000000 | (frequency.y << 11) | (frequency.x >> 21));
    var rate = vec2u(fraction.y * TURNS_PER_RADIAN.y, high_product(fraction.y, TURNS_PER_RADIAN.y));
    rate = add_low(rate, high_product(fraction.x, TURNS_PER_RADIAN.y));
    rate = add_low(rate, high_product(fraction.y, TURNS_PER_RADIAN.x));

    // The product has three words. The result is its 32 bits from bit `32 + shift` on.
    let whole = vec2u(position * rate.y, high_product(position, rate.y));
    let upper = add_low(whole, high_product(position, rate.x));
    let words = array(position * rate.x, upper.x, upper.y, 0, 0);
    let first = u32(clamp(32 + shift, 0, 96));
    let bit = first % 32;
    return (words[first / 32] >> bit) | ((words[first / 32 + 1] << 1) << (31 - bit));
}

fn cosine_and_sine(phase: u32) -> vec2f {
    let quarters = (phase + 0x20000000) >> 30;
    let x = f32(bitcast<i32>(phase - (quarters << 30))) * (6.283185307179586 / 0x1p32);
    let s = x * x;
    let cosine = 1 - s * (0.5 - s * (1.0 / 24 - s * (1.0 / 720 - s * (1.0 / 40320))));
    let sine = x - x * s * (1.0 / 6 - s * (1.0 / 120 - s * (1.0 / 5040 - s * (1.0 / 362880))));
    let turned = select(vec2f(cosine, sine), vec2f(-sine, cosine), quarters % 2 == 1);
    return select(turned, -turned, quarters >= 2);
}

fn turns() {
    let token = block.x;
    if (token >= u32(op.count[0])) { return; }
    for (var pair = thread; pair < op.size / 2; pair += THREADS) {
        var unit = vec2f(1, 0);
        if (pair < op.pairs) {
            let phase = phase_of(u32(op.positions[token]), op.frequencies[pair]);
            unit = op.magnitude * cosine_and_sine(phase);
        }
        op.out[token * op.size + 2 * pair] = unit.x;
        op.out[token * op.size + 2 * pair + 1] = unit.y;
    }
}
