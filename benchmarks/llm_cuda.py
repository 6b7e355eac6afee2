"""fucina on a GPU, on well-known shapes with random weights, beside llama.cpp's H100 figures.

    .venv/bin/python benchmarks/llm_cuda.py
    .venv/bin/python benchmarks/llm_cuda.py --shape 8b --quant Q4_K_M --deterministic

fucina is timed as `fucina bench` times it: through `generate`, sampling included. llama.cpp is not
run. Its figures are those of its own benchmark, which leaves sampling out, on an H100 80GB HBM3
(the build in llama-cpp-python 0.3.38, flash attention, F16 keys and values, micro-batch 2,048), so
they are shown only on that GPU, and only some cases have one.

After a model's cases comes the memory that it then holds, apart from CUDA's context.
"""

import argparse
from dataclasses import dataclass, replace
from itertools import groupby

from fucina.device import open_device
from fucina.llm.bench.measure import Workload, measure
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import SHAPES, Shape
from fucina.llm.runtime.memory import Limits, MemoryPlan
from fucina.llm.runtime.split import offload_for
from fucina.sizes import format_bytes

PEER_HARDWARE = "NVIDIA H100 80GB HBM3"
DECODE = 128

_ATTENTION, _EXPERTS = ("q", "k", "v", "output"), ("gate_inp", "gate_exps", "up_exps", "down_exps")
ALL_SHAPES = SHAPES | {
    "gpt-oss-20b": Shape(
        *("gpt-oss-20b", 24, 2880, (64, 8, 64), 2880, 201088),
        experts=(32, 4),
        architecture="gpt-oss",
        settings={"attention.sliding_window": 128},
        biased=(*(f"attn_{name}" for name in _ATTENTION), *(f"ffn_{name}" for name in _EXPERTS)),
    ),
    "qwen3.5-35b-a3b": Shape(
        *("Qwen3.5-35B-A3B", 40, 2048, (16, 2, 256), 512, 248320),
        experts=(256, 8),
        architecture="qwen35moe",
        settings={
            "expert_shared_feed_forward_length": 512,
            "rope.dimension_count": 64,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 32,
            "ssm.state_size": 128,
            "ssm.inner_size": 4096,
            "ssm.conv_kernel": 4,
        },
    ),
    "gemma4": Shape(
        *("Gemma 4, in transformers' default sizes", 30, 2304, (8, 4, 512), 9216, 262144),
        tied=True,
        architecture="gemma4",
        settings={
            "attention.key_length_swa": 256,
            "attention.sliding_window": 512,
            "embedding_length_per_layer_input": 256,
            "final_logit_softcapping": 30.0,
        },
    ),
}


@dataclass(frozen=True)
class Case:
    shape: str
    quant: str
    label: str
    peer: int | None = None
    prompt: int = 0
    depth: int = 0
    batch: int = 1
    gpu_memory: str | None = None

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
    Case("30b-a3b", "Q4_K_M", "decoding in 8 GB", gpu_memory="8G"),
    Case("30b-a3b", "Q4_K_M", "prompt of 512 in 8 GB", prompt=512, gpu_memory="8G"),
    *(
        case
        for subject in (
            *(("8b", quant) for quant in ("Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "IQ2_XXS")),
            ("gpt-oss-20b", "MXFP4_MOE"),
            ("qwen3.5-35b-a3b", "Q4_K_M"),
            ("gemma4", "Q4_K_M"),
        )
        for case in (Case(*subject, "decoding"), Case(*subject, "prompt of 4,096", prompt=4096))
    ),
)
LIMITS = {"context": 8448, "sequences": 64, "contexts": 3}
"""Enough pages for the deepest case, and for the widest."""


def memory_line(plan: MemoryPlan, held: int) -> str:
    return (
        f"  holds {format_bytes(held)}; planned: {format_bytes(plan.weight_bytes)} of weights, "
        f"{format_bytes(plan.kv_bytes + plan.state_bytes)} of keys, values and state, "
        f"{format_bytes(plan.scratch_bytes)} of scratch"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=ALL_SHAPES)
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
        free = device.free_bytes()
        print(f"{device.name}, random weights, {options.kv} keys and values{mode}; tokens/s")
        for (shape, quant, size), group in groupby(
            cases, lambda c: (c.shape, c.quant, c.gpu_memory)
        ):
            own = (
                replace(limits, contexts=1, offload=offload_for("cuda", size, None))
                if size
                else limits
            )
            engine = random_engine(ALL_SHAPES[shape], quant, device, own, options.deterministic)
            for case in group:
                (speed,) = measure(engine, {}, case.workload(options.repeats)).values()
                rate = speed.tokens_per_second
                line = f"{f'{shape} {quant}, {case.label}':44}{rate:8,.0f}"
                if case.peer and device.name == PEER_HARDWARE:
                    line += f"   llama.cpp {case.peer:6,}   {rate / case.peer:.2f}×"
                print(line, flush=True)
            print(memory_line(engine.plan, free - device.free_bytes()), flush=True)
            del engine  # Its memory is free before the next takes any.


if __name__ == "__main__":
    main()
