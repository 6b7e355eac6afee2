// Which tiles a footprint reaches: exactly those of its ellipse, not of a box around it.
//
// Two kernels must count the same tiles, so each result that feeds a sum is `rounded`.
#include "floats.wgsl"
#include "footprint.wgsl"

struct Ellipse {
    x: f32,
    y: f32,
    slope: f32,
    half_width: f32,
    crest: f32,
    stretch: f32,
}

struct Span {
    first: u32,
    end: u32,
}

fn load_ellipse(splat: u32) -> Ellipse {
    let f = load_footprint(splat);
    return Ellipse(f.x, f.y, f.slope, f.half_width, rounded(f.crest), f.stretch);
}

// The tiles with pixels, of `count`, whose centres lie in (low, high].
fn tiles_between(low: f32, high: f32, count: i32, tile_size: u32) -> Span {
    let edges = vec2f(rounded(low), rounded(high)) + 0.5;
    let pixels = vec2u(clamp(edges, vec2f(0), vec2f(f32(count))));
    let first = pixels.x / tile_size;
    return Span(first, select(first, (pixels.y + tile_size - 1) / tile_size, pixels.x < pixels.y));
}

// The ellipse's lower edge (side 1) or upper edge (side -1), `dx` from its centre.
fn edge_at(e: Ellipse, dx: f32, side: f32) -> f32 {
    let squared = rounded(rounded(e.half_width - dx) * rounded(e.half_width + dx));
    let line = rounded(e.y + rounded(e.slope * dx));
    return line + rounded(side * e.stretch * rounded(sqrt(max(squared, 0))));
}

fn tile_columns(e: Ellipse) -> Span {
    return tiles_between(e.x - e.half_width, e.x + e.half_width, op.step[0].width, TILE_WIDTH);
}

fn tile_rows(e: Ellipse, column: u32) -> Span {
    let low = rounded(rounded(f32(column * TILE_WIDTH) + 0.5) - e.x);
    let high = rounded(low + (TILE_WIDTH - 1));
    let top = edge_at(e, clamp(-e.crest, low, high), -1);
    let bottom = edge_at(e, clamp(e.crest, low, high), 1);
    return tiles_between(top, bottom, op.step[0].height, TILE_HEIGHT);
}

fn tiles_reached(e: Ellipse) -> u32 {
    let columns = tile_columns(e);
    var count = 0u;
    for (var column = columns.first; column < columns.end; column++) {
        let rows = tile_rows(e, column);
        count += rows.end - rows.first;
    }
    return count;
}

fn tile_at(row: u32, column: u32) -> u32 {
    return row * ((u32(op.step[0].width) + TILE_WIDTH - 1) / TILE_WIDTH) + column;
}
