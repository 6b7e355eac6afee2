// The rasteriser, forward and backward. A block is one warp and has one tile of 8 x 8 pixels, so
// there is no barrier between warps, and a tile ends as soon as its own pixels have. A lane has two
// pixels of one column, four rows apart.
#include "lanes.h"

#include "../shared/blend.h"

static_assert(THREADS == WARP && TILE_WIDTH == 8 && TILE_HEIGHT == 8, "two pixels for each lane");
constexpr int OWN = 2, ROW_GAP = TILE_HEIGHT / OWN;

struct Tile {
    int left, top, first_pair, end_pair;
    int x, y;            // This lane's first pixel.
    float width, height; // Of the image.
    bool inside[OWN];
    float transmittance[OWN];

    METHOD Tile(const Operands &op) {
        const int tile = op.tile_order[blockIdx.x], across = CEIL_DIV(op.step->width, TILE_WIDTH);
        left = tile % across * TILE_WIDTH;
        top = tile / across * TILE_HEIGHT;
        width = op.step->width;
        height = op.step->height;
        first_pair = op.tile_starts[tile];
        end_pair = op.tile_starts[tile + 1];
        x = left + lane_index() % TILE_WIDTH;
        y = top + lane_index() / TILE_WIDTH;
        UNROLL for (int p = 0; p < OWN; p++) {
            inside[p] = x < op.step->width && y + p * ROW_GAP < op.step->height;
            transmittance[p] = inside[p];
        }
    }
    METHOD int64_t pixel(const Operands &op, int p) const {
        return inside[p] ? (y + p * ROW_GAP) * op.pitch + x : 0;
    }
    METHOD float centre_y(int p) const { return y + p * ROW_GAP + 0.5f; }
    METHOD bool has_ended() const {
        return !__any_sync(ALL_LANES, transmittance[0] + transmittance[1] > 0);
    }
};

// Calls `blend(footprints, splats)` on each run of RUN pairs, in shared memory, until the tile
// ends. The last run is filled up with splats that show nowhere. While one batch of WARP pairs is
// blended, the footprints of the next and the ids of the one after are on their way.
template <int RUN, typename Blend> INLINE void walk(const Operands &op, Tile &tile, Blend blend) {
    __shared__ __align__(16) Footprint footprints[WARP];
    __shared__ int splats[WARP];
    const auto splat_at = [&](int first) {
        return first + lane_index() < tile.end_pair ? op.pair_splats[first + lane_index()] : -1;
    };
    const auto footprint_of = [&](int splat) {
        return splat >= 0 ? load_footprint(op.footprints + splat) : Footprint{0, 0, 0, -1000};
    };
    int splat = splat_at(tile.first_pair), later_splat = splat_at(tile.first_pair + WARP);
    Footprint footprint = footprint_of(splat);
    for (int first = tile.first_pair; first < tile.end_pair; first += WARP) {
        __syncwarp(); // The last batch has been read.
        store_record(footprints + lane_index(), footprint);
        splats[lane_index()] = splat;
        __syncwarp(); // The batch is whole.
        splat = later_splat;
        footprint = footprint_of(splat);
        later_splat = splat_at(first + 2 * WARP);
        NO_UNROLL for (int i = 0; i < min(WARP, tile.end_pair - first); i += RUN) {
            blend(footprints + i, splats + i);
            if (tile.has_ended())
                return;
        }
    }
}

#if defined(BLEND_FORWARD)

#if HALF_SUMS
// A pixel's four sums as two pairs of halves. Its transmittance stays a float.
struct Colour {
    half2 red_green, blue_alpha;

    METHOD void add(const Footprint &f, float weight) {
        const half2 twice = to_half2(weight, weight);
        red_green = half2_fma(twice, to_half2(f.colour[0], f.colour[1]), red_green);
        blue_alpha = half2_fma(twice, to_half2(f.colour[2], 1), blue_alpha);
    }
    METHOD float operator[](int c) const {
        const float2 pair = to_float2(c < 2 ? red_green : blue_alpha);
        return c % 2 ? pair.y : pair.x;
    }
};
#else
struct Colour {
    float rgba[4];

    METHOD void add(const Footprint &f, float weight) { add_colour(&f, weight, rgba); }
    METHOD float operator[](int c) const { return rgba[c]; }
};
#endif

