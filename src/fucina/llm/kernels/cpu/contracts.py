"""The buffers of each CPU kernel. A contract's name is that of its source file and function."""

import numpy as np

from fucina.device import Contract, Tolerance, reads, record_type, scratch, updates, writes
from fucina.device.contract import Operand
from fucina.llm.kernels.operations import ADJUSTMENT, SAMPLING
from fucina.llm.kernels.terms import BATCH, COUNT, POSITIONS, RANDOMISE_OPERANDS

f32, i32, u8, u32 = np.float32, np.int32, np.uint8, np.uint32

FLOAT_SUMS = Tolerance(of_peak=2e-5)
ROUNDED_INPUTS = Tolerance(of_peak=2e-2)
"""Rounding inputs to eight bits moves each by up to 0.4% of its slice's largest."""

TOKEN_BLOCK = record_type("TokenBlock", expert=i32, first=i32, count=i32)

_PAGE_TABLE = reads("page_table", i32, ("table_rows", "table_width"))
_POOL_SHAPE = ("pages", "layers", 2, "KV_HEADS", "HEAD_PAGE")
_INPUTS = (
    reads("norm_weight", f32, ("COLUMNS",), when="NORM"),
    reads("norm_bias", f32, ("COLUMNS",), when="NORM == 2"),
    scratch("values", f32, ("capacity", "COLUMNS"), when="FLOAT_INPUT"),
    scratch("slices", u8, ("capacity", "INPUT_BYTES"), alignment=4, when="ROUNDED_INPUT"),
)


def _packed(name: str, when: str = "True") -> Operand:
    return reads(name, u8, (f"{name.upper()}_BYTES",), alignment=32, when=when)


def _product(tolerance: Tolerance) -> Contract:
    return Contract(
        "product",
        (
            COUNT,
            reads("x", f32, ("x_rows", "COLUMNS")),
            reads("rows", i32, ("capacity",), when="GATHER"),
            reads("blocks", TOKEN_BLOCK, ("block_capacity",), when="EXPERTS"),
            reads("block_count", i32, (1,), when="EXPERTS"),
            *_INPUTS,
            _packed("weights"),
            reads("bias", f32, ("max(EXPERTS, 1) * ROWS",), when="BIASED"),
            _packed("gate_weights", when="GATED"),
            reads("gate_bias", f32, ("max(EXPERTS, 1) * ROWS",), when="GATE_BIASED"),
            updates("out", f32, ("capacity", "ROWS"), tolerance=tolerance),
        ),
    )


def _project_qkv(tolerance: Tolerance) -> Contract:
    stored = Tolerance(relative=2**-11, of_peak=tolerance.of_peak)
    return Contract(
        "project_qkv",
        (
            *BATCH,
            _PAGE_TABLE,
            reads("x", f32, ("capacity", "COLUMNS")),
            *_INPUTS,
            _packed("query"),
            *(_packed(name, when="STORED") for name in ("key", "value")),
            reads("query_bias", f32, ("HEADS * SIZE",), when="QUERY_BIASED"),
            reads("key_bias", f32, ("KV_HEADS * SIZE",), when="KEY_BIASED"),
            reads("value_bias", f32, ("KV_HEADS * SIZE",), when="VALUE_BIASED"),
            reads("turns", f32, ("capacity", "SIZE"), when="ROTARY"),
            reads("query_norm", f32, ("SIZE",), when="HEAD_NORMS"),
            reads("key_norm", f32, ("SIZE",), when="HEAD_NORMS"),
            writes("queries", f32, ("capacity", "HEADS * SIZE"), tolerance=tolerance),
            updates("pool", "KV", _POOL_SHAPE, tolerance=stored),
        ),
        {"layer": int},
    )


def _combine(tolerance: Tolerance) -> Contract:
    return Contract(
        "combine",
        (
            COUNT,
            reads("slot_of_choice", i32, ("capacity", "USED")),
            reads("shares", f32, ("capacity", "USED")),
            reads("outputs", f32, ("capacity * USED", "WIDTH")),
            updates("out", f32, ("capacity", "WIDTH"), tolerance=tolerance),
        ),
    )


