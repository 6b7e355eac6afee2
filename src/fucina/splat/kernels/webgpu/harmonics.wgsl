// Real spherical harmonics to degree 3, with the signs that splat files use.

const SH_0 = 0.282094792;
const SH_1 = 0.488602512;
const SH_2_XY = 1.092548431;
const SH_2_ZZ = 0.315391565;
const SH_2_XX = 0.546274215;
const SH_3_XXX = 0.590043590;
const SH_3_XYZ = 2.890611443;
const SH_3_XZZ = 0.457045799;
const SH_3_ZZZ = 0.373176333;
const SH_3_XXZ = 1.445305721;

alias Harmonics = array<f32, HARMONICS>;

fn harmonics(direction: vec3f) -> Harmonics {
    let x = direction.x;
    let y = direction.y;
    let z = direction.z;
    return Harmonics(
        SH_0,
        -SH_1 * y,
        SH_1 * z,
        -SH_1 * x,
        SH_2_XY * x * y,
        -SH_2_XY * y * z,
        SH_2_ZZ * (3 * z * z - 1),
        -SH_2_XY * x * z,
        SH_2_XX * (x * x - y * y),
        -SH_3_XXX * y * (3 * x * x - y * y),
        SH_3_XYZ * x * y * z,
        -SH_3_XZZ * y * (5 * z * z - 1),
        SH_3_ZZZ * z * (5 * z * z - 3),
        -SH_3_XZZ * x * (5 * z * z - 1),
        SH_3_XXZ * z * (x * x - y * y),
        -SH_3_XXX * x * (x * x - 3 * y * y),
    );
}

// The gradient of sum(w[k] * harmonics[k]) along the unit sphere.
fn harmonics_backward(direction: vec3f, w: Harmonics) -> vec3f {
    let x = direction.x;
    let y = direction.y;
    let z = direction.z;
    let flat = x * x - y * y;
    let tall = 5 * z * z - 1;
    let by_x = -SH_1 * w[3] + SH_2_XY * (y * w[4] - z * w[7]) + 2 * SH_2_XX * x * w[8]
        - SH_3_XXX * (6 * x * y * w[9] + 3 * flat * w[15]) + SH_3_XYZ * y * z * w[10]
        - SH_3_XZZ * tall * w[13] + 2 * SH_3_XXZ * x * z * w[14];
    let by_y = -SH_1 * w[1] + SH_2_XY * (x * w[4] - z * w[5]) - 2 * SH_2_XX * y * w[8]
        + SH_3_XXX * (6 * x * y * w[15] - 3 * flat * w[9]) + SH_3_XYZ * x * z * w[10]
        - SH_3_XZZ * tall * w[11] - 2 * SH_3_XXZ * y * z * w[14];
    let by_z = SH_1 * w[2] - SH_2_XY * (y * w[5] + x * w[7]) + 6 * SH_2_ZZ * z * w[6]
        + SH_3_XYZ * x * y * w[10] - 10 * SH_3_XZZ * z * (y * w[11] + x * w[13])
        + 3 * SH_3_ZZZ * tall * w[12] + SH_3_XXZ * flat * w[14];
    let free = vec3f(by_x, by_y, by_z);
    return free - dot(free, direction) * direction;
}
