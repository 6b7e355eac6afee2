// Kernels for the tests of the WebGPU device.

#if PROBE == 0
fn double_and_add() {
    let i = block.x * THREADS + thread;
    if (i < op.n) { op.values[i] = 2 * op.values[i] + i32(op.term); }
}
#elif PROBE == 1
// `shift` moves the writes, to plant a fault.
fn scale() {
    for (var i = block.x * THREADS + thread; i < op.n; i += blocks.x * THREADS) {
        op.y[i + op.shift] = FACTOR * op.x[i];
    }
}
#elif PROBE == 2
#view words: vec4u = bytes
const HALF = 4u / 2;
fn unpack() {
    var sum = 0u;
    #unroll
    for (var i = 0u; i < HALF; i++) {
        #unroll
        for (var j = 0; j < 4; j += 2) { sum += op.words[i][j]; }
    }
    op.records[1].target_ = i32(sum);
    op.records[1].wide = op.records[0].wide;
    op.records[1].grid[1][2] = op.records[0].grid[0][1];
}
#elif PROBE == 3
#view total: atomic<f32>
fn add_up() {
    let sum = subgroupAdd(f32(f16(thread)));
    if (lane == 0) { atomicAdd(&op.total[0], sum); }
}
#else
struct Cell {
    word: u32,
    padded: array<vec3f, 3>,
}
alias Cells = array<Cell, min(WORDS / 16, 500)>;
var<workgroup> cells: Cells;
var<workgroup> room: array<u32, WORDS - 8000>;
fn hoard() {
    room[thread] = 1;
    cells[thread].word = 2;
    op.out[0] = room[op.n] + cells[op.n].word;
}
#endif
