// A splat's parameters, and its shape in the world.
//
// Per-splat arrays are [groups][rows][GROUP]: a row's values for GROUP neighbouring splats lie side
// by side, so that a vector or a warp loads them at once, and one splat's rows are close together.
#pragma once

// Where row 0 of a splat is, in an array of `rows` rows. Row r is `r * GROUP` further on.
INLINE int64_t place_of(int splat, int rows) {
    return (int64_t)(splat / GROUP) * rows * GROUP + splat % GROUP;
}

INLINE real load_row(const float *place, int row) { return load(place + row * GROUP); }
INLINE void store_row(float *place, int row, real v) { store(place + row * GROUP, v); }

typedef struct {
    real x, y, z;
} Vec3;

INLINE Vec3 vec3(real x, real y, real z) {
    const Vec3 v = {x, y, z};
    return v;
}
INLINE Vec3 uniform3(const float *v) { return vec3(uniform(v[0]), uniform(v[1]), uniform(v[2])); }
INLINE Vec3 times(real s, Vec3 v) { return vec3(s * v.x, s * v.y, s * v.z); }
INLINE Vec3 plus(Vec3 a, Vec3 b) { return vec3(a.x + b.x, a.y + b.y, a.z + b.z); }
INLINE Vec3 plus_times(Vec3 a, real s, Vec3 b) {
    return vec3(mul_add(s, b.x, a.x), mul_add(s, b.y, a.y), mul_add(s, b.z, a.z));
}
INLINE real dot(Vec3 a, Vec3 b) { return mul_add(a.x, b.x, mul_add(a.y, b.y, a.z * b.z)); }
INLINE Vec3 cross(Vec3 a, Vec3 b) {
    return vec3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x);
}
INLINE Vec3 load_rows(const float *place, int row) {
    return vec3(load_row(place, row), load_row(place, row + 1), load_row(place, row + 2));
}
INLINE void store_rows(float *place, int row, Vec3 v) {
    store_row(place, row, v.x);
    store_row(place, row + 1, v.y);
    store_row(place, row + 2, v.z);
}

INLINE real sigmoid(real logit) { return reciprocal(1.0f + exponential(-logit)); }

typedef struct {
    Vec3 mean;
    real quat_w;
    Vec3 quat_xyz;
    real turn;    // 2 / |quat|^2
    Vec3 axes[3]; // Each as long as the standard deviation along it.
    real opacity;
} Gaussian;

INLINE Gaussian load_gaussian(const float *place) {
    Gaussian g;
    g.mean = load_rows(place, MEANS);
    g.quat_w = load_row(place, QUATS);
    g.quat_xyz = load_rows(place, QUATS + 1);
    g.opacity = sigmoid(load_row(place, OPACITY));
    const Vec3 scales = load_rows(place, SCALES);

    const real w = g.quat_w, x = g.quat_xyz.x, y = g.quat_xyz.y, z = g.quat_xyz.z;
    const real t = 2.0f * reciprocal(w * w + dot(g.quat_xyz, g.quat_xyz) + 1e-30f);
    g.turn = t;
    g.axes[0] = times(exponential(scales.x),
                      vec3(1.0f - t * (y * y + z * z), t * (x * y + w * z), t * (x * z - w * y)));
    g.axes[1] = times(exponential(scales.y),
                      vec3(t * (x * y - w * z), 1.0f - t * (x * x + z * z), t * (y * z + w * x)));
    g.axes[2] = times(exponential(scales.z),
                      vec3(t * (x * z + w * y), t * (y * z - w * x), 1.0f - t * (x * x + y * y)));
    return g;
}

// From world coordinates to weights on the splat's axes, and back.
INLINE Vec3 along_axes(const Gaussian *g, Vec3 v) {
    return vec3(dot(g->axes[0], v), dot(g->axes[1], v), dot(g->axes[2], v));
}
INLINE Vec3 mix_axes(const Gaussian *g, Vec3 weights) {
    const Vec3 first = times(weights.x, g->axes[0]);
    return plus_times(plus_times(first, weights.y, g->axes[1]), weights.z, g->axes[2]);
}
