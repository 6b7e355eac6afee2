"""Checks an operation like a given one, with random contents, against its reference.

The given operation is only a pattern: its shapes, formats and settings count, and its buffers are
never read. So the same code checks the shipped cases and any model's own operations.
"""

from dataclasses import dataclass, replace

import numpy as np

from fucina.device import Buffer, Tolerance
from fucina.device.buffer import Array, ceil_div
from fucina.evidence.harness import CheckError, compare
from fucina.llm.evidence.rig import Chunks, Function, Rig, Sequences, random_blocks
from fucina.llm.formats import F32
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels import reference

_DISTINCT_ROWS = 509
"""A large matrix draws its rows from so many, which keeps its float64 values small."""


def check_operation(rig: Rig, pattern: ops.Operation, chunks: Chunks) -> None:
    step = Sequences(rig, chunks)
    match pattern:
        case ops.Lookup():
            _lookup(rig, pattern, step)
        case ops.Turns():
            _turns(rig, pattern, step)
        case ops.Product():
            _product(rig, pattern, step.count)
        case ops.Blend():
            _blend(rig, pattern, step.count)
        case ops.ProjectQkv():
            _project_qkv(rig, pattern, step)
        case ops.Attend():
            _attend(rig, pattern, step)
        case ops.DeltaRule():
            _delta_rule(rig, pattern, chunks)
        case ops.MixExperts():
            _mix_experts(rig, pattern, step.count)
        case ops.Sample():
            _sample(rig, pattern.logits.shape[1], min(step.count, 8))
        case ops.Randomise():
            _randomise(rig)


def check_exact_product(rig: Rig, pattern: ops.Weights, count: int) -> None:
    """Rounded inputs need a tolerance wide enough to hide one wrong weight. These don't round."""
    affine, apply = _affine(rig, ops.Affine(pattern))
    x = rig.rng.integers(-127, 128, (count, pattern.columns)).astype(np.float32)
    x[:, ::32] = 127
    x[0, :32] = 127  # The largest sums that an integer accumulator has to hold.
    out = rig.output(count, pattern.rows)
    rig.execute(ops.Product(rig.count(count), rig.rows(x / 64), affine, out))
    # A GPU may round weights to 16 bits for its tensor cores.
    rounded = rig.device.backend == "cuda" and pattern.format is not F32
    tolerance = Tolerance(of_peak=1e-3 if rounded else 5e-6)
    compare("out", rig.device.read(out[:count]), apply(x / 64), tolerance)
    rig.expect_unwritten(out[count:])


@dataclass(frozen=True)
class _Values:
    """Indexed by an expert, it gives that matrix."""

    distinct: Array
    picks: Array  # [experts, rows]

    def __getitem__(self, expert: int) -> Array:
        matrix: Array = self.distinct[self.picks[expert]]
        return matrix


def _weights(rig: Rig, like: ops.Weights) -> tuple[ops.Weights, _Values]:
    rig.require(like.format)
    shape = max(like.experts, 1), like.rows
    distinct = min(shape[0] * shape[1], _DISTINCT_ROWS)
    blocks = random_blocks(rig.rng, like.format, distinct, like.columns)
    picks = rig.rng.permutation(shape[0] * shape[1]).reshape(shape) % distinct
    data = np.concatenate([rig.backend.pack(like.format, blocks[rows]) for rows in picks])
    values = _Values(reference.weight_values(like.format, blocks), picks)
    return replace(like, data=rig.upload(data)), values


def _affine(rig: Rig, like: ops.Affine) -> tuple[ops.Affine, Function]:
    weights, values = _weights(rig, like.weights)
    buffer, bias = _vector(rig, like.bias)

    def apply(h: Array) -> Array:
        y: Array = (h @ values.distinct.T).take(values.picks[0], 1) + bias
        return y

    return ops.Affine(weights, buffer), apply


def _vector(rig: Rig, like: Buffer | None, absent: float = 0.0) -> tuple[Buffer | None, Array]:
    if like is None:
        return None, np.array(absent)
    values = rig.normal(*like.shape)
    return rig.upload(values), values


def _norm(rig: Rig, like: ops.Normalisation) -> tuple[ops.Normalisation, Function]:
    return rig.norm(like.kind, like.weight.shape[0])


def _optional_norm(
    rig: Rig, like: ops.Normalisation | None
) -> tuple[ops.Normalisation | None, Function]:
    return _norm(rig, like) if like else (None, lambda x: x.astype(np.float64))