KERNEL void __launch_bounds__(THREADS) blend_forward(const Operands op) {
    constexpr int RUN = 8;
    Tile tile(op);
    Colour rgba[OWN] = {};
    walk<RUN>(op, tile, [&](const Footprint *footprints, const int *) {
        UNROLL for (int i = 0; i < RUN; i++) {
            const Footprint f = load_record(footprints + i);
            const Column column = column_of(&f, tile.x + 0.5f);
            UNROLL for (int p = 0; p < OWN; p++) {
                const float dl = tile.centre_y(p) - column.line;
                rgba[p].add(f, hit_pixel(alpha_at(&f, &column, dl), tile.transmittance + p).weight);
            }
        }
    });
    UNROLL for (int p = 0; p < OWN; p++) {
        UNROLL for (int c = 0; c < 4; c++) {
            if (tile.inside[p])
                op.image[c * op.rows * op.pitch + tile.pixel(op, p)] = rgba[p][c];
        }
    }
}

#elif defined(BLEND_BACKWARD)

INLINE void add_to_splat(const Operands &op, int splat, int field, float value) {
    if (value != 0) // Which also leaves out the splats that fill up a run.
        atomicAdd(reinterpret_cast<float *>(op.sums + splat) + field, value);
}

#if BACKWARD_SUMS == BY_TILE

// No sum crosses lanes. The warp first works by pixel, and leaves two numbers for each pixel and
// splat in shared memory. Then it works by splat: SHARERS lanes each add up some columns of one.
constexpr int RUN = BACKWARD_RUN, SHARERS = WARP / RUN, SHARED_COLUMNS = TILE_WIDTH / SHARERS;

struct Exchange {
    // Weight and derivative by the exponent, of a lane's two pixels. Padded against bank conflicts.
    float4 hits[RUN][WARP + 1];
    float4 pixels[OWN][WARP]; // The gradient by colour, and the score's weight.
};

template <bool SCORES>
INLINE void sum_by_splat(const Operands &op, const Tile &tile, const Exchange &exchange,
                         const Footprint &f, Running totals[SUM_FIELDS]) {
    UNROLL for (int c = 0; c < SHARED_COLUMNS; c++) {
        const int x = lane_index() / RUN * SHARED_COLUMNS + c;
        const Column column = column_of(&f, tile.left + x + 0.5f);
        const Pull pull = pull_of(&f, column.dx, tile.width, tile.height);
        const float top_dl = tile.top + 0.5f - column.line;
        ColumnSums sums = {};
        UNROLL for (int y = 0; y < ROW_GAP; y++) {
            const float4 hit = exchange.hits[lane_index() % RUN][y * TILE_WIDTH + x];
            UNROLL for (int p = 0; p < OWN; p++) {
                const float4 pixel = exchange.pixels[p][y * TILE_WIDTH + x];
                const float by_rgb[3] = {pixel.x, pixel.y, pixel.z};
                const float dl = top_dl + (y + p * ROW_GAP), by_power = p ? hit.w : hit.y;
                add_pixel(&sums, dl, p ? hit.z : hit.x, by_power, by_rgb);
                if (SCORES)
                    add_score(&sums, pull, dl, by_power, pixel.w);
            }
        }
        add_column(totals, &sums, column.dx);
    }
}

// Turns the sums round once more, so that one atomic instruction covers whole records.
INLINE void flush(const Operands &op, Exchange &exchange, const int *splats,
                  const Running totals[SUM_FIELDS]) {
    float *parts = reinterpret_cast<float *>(exchange.hits); // [SHARERS][RUN][SUM_FIELDS]
    __syncwarp();                                            // The hits have been read.
    UNROLL for (int field = 0; field < SUM_FIELDS; field++) {
        parts[lane_index() * SUM_FIELDS + field] = totals[field].sum;
    }
    __syncwarp(); // Every lane's parts are in.
    UNROLL for (int first = 0; first < RUN * SUM_FIELDS; first += WARP) {
        const int place = first + lane_index();
        if (place < RUN * SUM_FIELDS) {
            float sum = 0;
            UNROLL for (int s = 0; s < SHARERS; s++) { sum += parts[s * RUN * SUM_FIELDS + place]; }
            add_to_splat(op, splats[place / SUM_FIELDS], place % SUM_FIELDS, sum);
        }
    }
    __syncwarp(); // The next run's hits overwrite the parts.
}

