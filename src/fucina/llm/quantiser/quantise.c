// Chooses the scales and codes of a matrix. A task is a strip of rows, and each lane is a row.
//
// With FEEDBACK, `triangle` is the factor RᵀDR of the inputs' second moments (see factor.c). A
// row's loss is then the sum over columns k of D[k] * (error[k] + sum over j > k of R[k][j] *
// error[j])². So columns are rounded from the last to the first, each aiming to cancel the errors
// after it: GPTQ's method. Every candidate grid of a group is judged by that same loss.
#include "grid.h"
#include "tile.h"

enum { VECTORS = STRIP / LANES, SIDE_BY_SIDE = 4, MOST_CANDIDATES = 128 };

// One thread's workspace. The last dimension of each array is the strip's rows.
typedef struct {
    vf32 (*columns)[VECTORS]; // In `order`: weights, and once rounded, their errors.
    Grid (*fits)[VECTORS];    // For each group.
    Grid (*units)[VECTORS];   // For each block.
} Strip;

// A group of LANES rows.
typedef struct {
    vf32 values[GROUP], weights[GROUP];
    Grid units;
    const float *triangle; // The group's own square of it, whose rows are `stride` apart.
    int64_t stride;
} Group;

INLINE Grid from_stored(const Group *group, Grid stored) {
    if (!NESTED)
        return stored;
    return (Grid){stored.scale * group->units.scale, stored.offset * group->units.offset};
}

// Rounds a group to `count` (a constant) grids side by side, which hides the feedback's latency.
INLINE void round_group(const Group *group, const Grid *stored, int count, vf32 *losses,
                        vf32 (*errors)[SIDE_BY_SIDE], vi32 *codes) {
    Grid grids[SIDE_BY_SIDE];
    vf32 inverses[SIDE_BY_SIDE], sums[SIDE_BY_SIDE] = {0};
    UNROLL for (int c = 0; c < count; c++) {
        grids[c] = from_stored(group, stored[c]);
        inverses[c] = ratio(splat_f32(1), grids[c].scale);
    }
    for (int k = GROUP - 1; k >= 0; k--) {
        vf32 feedback[SIDE_BY_SIDE] = {0};
        for (int j = GROUP - 1; FEEDBACK && j > k; j--) {
            const vf32 factor = splat_f32(group->triangle[k * group->stride + j]);
            UNROLL for (int c = 0; c < count; c++) {
                feedback[c] = fma_f32(factor, errors[j][c], feedback[c]);
            }
        }
        UNROLL for (int c = 0; c < count; c++) {
            const vf32 value = OFFSET ? group->values[k] - grids[c].offset : group->values[k];
            const vf32 aim = FEEDBACK ? value + feedback[c] : value;
            const vf32 miss = fma_f32(nearest_level(aim * inverses[c]), -grids[c].scale, aim);
            sums[c] = fma_f32(group->weights[k] * miss, miss, sums[c]);
            if (FEEDBACK)
                errors[k][c] = miss - feedback[c];
            if (codes)
                codes[k] = nearest_code(aim * inverses[c]);
        }
    }
    UNROLL for (int c = 0; c < count; c++) { losses[c] = sums[c]; }
}

// The candidates are the fit, its neighbours among the grids that a file can hold, and the probes.
static int list_candidates(const Operands *op, const Group *group, Grid fit, Grid *candidates) {
    const Grid inverse = {ratio(splat_f32(1), group->units.scale),
                          ratio(splat_f32(1), group->units.offset)};
    int count = 0;
    candidates[count++] = to_stored(fit, inverse);
    for (int step = -1; NESTED && step <= 1; step++) {
        const vf32 wanted = fit.scale + (float)step * group->units.scale;
        const vf32 scale = to_stored((Grid){wanted}, inverse).scale * group->units.scale;
        const vf32 offset = fit.offset + (fit.scale - scale) * (OFFSET ? HIGHEST / 2.0f : 0);
        for (int side = -1; side <= (OFFSET ? 1 : -1); side += 2) {
            const Grid grid = {scale, offset + 0.5f * side * group->units.offset};
            candidates[count++] = to_stored(grid, inverse);
        }
    }
    const Range range = range_of(group->values);
    for (int probe = 0; probe < op->probe_count && count < MOST_CANDIDATES; probe++)
        candidates[count++] = to_stored(stretch(range, op->probes + 2 * probe), inverse);
    return count;
}