def _lookup(rig: Rig, op: ops.Lookup, step: Sequences) -> None:
    table, values = _weights(rig, op.table)
    tokens = rig.rng.integers(0, table.rows, step.count, np.int32)
    tokens[0] = table.rows - 1
    expected, places = op.scale * values.distinct[values.picks[0, tokens]], None
    positions = step.positions
    if op.position_table:
        places, place_values = _weights(rig, op.position_table)
        positions = positions % places.rows
        expected += place_values.distinct[place_values.picks[0, positions]]
    batch = replace(step.batch, tokens=rig.rows(tokens), positions=rig.rows(positions))
    out = rig.output(step.count, table.columns)
    rig.execute(replace(op, batch=batch, table=table, position_table=places, out=out))
    rig.expect_rows(out, expected)


def _turns(rig: Rig, op: ops.Turns, step: Sequences) -> None:
    frequencies, size = rig.rng.random(op.frequencies.shape), op.out.shape[1]
    out = rig.output(step.count, size)
    rig.execute(replace(op, batch=step.batch, frequencies=rig.upload(frequencies), out=out))
    rig.expect_rows(out, reference.turns(step.positions, frequencies, op.magnitude, size))


def _product(rig: Rig, op: ops.Product, tokens: int) -> None:
    norm, normalise = _optional_norm(rig, op.norm)
    affine, apply = _affine(rig, op.affine)
    x = rig.normal(tokens, affine.weights.columns)
    rows = rig.rng.permutation(tokens)[:9].astype(np.int32) if op.rows else np.arange(tokens)
    h, count = normalise(x[rows]), len(rows)
    y, gate = apply(h), None
    if op.gate:
        gate, apply_gate = _affine(rig, op.gate)
        y = reference.apply_gate(apply_gate(h), y, str(op.activation))
    elif op.activation:
        y = reference.activate(y, op.activation)
    y = reference.soft_cap(op.scale * y, op.cap) if op.cap else op.scale * y
    out = rig.output(*y.shape)
    if op.accumulate:  # Small, so that it does not widen the tolerance.
        residual = (rig.normal(*y.shape) * y.std() / 4).astype(np.float32)
        out, y = rig.rows(residual), y + residual
    op = replace(op, count=rig.count(count), x=rig.rows(x), rows=op.rows and rig.rows(rows))
    rig.execute(replace(op, affine=affine, out=out, norm=norm, gate=gate))
    if rig.choices["fusion"] == "on":
        rig.expect_rows(out, y)
    else:  # The last kernel is exact, and is handed the errors of those before it.
        compare("out", rig.device.read(out[:count]), y, rig.widest_tolerance())
        rig.expect_unwritten(out[count:])


def _blend(rig: Rig, op: ops.Blend, count: int) -> None:
    width = op.x.shape[1]
    x, out = 3 * rig.normal(count, width), rig.output(count, width)
    norm, normalise = _optional_norm(rig, op.norm)
    expected = normalise(x.reshape(-1, norm.weight.shape[0] if norm else width)).reshape(x.shape)
    if op.gate:
        gate = rig.normal(count, op.gate.shape[1])
        op = replace(op, gate=rig.rows(gate))
        expected = expected * gate[:, op.gate_first : op.gate_first + width]
    if op.residual:
        residual = rig.normal(count, width)
        op, expected = replace(op, residual=rig.rows(residual)), expected + residual
    buffer, factor = _vector(rig, op.factor, absent=1)
    op = replace(op, count=rig.count(count), x=rig.rows(x), out=out, norm=norm, factor=buffer)
    rig.execute(op)
    rig.expect_rows(out, op.scale * factor * expected)


