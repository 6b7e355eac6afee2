// The rasteriser. With HALF_SUMS a pixel's colour is summed in halves; transmittance stays a float.
#include "tile.wgsl"

const RUN = 8u;
#if HALF_SUMS
alias Sum = f16;
#else
alias Sum = f32;
#endif

var<private> rgba: array<vec4<Sum>, 2>;

fn blend_run(first: u32) {
    #unroll
    for (var i = 0u; i < RUN; i++) {
        let f = from_quads(batch[first + i]);
        let weight = vec2<Sum>(hit_pixels(f).weight);
        let colour = vec4<Sum>(vec4f(f.colour, 1));
        rgba[0] = fma(weight.xxxx, colour, rgba[0]);
        rgba[1] = fma(weight.yyyy, colour, rgba[1]);
    }
}

fn blend_forward() {
    find_tile();
    walk();
    #unroll
    for (var p = 0; p < 2; p++) {
        if (inside[p]) {
            #unroll
            for (var c = 0u; c < 4; c++) {
                op.image[c * op.rows * op.pitch + pixels[p]] = f32(rgba[p][c]);
            }
        }
    }
}