static Grid choose_grid(const Operands *op, const Group *group, Grid fit) {
    Grid candidates[MOST_CANDIDATES];
    const int count = list_candidates(op, group, fit, candidates);
    Grid best = candidates[0];
    for (int padding = count; padding % SIDE_BY_SIDE; padding++)
        candidates[padding] = best;
    vf32 least = splat_f32(INFINITY), losses[SIDE_BY_SIDE], errors[GROUP][SIDE_BY_SIDE];
    for (int first = 0; count > 1 && first < count; first += SIDE_BY_SIDE) {
        round_group(group, candidates + first, SIDE_BY_SIDE, losses, errors, NULL);
        for (int c = 0; c < SIDE_BY_SIDE; c++) {
            const vi32 better = losses[c] < least;
            least = select_f32(better, losses[c], least);
            best.scale = select_f32(better, candidates[first + c].scale, best.scale);
            best.offset = select_f32(better, candidates[first + c].offset, best.offset);
        }
    }
    return best;
}

// Reads the group at place `first` of `order`. Its weights count for more with their magnitude, by
// `emphasis`.
static void load_group(const Operands *op, Strip strip, int64_t first, int v, Group *group) {
    vf32 total = {0};
    for (int k = 0; k < GROUP; k++) {
        group->values[k] = strip.columns[first + k][v];
        total += abs_f32(group->values[k]);
    }
    const vf32 emphasis = ratio(splat_f32(op->emphasis * GROUP), total);
    for (int k = 0; k < GROUP; k++) {
        const vf32 weight = fma_f32(abs_f32(group->values[k]), emphasis, splat_f32(1));
        group->weights[k] = op->importance[first + k] * weight;
    }
}

// Moves a group's values to where they best cancel the errors so far, given those errors' `pull`.
INLINE void aim_group(Group *group, vf32 (*pull)[VECTORS], int v, vf32 *moves) {
    for (int k = GROUP - 1; k >= 0; k--) {
        moves[k] = pull[k][v];
        for (int j = GROUP - 1; j > k; j--)
            moves[k] -= group->triangle[k * group->stride + j] * moves[j];
        group->values[k] += moves[k];
    }
}

static void store_group(const Operands *op, int64_t row, int64_t first, const Group *group,
                        Grid stored, const vi32 *codes, vf32 loss) {
    const int32_t *order = op->order + first;
    vi32 quads[GROUP / 4] = {0};
    for (int k = 0; k < GROUP; k++) {
        const unsigned column = (unsigned)order[k] % GROUP;
        quads[column / 4] |= (vi32)((vu32)codes[k] << column % 4 * 8);
    }
    int32_t words[GROUP / 4][LANES], factors[2][LANES];
    half halves[2][LANES];
    float losses[LANES];
    memcpy(words, quads, sizeof words);
    store_f16(halves[0], NESTED ? group->units.scale : stored.scale);
    store_f16(halves[1], NESTED ? group->units.offset : stored.offset);
    store_i32(factors[0], round_to_i32(stored.scale));
    store_i32(factors[1], round_to_i32(stored.offset));
    store_f32(losses, loss);

    const Operands out = *op; // Else each byte that is stored might have changed a pointer.
    uint64_t place = row * out.columns + order[0] / GROUP * GROUP;
    for (int lane = 0; lane < MIN(LANES, out.rows - row); lane++, place += out.columns) {
        UNROLL for (int quad = 0; quad < GROUP / 4; quad++) {
            memcpy(out.codes + place + 4 * quad, &words[quad][lane], 4);
        }
        out.scales[place / BLOCK] = halves[0][lane];
        if (OFFSET)
            out.minimums[place / BLOCK] = halves[1][lane];
        if (NESTED)
            out.group_scales[place / GROUP] = (int8_t)factors[0][lane];
        if (NESTED && OFFSET)
            out.group_minimums[place / GROUP] = (int8_t)factors[1][lane];
        out.losses[row + lane] += losses[lane];
    }
}

