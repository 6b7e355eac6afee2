"""fucina beside llama.cpp on the CPU: the same GGUF files, threads and tokens, in one run.

    .venv/bin/pip install llama-cpp-python    # builds llama.cpp for this processor
    .venv/bin/python benchmarks/llm_cpu.py
    .venv/bin/python benchmarks/llm_cpu.py --depth 4096 --quants Q4_0
    .venv/bin/python benchmarks/llm_cpu.py --models random --quants Q2_K IQ2_XXS --avx2

The files are quantised by llama.cpp from fucina's F16 artifacts; those of the model `random` hold
random blocks, with every matrix in the one format. llama.cpp is timed on bare
`llama_decode` calls, with flash attention on and off, and gets its better figure. fucina is timed
through `generate` and `generate_batch`, sampling included. The engines take turns, and each figure
is a median.
"""

import argparse
import ctypes
import json
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import llama_cpp
import llama_cpp._logger
import numpy as np

import fucina
from fucina.device.buffer import Array
from fucina.device.cpu import CCompiler, CpuDevice
from fucina.device.host import processor_name, usable_cores
from fucina.llm.bench import random_weights
from fucina.llm.bench.shapes import SHAPES
from fucina.llm.families import trace_graph
from fucina.llm.gguf import TensorInfo, lay_out, read_gguf, write_gguf
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.model import Model
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.runtime.sampling import Sampler, Sampling
from fucina.storage import atomic_path, cache_dir

MODELS = {
    "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smol1700": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
RANDOM = replace(SHAPES["1.7b"], layers=8)
QUANTS = ("Q8_0", "Q4_0", "Q4_K_M")
PROMPT, DECODE, BATCH, BATCH_STEPS = 256, 48, 8, 12
TESTS = {"prompt": "Prompt", "decode": "Decoding", "batch": f"{BATCH} sequences"}
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "seed": 0}


class Peer:
    """Two contexts of llama.cpp: one that holds `history`, and one for several sequences."""

    def __init__(self, model: object, threads: int, flash: bool, history: list[int]) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.n_ctx = int(flash), len(history) + 512
        self.single = llama_cpp.llama_init_from_model(model, settings)
        settings.n_seq_max, settings.n_ctx = BATCH, BATCH * 256
        self.several = llama_cpp.llama_init_from_model(model, settings)
        self.depth = len(history)
        for first in range(0, len(history), 512):
            self._evaluate(history[first : first + 512])

    def prompt(self, tokens: list[int]) -> float:
        return self._rate([tokens])

    def decode(self, tokens: list[int]) -> float:
        return self._rate([[token] for token in tokens])

    def batch(self, tokens: list[int]) -> float:
        step = llama_cpp.llama_batch_init(BATCH, 0, 1)
        step.n_tokens = BATCH
        start = time.perf_counter()
        for position in range(len(tokens) // BATCH):
            for row in range(BATCH):
                step.token[row], step.pos[row] = tokens[position * BATCH + row], position
                step.n_seq_id[row], step.seq_id[row][0], step.logits[row] = 1, row, True
            if llama_cpp.llama_decode(self.several, step):
                raise RuntimeError("llama_decode failed")
        seconds = time.perf_counter() - start
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.several), False)
        llama_cpp.llama_batch_free(step)
        return len(tokens) / seconds

    def close(self) -> None:
        llama_cpp.llama_free(self.single)
        llama_cpp.llama_free(self.several)

    def _rate(self, steps: list[list[int]]) -> float:
        start = time.perf_counter()
        for step in steps:
            self._evaluate(step)
        seconds = time.perf_counter() - start
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.single), 0, self.depth, -1)
        return sum(map(len, steps)) / seconds

    def _evaluate(self, tokens: list[int]) -> None:
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self.single, llama_cpp.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama_decode failed")


class Ours:
    def __init__(self, path: Path, device: CpuDevice) -> None:
        file = read_gguf(path)
        engine = start_engine(file, device, Limits(context=512, contexts=2))
        self.model = Model(Runtime(engine, file.metadata))

    def prompt(self, tokens: list[int]) -> float:
        start = time.perf_counter()
        if self.model.generate(tokens, max_tokens=1, **SAMPLING).cached_tokens > 1:
            raise RuntimeError("the prompt came from the prefix cache")
        return len(tokens) / (time.perf_counter() - start)

    def decode(self, tokens: list[int]) -> float:
        start = time.perf_counter()
        self.model.generate(tokens[:1], max_tokens=len(tokens), ignore_eos=True, **SAMPLING)
        return len(tokens) / (time.perf_counter() - start)

    def batch(self, tokens: list[int]) -> float:
        prompts, steps = [[token] for token in tokens[:BATCH]], len(tokens) // BATCH
        start = time.perf_counter()
        self.model.generate_batch(prompts, max_tokens=steps, ignore_eos=True, **SAMPLING)
        return len(tokens) / (time.perf_counter() - start)

    def close(self) -> None:
        self.model.close()


class OursAtDepth:
    """The engine under `generate`, which can keep `history` from one repeat to the next."""

    def __init__(self, path: Path, device: CpuDevice, history: list[int]) -> None:
        limits = Limits(context=len(history) + 512)
        self.engine = start_engine(read_gguf(path), device, limits)
        self.sequence = self.engine.pages.open()
        for first in range(0, len(history), self.engine.max_tokens):
            self.engine.step(
                [Chunk(self.sequence, history[first : first + self.engine.max_tokens])]
            )

    def prompt(self, tokens: list[int]) -> float:
        return self._rate([tokens])

    def decode(self, tokens: list[int]) -> float:
        return self._rate([[token] for token in tokens])

    def close(self) -> None:
        self.engine.device.close()

    def _rate(self, steps: list[list[int]]) -> float:
        depth, sampler = self.sequence.length, Sampler(Sampling(**SAMPLING), ())
        start = time.perf_counter()
        for step in steps:
            self.engine.step([Chunk(self.sequence, step, [sampler.draw()])])
        seconds = time.perf_counter() - start
        self.engine.pages.rewind(self.sequence, depth)
        return sum(map(len, steps)) / seconds


