from pathlib import Path

import numpy as np

from fucina.device import Contract, Kernel, Tolerance, reads, scratch, updates, writes


def _probe(number, name, *operands, **scalars):
    source = Path(__file__).with_name("probes.c")
    return Kernel(Contract(name, operands, scalars), source, {"PROBE": number, "MAX_LANES": 16})


ROTATE = _probe(
    0, "rotate", updates("values", np.int32, ("n",)), scratch("spare", np.int32, ("n",)), rounds=int
)
CONVERT = _probe(
    1,
    "convert",
    reads("halves", np.float16, ("n",)),
    reads("floats", np.float32, ("n",)),
    writes("widened", np.float32, ("n",)),
    writes("narrowed", np.float16, ("n",)),
    writes("exponentials", np.float32, ("n",)),
)
TWICE = _probe(
    2,
    "twice",
    reads("x", np.float32, ("n",)),
    writes("y", np.float32, ("n",), tolerance=Tolerance(relative=1e-6)),
    fault=int,
)
