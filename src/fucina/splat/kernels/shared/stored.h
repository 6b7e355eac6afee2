// A footprint on its way to memory and back: as it is, or with PACKED_SPLATS in 32 bytes.
#pragma once

#if PACKED_SPLATS

typedef struct { // As `layout.FOOTPRINT`, which no operand declares here.
    float x, y, slope, level, falloff_x, falloff_line, colour[3], half_width, crest, stretch;
} Footprint;

#define MOST_HALF 65504.0f

// A wide splat's falloffs would be subnormal halves, so their roots are kept.
INLINE void store_footprint(PackedFootprint *target, Footprint f) {
    const float small[8] = {f.level,
                            sqrtf(-f.falloff_x),
                            sqrtf(-f.falloff_line),
                            MIN(f.colour[0], MOST_HALF),
                            MIN(f.colour[1], MOST_HALF),
                            MIN(f.colour[2], MOST_HALF),
                            f.crest / f.half_width,
                            MIN(f.stretch, MOST_HALF)};
    PackedFootprint packed = {f.x, f.y, f.slope, f.half_width};
    to_halves(packed.halves, small);
    store_record(target, packed);
}

INLINE Footprint load_footprint(const PackedFootprint *source) {
    const PackedFootprint packed = load_record(source);
    float small[8];
    from_halves(small, packed.halves);
    const Footprint f = {packed.x,
                         packed.y,
                         packed.slope,
                         small[0],
                         -small[1] * small[1],
                         -small[2] * small[2],
                         {small[3], small[4], small[5]},
                         packed.half_width,
                         small[6] * packed.half_width,
                         small[7]};
    return f;
}

#define stored_colour(source, c) load_footprint(source).colour[c]

#else

#define store_footprint store_record
#define load_footprint load_record
#define stored_colour(source, c) (source)->colour[c]

#endif
