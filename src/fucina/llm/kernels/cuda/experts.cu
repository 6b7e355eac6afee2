// The steps around the two products of a mixture of experts, for many tokens. An assignment is
// `token * USED + rank`: one of the experts that a token uses.
#include "routes.h"

#if defined(ROUTE)
// A block for each token.
KERNEL void __launch_bounds__(THREADS) route(const Operands op) {
    await_inputs();
    const int token = blockIdx.x;
    if (token >= *op.count)
        return;
    __shared__ Routes routes;
    routes.choose(op.scores + token * EXPERTS);
    for (int rank = threadIdx.x; rank < USED; rank += THREADS) {
        op.chosen[token * USED + rank] = routes.experts[rank];
        op.shares[token * USED + rank] = routes.share(op, rank);
    }
}

#elif defined(LIST_MEMBERS)
// A block lists one expert's assignments. Their order varies, and changes no result.
KERNEL void __launch_bounds__(THREADS) list_members(const Operands op) {
    __shared__ int load;
    if (threadIdx.x == 0)
        load = 0;
    __syncthreads(); // The count starts at zero.
    await_inputs();
    const int expert = blockIdx.x, assignments = *op.count * USED;
    for (int assignment = threadIdx.x; assignment < assignments; assignment += THREADS)
        if (op.chosen[assignment] == expert)
            op.members[expert * op.capacity + atomicAdd(&load, 1)] = assignment;
    __syncthreads(); // All are counted.
    if (threadIdx.x == 0)
        op.loads[expert] = load;
}

#else
// Thread x of block (x, y) adds the experts' outputs to one element of token y.
KERNEL void __launch_bounds__(THREADS) add_experts(const Operands op) {
    await_inputs();
    const int64_t token = blockIdx.y, column = blockIdx.x * THREADS + threadIdx.x;
    if (token >= *op.count || column >= op.width)
        return;
    float sum = 0;
    UNROLL for (int rank = 0; rank < USED; rank++) {
        const int64_t assignment = token * USED + rank;
        sum += op.shares[assignment] * op.outputs[assignment * op.width + column];
    }
    float &out = op.out[token * op.width + column];
    out = ACCUMULATE ? out + op.scale * sum : op.scale * sum;
}
#endif