@dataclass(frozen=True)
class Row:
    """Tokens a second, for each test."""

    file: str
    fucina: dict[str, float]
    llama_cpp: dict[str, float]

    def ratio(self, test: str) -> float:
        return self.fucina[test] / self.llama_cpp[test]


def write_random(path: Path, quant: str) -> None:
    rng, metadata = np.random.default_rng(0), RANDOM.metadata()
    graph = trace_graph(metadata, ())
    formats = random_weights.choose_formats(graph, quant, RANDOM)

    def contents(tensor: TensorInfo) -> Iterator[Array]:
        if len(tensor.shape) == 1:
            yield np.ones(tensor.shape, np.float32)
            return
        low, high = random_weights.byte_bounds(tensor.format, tensor.shape[-1])
        for _ in range(tensor.rows // len(low)):
            yield low ^ rng.integers(0, 256, low.shape, np.uint8) & (low ^ high)

    tensors = lay_out((name, shape, formats[name]) for name, shape in graph.weights.items())
    write_gguf(path, metadata | {"tokenizer.ggml.model": "none"}, tensors, contents)


def model_file(folder: Path, model: str, quant: str) -> Path:
    path, source = folder / f"{model}-{quant}.gguf", folder / f"{model}-F16.gguf"
    if not path.exists() and model == "random":
        write_random(path, quant)
    if not path.exists() and not source.exists():
        fucina.compile(MODELS[model], source, quant="F16")
    if not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
        with atomic_path(path) as draft:
            if llama_cpp.llama_model_quantize(bytes(source), bytes(draft), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not quantise {source}")
    return path


def compare(path: Path, tests: Sequence[str], args: argparse.Namespace) -> list[Row]:
    """Return a row for this processor's kernels, and one for AVX2 if that is asked for."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(100, 49000), k=count)  # Never the same twice, so never cached.

    history = tokens(args.depth)
    targets = {"": CCompiler()} | ({", AVX2": CCompiler(avx512=False)} if args.avx2 else {})
    devices = [CpuDevice(args.threads, compiler) for compiler in targets.values()]
    ours = [OursAtDepth(path, each, history) if history else Ours(path, each) for each in devices]
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    engines = [*ours, *(Peer(model, args.threads, flash, history) for flash in (True, False))]
    rates: list[dict[str, list[float]]] = [{test: [] for test in tests} for _ in engines]
    sizes = {"prompt": PROMPT, "decode": DECODE, "batch": BATCH * BATCH_STEPS}
    warming = {"prompt": 80, "decode": 4, "batch": BATCH}
    for test in tests:
        for engine in engines:
            getattr(engine, test)(tokens(warming[test]))
        for _ in range(args.repeats):
            work = tokens(sizes[test])
            for engine, rate in zip(engines, rates, strict=True):
                time.sleep(0.05)  # The last engine's threads stop spinning.
                rate[test].append(getattr(engine, test)(work))
    for engine in engines:
        engine.close()
    llama_cpp.llama_model_free(model)
    *own, flash, plain = ({test: statistics.median(r[test]) for test in tests} for r in rates)
    peer = {test: max(flash[test], plain[test]) for test in tests}
    return [Row(path.stem + name, rate, peer) for name, rate in zip(targets, own, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "random"], default=list(MODELS))
    parser.add_argument("--quants", nargs="+", default=QUANTS)
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=list(TESTS))
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the context")
    parser.add_argument("--avx2", action="store_true", help="also time fucina without AVX-512")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=cache_dir("benchmarks"))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    tests = [test for test in args.tests if not (args.depth and test == "batch")]
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()

    setting = (
        f"{processor_name()}, {CCompiler().instruction_set}, {args.threads} threads, "
        f"llama-cpp-python {llama_cpp.__version__}; prompt of {PROMPT}, decoding of {DECODE} and "
        f"{BATCH_STEPS} steps of {BATCH} sequences, at depth {args.depth}, in tokens/s"
    )
    print(f"{setting}\n\n| File |", *(f"{TESTS[test]} | llama.cpp | Ratio |" for test in tests))
    print("|---|" + "---:|" * 3 * len(tests))
    by_file = []
    for model in args.models:
        for quant in args.quants:
            by_file.append(compare(model_file(args.folder, model, quant), tests, args))
            for row in by_file[-1]:
                cells = (
                    f"{row.fucina[test]:,.1f} | {row.llama_cpp[test]:,.1f} | {row.ratio(test):.2f}"
                    for test in tests
                )
                print(f"| {row.file} | {' | '.join(cells)} |", flush=True)
    for name, rows in zip(("", ", AVX2"), zip(*by_file, strict=True), strict=False):
        means = (statistics.geometric_mean(row.ratio(test) for row in rows) for test in tests)
        print(f"| Geometric mean{name} |", *(f"| | {mean:.2f} |" for mean in means))
    if args.json:
        figures = [asdict(row) for rows in by_file for row in rows]
        args.json.write_text(json.dumps({"setting": setting, "rows": figures}))


if __name__ == "__main__":
    main()
