// Orders the tiles from most pairs to fewest, roughly, so that no long one starts last.
// There is one workgroup. Thread c looks after class c, and the longest tiles are in class 0.
#include "workgroup.wgsl"

const PAIRS_PER_CLASS = 16;
const AT_ONCE = 8u; // Tiles whose starts a thread has in flight together.

var<workgroup> places: array<atomic<u32>, THREADS>;

fn class_of(tile: u32) -> u32 {
    let pairs = u32(op.tile_starts[tile + 1] - op.tile_starts[tile]);
    return THREADS - 1 - min((pairs + PAIRS_PER_CLASS - 1) / PAIRS_PER_CLASS, THREADS - 1);
}

// Each tile takes the next place of its class.
fn take_places(listing: bool) {
    for (var first = thread; first < op.tiles; first += AT_ONCE * THREADS) {
        var classes: array<u32, AT_ONCE>;
        #unroll
        for (var i = 0u; i < AT_ONCE; i++) {
            classes[i] = class_of(min(first + i * THREADS, op.tiles - 1));
        }
        #unroll
        for (var i = 0u; i < AT_ONCE; i++) {
            if (first + i * THREADS < op.tiles) {
                let place = atomicAdd(&places[classes[i]], 1);
                if (listing) { op.tile_order[place] = i32(first + i * THREADS); }
            }
        }
    }
}

fn order_tiles() {
    atomicStore(&places[thread], 0);
    workgroupBarrier(); // The counts are cleared before anyone adds to them.
    take_places(false);
    workgroupBarrier(); // The counts are final.
    atomicStore(&places[thread], scan(atomicLoad(&places[thread])).before);
    workgroupBarrier(); // Each has become its class's start.
    take_places(true);
}
