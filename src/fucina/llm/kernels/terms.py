"""The operands, constants and arguments that the kernels of every backend name alike."""

import numpy as np

from fucina.device import Buffer, reads, writes
from fucina.device.kernel import Constant
from fucina.llm.kernels import operations as ops

Constants = dict[str, Constant]
Arguments = dict[str, Buffer | float | None]
Terms = tuple[Constants, Arguments]
"""Some of a kernel's constants, and some of a launch's arguments."""

COUNT = reads("count", np.int32, (1,))
POSITIONS = reads("positions", np.int32, ("capacity",))
SEQUENCES = reads("sequences", np.int32, ("capacity",))
BATCH = COUNT, POSITIONS, SEQUENCES

RANDOMISE_OPERANDS = (
    reads("pattern", np.uint32, ("period",)),
    reads("free", np.uint32, ("period",)),
    writes("out", np.uint32, ("words",)),
)


def batch_arguments(batch: ops.Batch) -> Arguments:
    """Return what `BATCH` asks for."""
    return {"count": batch.count, "positions": batch.positions, "sequences": batch.sequences}


def paging_arguments(batch: ops.Batch, kv: ops.KvLayer) -> Arguments:
    """Return what a kernel takes to find a token's keys and values."""
    pages: Arguments = {"page_table": batch.page_table, "pool": kv.pool, "layer": kv.layer}
    return batch_arguments(batch) | pages


def norm_arguments(norm: ops.Normalisation | None) -> Arguments:
    """Return all but the bias, which only a layer norm has."""
    return {"norm_weight": norm.weight if norm else None, "epsilon": norm.epsilon if norm else 0.0}


def blend_arguments(op: ops.Blend) -> Arguments:
    return {
        "count": op.count,
        "x": op.x,
        **norm_arguments(op.norm),
        "gate": op.gate,
        "gate_first": op.gate_first,
        "residual": op.residual,
        "scale": op.scale,
        "factor": op.factor,
        "out": op.out,
    }


def sample_arguments(op: ops.Sample) -> Arguments:
    """Return all but the workspace."""
    return {
        "count": op.count,
        "logits": op.logits,
        "settings": op.settings,
        "adjustments": op.adjustments,
        "masks": op.masks,
        "tokens": op.tokens,
    }


def delta_rule_terms(op: ops.DeltaRule, convolved: Buffer) -> Terms:
    """Return what both the convolution and the recurrence take. `convolved` passes between them."""
    sizes: Constants = {
        "KEY_HEADS": op.heads.keys,
        "VALUE_HEADS": op.heads.values,
        "KEY_SIZE": op.heads.key_size,
        "VALUE_SIZE": op.heads.value_size,
        "CHANNELS": op.heads.channels,
        "TAPS": op.heads.taps,
    }
    own: Arguments = {"x": op.x, "convolved": convolved, "states": op.states, "first": op.first}
    return sizes, batch_arguments(op.batch) | own


def delta_gate_arguments(op: ops.DeltaRule) -> Arguments:
    """Return what gives each head its decay and its strength."""
    return {
        "steps": op.steps,
        "strengths": op.strengths,
        "step_biases": op.step_biases,
        "rates": op.rates,
    }