def _project_qkv(rig: Rig, op: ops.ProjectQkv, step: Sequences) -> None:
    heads, (norm, normalise) = op.kv.heads, _norm(rig, op.norm)
    x = rig.normal(step.count, op.query.weights.columns)
    parts = [_affine(rig, part) for part in (op.query, op.key, op.value) if part]
    q, *stored = (apply(normalise(x)).reshape(step.count, -1, heads.size) for _, apply in parts)
    turned = [q, *stored[:1]]
    if op.head_norms:
        (query_norm, for_query), (key_norm, for_key) = (_norm(rig, n) for n in op.head_norms)
        op = replace(op, head_norms=(query_norm, key_norm))
        turned = [for_query(q), *map(for_key, stored[:1])]
        if op.normed_values and stored:
            stored[1] = reference.normalise(stored[1], "rms", key_norm.epsilon, np.ones(1), None)
    if op.turns:
        turns = reference.turns(step.positions, rig.rng.random(heads.size // 2))
        op = replace(op, turns=rig.rows(turns.astype(np.float32)))
        turned = [reference.rotate(part, turns) for part in turned]
    kv = step.upload_pool(step.empty_pool(heads), heads, op.kv.pool.dtype)
    queries = rig.output(step.count, q[0].size)
    op = replace(op, batch=step.batch, x=rig.rows(x), norm=norm, kv=kv, queries=queries)
    op = replace(op, key=parts[1][0], value=parts[2][0]) if stored else op

    rig.execute(replace(op, query=parts[0][0]))

    rig.expect_rows(queries, turned[0].reshape(step.count, -1))
    pool, slots = step.read_pool(kv), step.slots(step.sequences, step.positions)
    if stored:
        tolerance = rig.tolerance(kv.pool)
        if kv.quantised:  # A code is off by up to half a step, and its block has 127 steps.
            tolerance = replace(tolerance, of_peak=tolerance.of_peak + 1 / 254)
        compare("pool", pool[slots], np.stack([turned[1], stored[1]], axis=1), tolerance)
        pool[slots] = np.nan
    if not np.isnan(pool).all():
        raise CheckError("keys or values were written to another token's slot")


def _attend(rig: Rig, op: ops.Attend, step: Sequences) -> None:
    heads = op.kv.heads
    pool = step.empty_pool(heads)
    for sequence, length in enumerate(step.lengths):
        pool[step.slots(sequence, np.arange(length))] = rig.normal(length, 2, heads.kv, heads.size)
    kv = step.upload_pool(pool, heads, op.kv.pool.dtype)
    # Scores have a spread of 1, whatever the model's scale.
    queries = rig.normal(step.count, heads.query, heads.size) / float(op.scale * heads.size**0.5)
    flat, out = rig.rows(queries.reshape(step.count, -1)), rig.output(step.count, queries[0].size)
    sinks = 4 * rig.normal(heads.query) if op.sinks else None
    op = replace(op, sinks=None if sinks is None else rig.upload(sinks))

    rig.execute(replace(op, batch=step.batch, queries=flat, kv=kv, out=out))

    pool, expected = step.read_pool(kv), []
    for query, row, position in zip(queries, step.sequences, step.positions, strict=True):
        seen = pool[step.slots(row, np.arange(position + 1)[-op.window :])]
        expected.append(reference.attend(query, seen[:, 0], seen[:, 1], op.scale, sinks).ravel())
    rig.expect_rows(out, np.array(expected))


def _delta_rule(rig: Rig, op: ops.DeltaRule, chunks: Chunks) -> None:
    """A first step makes the states, over poison, and a second goes on from them."""
    heads, lengths = op.heads, [length for _, length in chunks]
    x = rig.normal(len(lengths), 2 * max(lengths), heads.channels)
    rises, strengths = 2 * rig.normal(2, *x.shape[:2], heads.values)
    filters, biases = rig.normal(heads.taps, heads.channels), rig.normal(heads.values)
    rates = -np.exp(rig.normal(heads.values) - 2)
    expected = np.array(
        [
            reference.delta_rule(heads, reference.convolve(xs, filters), rise + biases, rates, s)
            for xs, rise, s in zip(x, rises, strengths, strict=True)
        ]
    )
    states = rig.allocate((len(lengths) + 1, 32 + heads.state_length), np.float32)
    op = replace(op, filters=rig.upload(filters), step_biases=rig.upload(biases))
    op = replace(op, rates=rig.upload(rates), states=states, first=32)
    for done in (0, 1):
        step = Sequences(rig, [(done * length, length) for length in lengths])
        tokens, out = (step.sequences, step.positions), rig.output(step.count, expected.shape[-1])
        op = replace(op, batch=step.batch, x=rig.rows(x[tokens]), steps=rig.rows(rises[tokens]))
        rig.execute(replace(op, strengths=rig.rows(strengths[tokens]), out=out))
        rig.expect_rows(out, expected[tokens])
    rig.expect_unwritten(states[len(lengths) :])
    for row in range(len(lengths)):
        rig.expect_unwritten(states[row : row + 1].view((32,)))


def _mix_experts(rig: Rig, op: ops.MixExperts, count: int) -> None:
    experts, (norm, normalise) = op.router.rows, _norm(rig, op.norm)
    (router, routing), (gate, gates), (up, ups), (down, downs) = (
        _weights(rig, affine.weights) for affine in op.affines
    )
    x = rig.normal(count, router.columns) / 4
    router_norm, for_router = _optional_norm(rig, op.router_norm)
    scores = (for_router if router_norm else normalise)(x) @ routing[0].T
    buffer, scales = _vector(rig, op.expert_scales, absent=1)
    op = replace(op, router=router, gate=gate, up=up, down=down, expert_scales=buffer)
    biases = None
    if op.biases:
        drawn = [rig.normal(experts, rows) for rows in (1, gate.rows, up.rows, down.rows)]
        op = replace(op, biases=ops.ExpertBiases(*(rig.upload(each.ravel()) for each in drawn)))
        scores, biases = scores + drawn[0].T, (drawn[1], drawn[2], drawn[3])
    op = replace(op, count=rig.count(count), x=rig.rows(x), norm=norm, router_norm=router_norm)
    op = replace(op, out=op.out and rig.output(*x.shape))

    rig.execute(op)

    networks: tuple[Array, Array, Array] = gates, ups, downs  # type: ignore[assignment]
    settings = op.used, op.activation, biases, np.broadcast_to(scales, experts)
    mixed = op.scale * reference.mix_experts(
        normalise(x), routing[0], networks, *settings, op.router_scale * scores
    )
    out = op.out or op.x
    # An expert is two products in a row, and the second is handed the errors of the first.
    tolerance = Tolerance(of_peak=2 * rig.tolerance(out).of_peak)
    compare("experts", rig.device.read(out[:count]), mixed if op.out else x + mixed, tolerance)
    rig.expect_unwritten(out[count:])


_DRAWS = (  # temperature, top-k, top-p, min-p, masked, adjusted
    (0.8, 40, 0.95, 0.0, 0, 0),
    (0.0, 0, 1.0, 0.0, 0, 0),
    (1.0, 0, 1.0, 0.0, 0, 0),
    (1.0, 0, 0.9, 0.0, 0, 1),
    (1.5, 0, 1.0, 0.05, 1, 0),
    (5.0, 2000, 1.0, 0.0, 1, 1),
    (0.0, 0, 1.0, 0.0, 1, 1),
    (1.0, 1, 1.0, 0.0, 0, 0),
)


def _sample(rig: Rig, vocabulary: int, count: int) -> None:
    logits = 3 * rig.normal(count, vocabulary)
    if count == len(_DRAWS):
        logits[-1, -1] = np.nan
    best = np.unique(np.nan_to_num(logits).argmax(axis=1))
    table = np.array([(token, 1.3, -0.5) for token in best], ops.ADJUSTMENT)
    draws = [
        (*filters, rig.rng.random(), masked, 0, adjusted * len(table))
        for *filters, masked, adjusted in _DRAWS[:count]
    ]
    settings = np.array(draws, ops.SAMPLING)
    masks = rig.rng.integers(0, 2**32, (count, ceil_div(vocabulary, 32)), np.uint32)
    out = rig.allocate((rig.capacity(count),), np.int32)

    inputs = rig.rows(logits), rig.rows(settings), rig.upload(table), rig.rows(masks)
    rig.execute(ops.Sample(rig.count(count), *inputs, out))

    rig.expect_unwritten(out[count:])
    for row, token in enumerate(rig.device.read(out[:count]).tolist()):
        used = table[: settings[row]["adjustment_count"]]
        shares = reference.token_probabilities(logits[row], settings[row], used, masks[row])
        # Float32 sums may move the boundary between two tokens by this much.
        uniform = float(settings["uniform"][row])
        first, last = (reference.draw(shares, max(uniform + d, 0)) for d in (-2e-6, 2e-6))
        if not first <= token <= last or (token != ops.NOT_FINITE and not shares[token]):
            raise CheckError(f"sample: row {row} drew token {token}, and should draw {first}")


def _randomise(rig: Rig) -> None:
    pattern, free = rig.rng.integers(0, 2**32, (2, 36), np.uint32)
    out = rig.allocate((36 * 200 + 4,), np.uint32)
    rig.execute(ops.Randomise(rig.upload(pattern), rig.upload(free), 1, out))
    flipped = rig.device.read(out) ^ np.resize(pattern, out.shape)
    allowed = np.resize(free, out.shape)
    share = np.bitwise_count(flipped).sum() / np.bitwise_count(allowed).sum()
    if (flipped & ~allowed).any() or abs(share - 0.5) > 0.01:
        raise CheckError("randomise: it should flip half of the free bits, and no others")
