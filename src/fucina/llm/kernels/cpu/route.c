// Chooses each token's experts, and sorts the choices by expert. A choice's place in that order is
// its slot; the experts' products run over slots, in blocks that hold one expert each.
#include <math.h>

// Leaves the experts' numbers in `chosen`, best first. They are distinct even if scores are NaN.
static void choose(const float *scores, int32_t *chosen, float *shares) {
    int filled = 0;
    for (int expert = 0; expert < EXPERTS; expert++) {
        int place = filled;
        for (; place > 0 && scores[expert] > scores[chosen[place - 1]]; place--)
            if (place < USED)
                chosen[place] = chosen[place - 1];
        if (place < USED)
            chosen[place] = expert;
        filled += filled < USED;
    }
    float total = 0;
    for (int i = 0; i < USED; i++)
        total += shares[i] = expf(scores[chosen[i]] - scores[chosen[0]]);
    for (int i = 0; i < USED; i++)
        shares[i] /= total;
}

// A counting sort, which replaces each expert in `slot_of_choice` by its slot.
static void sort_choices(const Operands *op, int choices) {
    int loads[EXPERTS] = {0}, next_slot[EXPERTS], blocks = 0;
    for (int choice = 0; choice < choices; choice++)
        loads[op->slot_of_choice[choice]]++;
    for (int expert = 0, first = 0; expert < EXPERTS; first += loads[expert++]) {
        next_slot[expert] = first;
        for (int done = 0; done < loads[expert]; done += TOKEN_BLOCK)
            op->blocks[blocks++] =
                (TokenBlock){expert, first + done, MIN(TOKEN_BLOCK, loads[expert] - done)};
    }
    for (int choice = 0; choice < choices; choice++) {
        const int slot = next_slot[op->slot_of_choice[choice]]++;
        op->slot_of_choice[choice] = slot;
        op->token_of_slot[slot] = choice / USED;
    }
    *op->slot_count = choices;
    *op->block_count = blocks;
}

KERNEL void route(const Operands *op, Worker *worker) {
    for_each_task(token, worker, *op->count) {
        int32_t *chosen = op->slot_of_choice + token * USED;
        float *shares = op->shares + token * USED;
        choose(op->scores + token * EXPERTS, chosen, shares);
        for (int i = 0; SCALED && i < USED; i++)
            shares[i] *= op->expert_scales[chosen[i]];
    }
    barrier(worker);
    if (worker->thread == 0)
        sort_choices(op, *op->count * USED);
}