# These three are indexed by whether any of their weights are quantised.
PRODUCT = _product(FLOAT_SUMS), _product(ROUNDED_INPUTS)
PROJECT_QKV = _project_qkv(FLOAT_SUMS), _project_qkv(ROUNDED_INPUTS)
COMBINE = _combine(FLOAT_SUMS), _combine(ROUNDED_INPUTS)

LOOKUP = Contract(
    "lookup",
    (
        COUNT,
        reads("tokens", i32, ("capacity",)),
        POSITIONS,
        _packed("table"),
        _packed("position_table", when="POSITIONS"),
        writes("out", f32, ("capacity", "COLUMNS"), tolerance=Tolerance(of_peak=2e-7)),
    ),
)

TURNS = Contract(
    "turns",
    (
        COUNT,
        POSITIONS,
        reads("frequencies", np.float64, ("pairs",)),
        writes("out", f32, ("capacity", "size"), tolerance=Tolerance(of_peak=1e-7)),
    ),
    {"magnitude": float},
)

BLEND = Contract(
    "blend",
    (
        COUNT,
        reads("x", f32, ("capacity", "WIDTH")),
        reads("norm_weight", f32, ("RUN",), when="NORMED"),
        reads("gate", f32, ("capacity", "GATE_WIDTH"), when="GATE_WIDTH"),
        reads("residual", f32, ("capacity", "WIDTH"), when="ADDED"),
        reads("factor", f32, (1,), when="FACTORED"),
        writes("out", f32, ("capacity", "WIDTH"), tolerance=Tolerance(of_peak=1e-6)),
    ),
    {"gate_first": int, "epsilon": float, "scale": float},
)

DELTA_RULE = Contract(
    "delta_rule",
    (
        *BATCH,
        reads("x", f32, ("capacity", "CHANNELS")),
        reads("steps", f32, ("capacity", "VALUE_HEADS")),
        reads("strengths", f32, ("capacity", "VALUE_HEADS")),
        reads("filters", f32, ("TAPS", "CHANNELS")),
        reads("step_biases", f32, ("VALUE_HEADS",)),
        reads("rates", f32, ("VALUE_HEADS",)),
        scratch("convolved", f32, ("capacity", "CHANNELS")),
        updates("states", f32, ("state_rows", "state_width")),
        writes("out", f32, ("capacity", "VALUE_HEADS * VALUE_SIZE"), tolerance=FLOAT_SUMS),
    ),
    {"first": int},
)

ATTEND = Contract(
    "attend",
    (
        *BATCH,
        _PAGE_TABLE,
        reads("queries", f32, ("capacity", "HEADS * SIZE")),
        reads("pool", "KV", _POOL_SHAPE),
        reads("sinks", f32, ("HEADS",), when="SINKS"),
        scratch(
            "partials",
            f32,
            ("split_tokens", "HEADS", "ceil_div(table_width * PAGE, SEGMENT)", "SIZE + 2"),
        ),
        writes("out", f32, ("capacity", "HEADS * SIZE"), tolerance=FLOAT_SUMS),
    ),
    {"layer": int},
)

ROUTE = Contract(
    "route",
    (
        COUNT,
        reads("scores", f32, ("capacity", "EXPERTS")),
        reads("expert_scales", f32, ("EXPERTS",), when="SCALED"),
        writes("shares", f32, ("capacity", "USED"), tolerance=FLOAT_SUMS),
        writes("slot_of_choice", i32, ("capacity", "USED")),
        writes("token_of_slot", i32, ("capacity * USED",)),
        writes("slot_count", i32, (1,)),
        writes("blocks", TOKEN_BLOCK, ("EXPERTS + capacity * USED // TOKEN_BLOCK",)),
        writes("block_count", i32, (1,)),
    ),
)

SAMPLE = Contract(
    "sample",
    (
        COUNT,
        reads("logits", f32, ("capacity", "VOCABULARY")),
        reads("settings", SAMPLING, ("capacity",)),
        reads("adjustments", ADJUSTMENT, ("adjustment_capacity",)),
        reads("masks", u32, ("capacity", "ceil_div(VOCABULARY, 32)")),
        scratch("workspace", f32, ("threads", 3, "round_up(VOCABULARY, 64)")),
        writes("tokens", i32, ("capacity",)),
    ),
)

RANDOMISE = Contract("randomise", RANDOMISE_OPERANDS, {"seed": int})
