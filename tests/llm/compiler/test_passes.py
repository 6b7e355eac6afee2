from itertools import combinations

import pytest

from fucina.errors import UnsupportedError
from fucina.llm.bench.shapes import SHAPES
from fucina.llm.compiler.arena import plan_arena
from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.passes import fuse
from fucina.llm.families import trace_graph


def stages_of(shape):
    return fuse(trace_graph(SHAPES[shape].metadata(), ()))


def kinds(stages):
    return [type(stage).__name__.removesuffix("Stage") for stage in stages]


def test_a_dense_layer_is_five_stages():
    stages = stages_of("8b")
    assert sorted(kinds(stages[:2])) == ["Lookup", "Turns"]
    assert kinds(stages[2:]) == ["Qkv", "Attend", "Product", "Product", "Product"] * 32 + [
        "Product"
    ]
    out, widen, narrow = stages[4:7]
    assert (widen.norm.weight.tensor, widen.activation) == ("blk.0.ffn_norm.weight", "silu")
    assert widen.gate.matrix.tensor == "blk.0.ffn_gate.weight"
    assert (narrow.inputs, narrow.overwritten) == ((widen, out), out)


def test_a_layer_of_experts_is_four_stages():
    assert kinds(stages_of("30b-a3b")[2:-1]) == ["Qkv", "Attend", "Product", "Experts"] * 48


@pytest.mark.parametrize("shape", SHAPES)
def test_values_that_live_together_share_no_space(shape):
    stages = stages_of(shape)
    plan = plan_arena(stages)
    last_read = {value: time for time, stage in enumerate(stages) for value in stage.inputs}
    for (_, early), (time, late) in combinations(enumerate(stages[:-1]), 2):
        start = max(plan.offsets[early], plan.offsets[late])
        end = min(plan.offsets[value] + 4 * value.width for value in (early, late))
        assert end <= plan.size
        if late.overwritten is early:
            assert plan.offsets[early] == plan.offsets[late]
        elif last_read[early] >= time:
            assert start >= end


def test_the_arena_does_not_grow_with_depth():
    residual, hidden, turns = 4096, 14336, 128
    assert plan_arena(stages_of("8b")).size == 4 * (residual + hidden + turns)


def test_what_no_kernel_computes_is_refused():
    graph = GraphBuilder(())
    x = graph.activation(graph.embed("table", 10, 8), "silu")
    with pytest.raises(UnsupportedError, match="Activation"):
        fuse(graph.finish(graph.linear(x, "head", 10), 16))


def test_a_residual_is_not_overwritten_while_it_is_needed():
    graph = GraphBuilder(())
    x = graph.embed("table", 10, 8)
    changed = graph.add(x, graph.linear(graph.linear(x, "a", 4), "b", 8))
    again = graph.add(x, graph.linear(changed, "c", 8))
    with pytest.raises(UnsupportedError, match="residual"):
        plan_arena(fuse(graph.finish(graph.linear(again, "head", 10), 16)))
