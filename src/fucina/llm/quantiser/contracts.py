"""The contracts of the quantiser's kernels. `reference.py` defines their values."""

import numpy as np

from fucina.device import Contract, Tolerance, reads, record_type, scratch, updates, writes

STRIP = 32
"""The rows that a thread quantises together. Square matrices' sizes are multiples of it too."""

SPAN = record_type("Span", matrix=np.int32, first=np.int32, count=np.int32)

GRAM = Contract(
    "gram",
    (
        reads("inputs", np.float32, ("rows", "columns")),
        reads("factors", np.float32, ("rows",)),
        reads("spans", SPAN, ("span_count",)),
        scratch("strips", np.float32, ("columns", "DEPTH")),
        # Only the upper triangle is complete.
        updates(
            "matrices",
            np.float32,
            ("count", "columns", "columns"),
            tolerance=Tolerance(of_peak=2e-6),
        ),
    ),
)

FACTOR = Contract(
    "factor",
    (
        reads("matrix", np.float32, ("columns", "columns")),  # Above its diagonal.
        reads("diagonal", np.float32, ("columns",)),
        reads("order", np.int32, ("columns",)),
        scratch("strips", np.float32, ("columns", "DEPTH")),
        writes("result", np.float32, ("columns", "columns"), tolerance=Tolerance(1e-4, 1e-4)),
    ),
)

_BLOCKS, _GROUPS = ("rows", "columns // BLOCK"), ("rows", "columns // GROUP")

QUANTISE = Contract(
    "quantise",
    (
        reads("weights", np.float32, ("rows", "columns")),
        # The column at each place. A group's columns stay together; the next two go by place.
        reads("order", np.int32, ("columns",)),
        reads("importance", np.float32, ("columns",)),
        reads("triangle", np.float32, ("columns", "columns"), when="FEEDBACK"),
        reads("trials", np.float32, ("trial_count", 2)),
        reads("probes", np.float32, ("probe_count", 2)),
        scratch("workspace", np.float32, ("threads", 2, "columns", STRIP), alignment=64),
        writes("codes", np.uint8, ("rows", "columns")),
        writes("scales", np.float16, _BLOCKS),
        writes("minimums", np.float16, _BLOCKS, when="OFFSET"),
        writes("group_scales", np.int8, _GROUPS, when="NESTED"),
        writes("group_minimums", np.int8, _GROUPS, when="NESTED and OFFSET"),
        writes("losses", np.float32, ("rows",), tolerance=Tolerance(relative=1e-3)),
    ),
    {"emphasis": float},
)