INLINE void blend_tile(const Operands &op, Tile &tile, PixelGradient (&pixels)[OWN]) {
    __shared__ Exchange exchange;
    const bool scores = op.step->scores;
    UNROLL for (int p = 0; p < OWN; p++) {
        const float *by = pixels[p].by_rgba;
        exchange.pixels[p][lane_index()] = make_float4(by[0], by[1], by[2], pixels[p].score_weight);
    }
    walk<RUN>(op, tile, [&](const Footprint *footprints, const int *splats) {
        // Stores wait until every footprint is read: the compiler would not move loads past them.
        float4 hits[RUN];
        UNROLL for (int i = 0; i < RUN; i++) {
            const Footprint f = load_record(footprints + i);
            const Column column = column_of(&f, tile.x + 0.5f);
            float weights[OWN], by_power[OWN];
            UNROLL for (int p = 0; p < OWN; p++) {
                const float dl = tile.centre_y(p) - column.line;
                const Hit hit = hit_pixel(alpha_at(&f, &column, dl), tile.transmittance + p);
                weights[p] = hit.weight;
                by_power[p] = hit_backward(&f, hit, pixels + p);
            }
            hits[i] = make_float4(weights[0], by_power[0], weights[1], by_power[1]);
        }
        UNROLL for (int i = 0; i < RUN; i++) { exchange.hits[i][lane_index()] = hits[i]; }
        __syncwarp(); // Lanes read each other's hits.
        Running totals[SUM_FIELDS] = {};
        const Footprint f = load_record(footprints + lane_index() % RUN);
        if (scores)
            sum_by_splat<true>(op, tile, exchange, f, totals);
        else
            sum_by_splat<false>(op, tile, exchange, f, totals);
        flush(op, exchange, splats, totals);
    });
}

#else

// Each lane sums its own pixels. With BY_SUBGROUP, shuffles add up the lanes before any atomic.
INLINE void blend_tile(const Operands &op, Tile &tile, PixelGradient (&pixels)[OWN]) {
    walk<1>(op, tile, [&](const Footprint *footprint, const int *splat) {
        const Footprint f = load_record(footprint);
        const Column column = column_of(&f, tile.x + 0.5f);
        const Pull pull = pull_of(&f, column.dx, tile.width, tile.height);
        ColumnSums sums = {};
        UNROLL for (int p = 0; p < OWN; p++) {
            const float dl = tile.centre_y(p) - column.line;
            const Hit hit = hit_pixel(alpha_at(&f, &column, dl), tile.transmittance + p);
            const float by_power = hit_backward(&f, hit, pixels + p);
            add_pixel(&sums, dl, hit.weight, by_power, pixels[p].by_rgba);
            if (op.step->scores)
                add_score(&sums, pull, dl, by_power, pixels[p].score_weight);
        }
        Running totals[SUM_FIELDS] = {};
        add_column(totals, &sums, column.dx);
#if BACKWARD_SUMS == BY_SUBGROUP
        float own = 0; // Lane i flushes field i.
        UNROLL for (int field = 0; field < SUM_FIELDS; field++) {
            const float sum = warp_sum(totals[field].sum);
            own = lane_index() == field ? sum : own;
        }
        add_to_splat(op, *splat, lane_index(), own);
#else
        UNROLL for (int field = 0; field < SUM_FIELDS; field++) {
            add_to_splat(op, *splat, field, totals[field].sum);
        }
#endif
    });
}

#endif

KERNEL void __launch_bounds__(THREADS) blend_backward(const Operands op) {
    Tile tile(op);
    if (tile.first_pair == tile.end_pair)
        return;
    PixelGradient pixels[OWN];
    UNROLL for (int p = 0; p < OWN; p++) {
        const int64_t pixel = tile.pixel(op, p);
        pixels[p] = load_gradient(op.image + pixel, op.image_gradient + pixel, op.rows * op.pitch,
                                  op.step, tile.inside[p]);
    }
    blend_tile(op, tile, pixels);
}

#endif
