// A splat on the screen, as `layout.FOOTPRINT` explains it, and its way to memory and back.

struct Footprint {
    x: f32,
    y: f32,
    slope: f32,
    level: f32,
    falloff_x: f32,
    falloff_line: f32,
    colour: vec3f,
    half_width: f32,
    crest: f32,
    stretch: f32,
}

alias Quads = array<vec4f, 3>;

fn to_quads(f: Footprint) -> Quads {
    return Quads(
        vec4f(f.x, f.y, f.slope, f.level),
        vec4f(f.falloff_x, f.falloff_line, f.colour.rg),
        vec4f(f.colour.b, f.half_width, f.crest, f.stretch),
    );
}

fn from_quads(q: Quads) -> Footprint {
    let colour = vec3f(q[1].zw, q[2].x);
    return Footprint(
        q[0].x, q[0].y, q[0].z, q[0].w, q[1].x, q[1].y, colour, q[2].y, q[2].z, q[2].w,
    );
}

#if PACKED_SPLATS
#view footprints: array<vec4u, 2>

// A wide splat's falloffs would be subnormal halves, so their roots are kept.
fn to_stored(f: Footprint) -> array<vec4u, 2> {
    const MOST_HALF = 65504.0;
    let colour = min(f.colour, vec3f(MOST_HALF));
    let halves = vec4u(
        pack2x16float(vec2f(f.level, sqrt(-f.falloff_x))),
        pack2x16float(vec2f(sqrt(-f.falloff_line), colour.r)),
        pack2x16float(colour.gb),
        pack2x16float(vec2f(f.crest / f.half_width, min(f.stretch, MOST_HALF))),
    );
    return array(bitcast<vec4u>(vec4f(f.x, f.y, f.slope, f.half_width)), halves);
}

fn load_footprint(splat: u32) -> Footprint {
    let stored = op.footprints[splat];
    let wide = bitcast<vec4f>(stored[0]);
    let a = vec4f(unpack2x16float(stored[1].x), unpack2x16float(stored[1].y));
    let b = vec4f(unpack2x16float(stored[1].z), unpack2x16float(stored[1].w));
    let colour = vec3f(a.w, b.xy);
    return Footprint(
        wide.x, wide.y, wide.z, a.x, -a.y * a.y, -a.z * a.z, colour, wide.w, b.z * wide.w, b.w,
    );
}

#else
#view footprints: array<vec4f, 3>

fn to_stored(f: Footprint) -> Quads { return to_quads(f); }
fn load_footprint(splat: u32) -> Footprint { return from_quads(op.footprints[splat]); }

#endif
