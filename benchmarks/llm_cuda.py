"""fucina on a GPU, on well-known shapes with random weights, beside llama.cpp's H100 figures.

    .venv/bin/python benchmarks/llm_cuda.py
    .venv/bin/python benchmarks/llm_cuda.py --shape 8b --quant Q4_K_M --deterministic

fucina is timed as `fucina bench` times it: through `generate`, sampling included. llama.cpp is not
run. Its figures are those of its own benchmark, which leaves sampling out, on an H100 80GB HBM3
(the build in llama-cpp-python 0.3.38, flash attention, F16 keys and values, micro-batch 2,048), so
they are shown only on that GPU.
"""

import argparse
from dataclasses import dataclass
from itertools import groupby

from fucina.device import open_device
from fucina.llm.bench.measure import Workload, measure
from fucina.llm.bench.shapes import SHAPES, random_engine
from fucina.llm.runtime.memory import Limits

PEER_HARDWARE = "NVIDIA H100 80GB HBM3"
DECODE = 128


@dataclass(frozen=True)
class Case:
    shape: str
    quant: str
    label: str
    peer: int
    prompt: int = 0
    depth: int = 0
    batch: int = 1

    def workload(self, repeats: int) -> Workload:
        return Workload(self.prompt, 0 if self.prompt else DECODE, self.depth, self.batch, repeats)


CASES = (
    Case("8b", "Q4_K_M", "decoding", 266),
    Case("8b", "Q4_K_M", "decoding at depth 8,192", 230, depth=8192),
    Case("8b", "Q4_K_M", "8 sequences", 1881, depth=128, batch=8),
    Case("8b", "Q4_K_M", "64 sequences", 4320, depth=128, batch=64),
    Case("8b", "Q4_K_M", "prompt of 4,096", 10514, prompt=4096),
    Case("8b", "Q8_0", "decoding", 227),
    Case("8b", "F16", "decoding", 170),
    Case("1.7b", "Q4_K_M", "decoding", 644),
    Case("30b-a3b", "Q4_K_M", "decoding", 295),
    Case("30b-a3b", "Q4_K_M", "prompt of 4,096", 14066, prompt=4096),
)
LIMITS = {"context": 8448, "sequences": 64, "contexts": 3}
"""Enough pages for the deepest case, and for the widest."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--quant", choices=sorted({case.quant for case in CASES}))
    parser.add_argument("--kv", default="f16", choices=["f16", "q8_0"])
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cases = [
        case
        for case in CASES
        if options.shape in (None, case.shape) and options.quant in (None, case.quant)
    ]
    limits = Limits(kv=options.kv, **LIMITS)

    with open_device("cuda") as device:
        mode = ", deterministic" * options.deterministic
        print(f"{device.name}, random weights, {options.kv} keys and values{mode}; tokens/s")
        for (shape, quant), group in groupby(cases, lambda case: (case.shape, case.quant)):
            engine = random_engine(SHAPES[shape], quant, device, limits, options.deterministic)
            for case in group:
                (speed,) = measure(engine, {}, case.workload(options.repeats)).values()
                rate = speed.tokens_per_second
                line = f"{f'{shape} {quant}, {case.label}':38}{rate:8,.0f}"
                if device.name == PEER_HARDWARE:
                    line += f"   llama.cpp {case.peer:6,}   {rate / case.peer:.2f}×"
                print(line, flush=True)
            del engine  # Its memory is free before the next takes any.


if __name__ == "__main__":
    main()