static void quantise_group(const Operands *op, Strip strip, int64_t row, int64_t first) {
    Group group;
    group.stride = op->columns;
    group.units = (Grid){0};
    vf32 pull[GROUP][VECTORS], moves[GROUP], errors[GROUP][SIDE_BY_SIDE], loss;
    if (FEEDBACK) {
        group.triangle = op->triangle + first * op->columns + first;
        memset(pull, 0, sizeof pull);
        const Update update = {
            .left = group.triangle + GROUP,
            .left_row = op->columns,
            .left_step = 1,
            .right = (float *)strip.columns[first + GROUP],
            .out = (float *)pull,
            .out_row = STRIP,
            .depth = op->columns - first - GROUP,
            .sign = 1,
        };
        update_strip(update, GROUP);
    }
    for (int v = 0; v < VECTORS; v++) {
        load_group(op, strip, first, v, &group);
        if (FEEDBACK)
            aim_group(&group, pull, v, moves);
        if (NESTED)
            group.units = strip.units[op->order[first] / BLOCK][v];
        const Grid fit = NESTED && !FEEDBACK
                             ? strip.fits[first / GROUP][v]
                             : fit_grid(group.values, group.weights, op->trials, op->trial_count);
        const Grid stored = choose_grid(op, &group, fit);
        vi32 codes[GROUP];
        round_group(&group, &stored, 1, &loss, errors, codes);
        for (int k = 0; FEEDBACK && k < GROUP; k++)
            strip.columns[first + k][v] = errors[k][0] - moves[k];
        store_group(op, row + v * LANES, first, &group, stored, codes, loss);
    }
}

// Feedback will move the weights, so it gets room for wider grids than they need now.
static void choose_units(const Operands *op, Strip strip) {
    const int64_t blocks = op->columns / BLOCK;
    memset(strip.units, 0, blocks * sizeof *strip.units);
    Group group;
    for (int64_t first = 0; first < op->columns; first += GROUP) {
        for (int v = 0; v < VECTORS; v++) {
            load_group(op, strip, first, v, &group);
            Grid *fit = &strip.fits[first / GROUP][v];
            Grid *widest = &strip.units[op->order[first] / BLOCK][v];
            *fit =
                fit_grid(group.values, group.weights, op->trials, FEEDBACK ? 0 : op->trial_count);
            *widest = widen(*widest, *fit);
        }
    }
    for (int64_t block = 0; block < blocks; block++)
        for (int v = 0; v < VECTORS; v++)
            strip.units[block][v] = block_units(strip.units[block][v], FEEDBACK ? 1.1f : 1);
}

// Turns a square of vectors over, by interleaving its halves once for each bit of LANES.
INLINE void transpose(vf32 square[LANES]) {
    UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
        vf32 mixed[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
            mixed[i] = interleave(square[i / 2], square[i / 2 + LANES / 2], i % 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) { square[i] = mixed[i]; }
    }
}

// Rows past the matrix's end repeat its last.
static void load_strip(const Operands *op, Strip strip, int64_t row) {
    for (int v = 0; v < VECTORS; v++) {
        for (int64_t first = 0; first < op->columns; first += GROUP) {
            const float *weights = op->weights + op->order[first] / GROUP * GROUP;
            vf32 columns[GROUP];
            for (int k = 0; k < GROUP; k += LANES) {
                vf32 square[LANES];
                UNROLL for (int r = 0; r < LANES; r++) {
                    const int64_t source = MIN(row + v * LANES + r, op->rows - 1);
                    square[r] = load_f32(weights + source * op->columns + k);
                }
                transpose(square);
                memcpy(columns + k, square, sizeof square);
            }
            for (int k = 0; k < GROUP; k++)
                strip.columns[first + k][v] = columns[(unsigned)op->order[first + k] % GROUP];
        }
    }
    memset(op->losses + row, 0, MIN(STRIP, op->rows - row) * sizeof *op->losses);
}

KERNEL void quantise(const Operands *op, Worker *worker) {
    float *space = op->workspace + worker->thread * 2 * op->columns * STRIP;
    Strip strip = {(void *)space, (void *)(space + op->columns * STRIP)};
    strip.units = strip.fits + op->columns / GROUP;
    for_each_task(task, worker, CEIL_DIV(op->rows, STRIP)) {
        load_strip(op, strip, task * STRIP);
        if (NESTED)
            choose_units(op, strip);
        for (int64_t first = op->columns - GROUP; first >= 0; first -= GROUP)
            quantise_group(op, strip, task * STRIP, first);
    }
}
