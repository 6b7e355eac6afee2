"""Random weights for a model's shape, made on the device, for measuring speed."""

import numpy as np

from fucina.device import Buffer, Device
from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.llm.artifact.mixes import MIXES
from fucina.llm.bench.shapes import Shape
from fucina.llm.compiler.graph import Graph, Matrix
from fucina.llm.compiler.stages import DeltaStage
from fucina.llm.formats import F32, FORMATS, MXFP4, Q8_0, Format
from fucina.llm.kernels import backend_for
from fucina.llm.kernels.backend import PACK_ROWS
from fucina.llm.kernels.blocks import CODINGS
from fucina.llm.kernels.operations import Randomise
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.placement import Placement

_MIXTURES = ("Q4_K_M", "Q5_K_M", "MXFP4_MOE")

# Random attention adds much the same mean to every token. At full strength that soon outweighs what
# tells tokens apart, and they all choose the same few experts.
_ROUTED_ATTENTION_GAIN = 1 / 16
_DECAY_RATE = -0.1

# The float16 fields of a block, by offset, for weights with a mean of 0 and a spread of about 1.
SCALES: dict[str, dict[int, float]] = {
    "Q8_0": {0: 1 / 74},
    "Q4_0": {0: 1 / 4.6},
    "Q4_1": {0: 1 / 4.6, 2: -7.5 / 4.6},
    "Q5_0": {0: 1 / 9},
    "Q5_1": {0: 1 / 9, 2: -15.5 / 9},
    "Q2_K": {80: 1 / 14, 82: 1.5 / 14},
    "Q3_K": {108: 1 / 42},
    "Q4_K": {0: 1 / 250, 2: 7.5 / 250},
    "Q5_K": {0: 1 / 500, 2: 15.5 / 500},
    "Q6_K": {208: 1 / 1400},
    "IQ2_XXS": {0: 1 / 50},
    "IQ4_NL": {0: 1 / 68},
    "IQ4_XS": {0: 1 / 1230},
    "MXFP4": {},
}
# The bytes with the top bits of centred six-bit factors. Set, they keep the factors positive, so
# that packing only moves bits about.
_FACTOR_SIGNS = {"Q3_K": slice(104, 108), "IQ4_XS": slice(2, 4)}


def random_engine(
    shape: Shape, quant: str, device: Device, limits: Limits, deterministic: bool = False
) -> Engine:
    graph = shape.graph()
    formats = choose_formats(graph, quant, shape)
    return Engine(graph, formats, backend_for(device, deterministic), random_weights, limits)


def choose_formats(graph: Graph, quant: str, shape: Shape) -> dict[str, Format]:
    exact = graph.vectors | {name for name in graph.weights if "ffn_gate_inp" in name}
    return {n: F32 if n in exact else _format_of(n, quant, shape) for n in graph.weights}


def _format_of(tensor: str, quant: str, shape: Shape) -> Format:
    """Of its preset, a `_M` mixture takes the formats for the head, for V and for down."""
    if quant in FORMATS:
        return FORMATS[quant]
    if quant not in _MIXTURES:
        raise InputError(f"A shape can be {', '.join([*FORMATS, *_MIXTURES])}; not {quant!r}.")
    if quant == "MXFP4_MOE":
        return MXFP4 if "_exps." in tensor else Q8_0
    mix = MIXES[quant]
    if tensor == ("token_embd.weight" if shape.tied else "output.weight"):
        return mix.head
    if ".attn_v." in tensor or ".ffn_down" in tensor:
        return mix.format_of(tensor, shape.layers, shape.heads[0] // shape.heads[1])
    return mix.bulk


def random_weights(placement: Placement) -> Buffer:
    """Each matrix is one packed pattern of rows, in which the device flips the free bits."""
    backend, device = placement.backend, placement.backend.device
    weights = device.allocate((placement.size,), np.uint8)
    patterns: dict[tuple[Format, int], tuple[Buffer, Buffer]] = {}
    routed = any("_exps." in tensor for tensor in placement.formats)  # On whichever device.
    rates = {stage.rule.rates for stage in placement.stages if isinstance(stage, DeltaStage)}
    launches = []
    for seed, (weight, span) in enumerate(placement.spans.items()):
        if not isinstance(weight, Matrix):
            gain = _ROUTED_ATTENTION_GAIN if routed and ".attn_norm." in weight.tensor else 1
            value = _DECAY_RATE if weight in rates else 0 if ".bias" in weight.tensor else gain
            device.write(placement.vector(weights, weight), np.full(weight.size, value, np.float32))
            continue
        format = placement.formats[weight.tensor]
        if (key := (format, weight.columns)) not in patterns:
            low, high = (backend.pack(format, rows).view(np.uint32) for rows in byte_bounds(*key))
            patterns[key] = device.upload(low), device.upload(low ^ high)
        out = weights.view((len(span) // 4,), np.uint32, span.start)
        launches += backend.lower(Randomise(*patterns[key], seed, out), device.allocate)
    device.run(*launches)
    return weights


def byte_bounds(weight_format: Format, columns: int) -> Array:
    """Return two sets of rows that differ in just those bits which may be random."""
    size = 2.0 ** round(np.log2(columns) / -2)
    block = np.zeros((2, weight_format.block_bytes), np.uint8)
    if weight_format.quantised:
        block[1] = 0xFF
        block[0, _FACTOR_SIGNS.get(weight_format.name, slice(0))] = 0xAA
        if CODINGS[weight_format.name].power_of_two:
            block[:, 0] = 128 + np.log2(size / 8)
        for offset, scale in SCALES[weight_format.name].items():
            # Codes without a minimum lean to the negative side; a random sign evens that out.
            other = scale if CODINGS[weight_format.name].has_minimum else -scale
            halves = np.array([[scale * size], [other * size]], np.float16)
            block[:, offset : offset + 2] = halves.view(np.uint8)
    else:  # Sign and fraction are free. BF16 is the upper half of a float32.
        dtype = np.float16 if weight_format.name == "F16" else np.float32
        extremes = np.array([[size / 2], [np.nextafter(dtype(-size), dtype(0))]], dtype)
        block[:] = extremes.view(np.uint8)[:, -weight_format.block_bytes :]
    return np.tile(block[:, None], (1, PACK_ROWS, columns // weight_format.block_size))
