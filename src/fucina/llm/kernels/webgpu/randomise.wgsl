// Repeats a pattern, with its free bits scrambled by a hash of the seed and the index.

fn scrambled(value: u32) -> u32 {
    var bits = (value ^ (value >> 16)) * 0x85ebca6b;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35;
    return bits ^ (bits >> 16);
}

fn randomise() {
    let key = scrambled(scrambled(op.seed + 1) + op.piece);
    for (var i = block.x * THREADS + thread; i < op.words; i += blocks.x * THREADS) {
        let place = i % op.period;
        op.out[i] = op.pattern[place] ^ (op.free[place] & scrambled(scrambled(i) ^ key));
    }
}
