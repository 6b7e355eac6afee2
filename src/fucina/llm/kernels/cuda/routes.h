// Chooses a token's USED experts from the router's EXPERTS scores, with a whole block.
#pragma once

#include "common.h"

struct Routes {
    int experts[USED]; // The best first.
    float scores[USED];
    uint32_t keys[EXPERTS];

    // An expert's rank is the number of those that beat it. Ranks are distinct even among NaNs.
    METHOD void choose(const float *all_scores) {
        for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS)
            keys[expert] = sort_key(__ldcg(all_scores + expert));
        __syncthreads(); // The keys are whole.
        for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
            const uint64_t mine = uint64_t(keys[expert]) << 32 | (EXPERTS - expert);
            int rank = 0;
            UNROLL for (int other = 0; other < EXPERTS; other++) {
                rank += (uint64_t(keys[other]) << 32 | (EXPERTS - other)) > mine;
            }
            if (rank < USED)
                experts[rank] = expert, scores[rank] = from_sort_key(keys[expert]);
        }
        __syncthreads(); // The ranks are whole.
    }

    METHOD float share(const Operands &op, int rank) const {
        float total = 0;
        UNROLL for (float score : scores) total += __expf(score - scores[0]);
        const float part = __expf(scores[rank] - scores[0]) / total;
#if SCALED_EXPERTS
        return part * op.expert_scales[experts[rank]];
#else
        return part;
#endif
    }
};
