// A splat's parameters, and its shape in the world. A thread has one splat.
//
// Per-splat arrays are [groups][rows][GROUP], as shared/splat.h explains.

fn own_splat() -> u32 { return block.x * THREADS + thread; }
fn has_splat() -> bool { return own_splat() < u32(op.state[0].splats); }

fn place_of(splat: u32, rows: u32, row: u32) -> u32 {
    return splat / GROUP * rows * GROUP + splat % GROUP + row * GROUP;
}

// Where a row of the thread's own splat is.
fn parameter_at(row: u32) -> u32 { return place_of(own_splat(), PARAMETER_ROWS, row); }
fn moment_at(row: u32) -> u32 { return place_of(own_splat(), MOMENT_ROWS, row); }
fn statistic_at(row: u32) -> u32 { return place_of(own_splat(), STATISTICS_ROWS, row); }

fn parameter(row: u32) -> f32 { return op.parameters[parameter_at(row)]; }
fn parameters3(row: u32) -> vec3f {
    return vec3f(parameter(row), parameter(row + 1), parameter(row + 2));
}

fn sigmoid(logit: f32) -> f32 { return 1 / (1 + exp(min(-logit, 80))); }

struct Gaussian {
    mean: vec3f,
    quat_w: f32,
    quat_xyz: vec3f,
    turn: f32,     // 2 / |quat|^2
    axes: mat3x3f, // Each column is as long as the standard deviation along it.
    logit: f32,
    opacity: f32,
}

fn load_gaussian() -> Gaussian {
    let w = parameter(QUATS);
    let q = parameters3(QUATS + 1);
    let t = 2 / (w * w + dot(q, q) + 1e-30);
    let squares = q * q;
    let straight = 1 - t * (squares.yzx + squares.zxy);
    let plus = t * (q.yzx * q.zxy + w * q);
    let minus = t * (q.yzx * q.zxy - w * q);
    let scales = exp(parameters3(SCALES));
    let axes = mat3x3f(
        scales.x * vec3f(straight.x, plus.z, minus.y),
        scales.y * vec3f(minus.z, straight.y, plus.x),
        scales.z * vec3f(plus.y, minus.x, straight.z),
    );
    let logit = parameter(OPACITY);
    return Gaussian(parameters3(MEANS), w, q, t, axes, logit, sigmoid(logit));
}
