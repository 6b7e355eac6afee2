"""fucina beside llama.cpp on the CPU: the same GGUF files, threads and tokens, in one run.

    .venv/bin/pip install llama-cpp-python    # builds llama.cpp for this processor
    .venv/bin/python benchmarks/llm_cpu.py
    .venv/bin/python benchmarks/llm_cpu.py --depth 4096 --quants Q4_0

The files are quantised by llama.cpp from fucina's F16 artifacts. llama.cpp is timed on bare
`llama_decode` calls, with flash attention on and off, and gets its better figure. fucina is timed
through `generate`, sampling included. The engines take turns, and each figure is a median.
"""

import argparse
import ctypes
import json
import random
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import llama_cpp

import fucina
from fucina.device import open_device
from fucina.device.host import processor_name, usable_cores
from fucina.llm.gguf import read_gguf
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import Sampler, Sampling
from fucina.storage import atomic_path, cache_dir

MODELS = {
    "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smol1700": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
QUANTS = ("Q8_0", "Q4_0", "Q4_K_M")
PROMPT, DECODE = 256, 48
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "seed": 0}


class Peer:
    """One context of llama.cpp, holding `history`."""

    def __init__(self, path: Path, threads: int, flash: bool, history: list[int]) -> None:
        self.llama = llama_cpp.Llama(
            str(path),
            n_ctx=len(history) + 512,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )
        self.memory = llama_cpp.llama_get_memory(self.llama.ctx)
        self.depth = len(history)
        for first in range(0, len(history), 512):
            self._evaluate(history[first : first + 512])

    def prompt(self, tokens: list[int]) -> float:
        return self._rate([tokens])

    def decode(self, tokens: list[int]) -> float:
        return self._rate([[token] for token in tokens])

    def close(self) -> None:
        self.llama.close()

    def _rate(self, steps: list[list[int]]) -> float:
        start = time.perf_counter()
        for step in steps:
            self._evaluate(step)
        seconds = time.perf_counter() - start
        llama_cpp.llama_memory_seq_rm(self.memory, 0, self.depth, -1)
        return sum(map(len, steps)) / seconds

    def _evaluate(self, tokens: list[int]) -> None:
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self.llama.ctx, llama_cpp.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama_decode failed")


class Ours:
    def __init__(self, path: Path, threads: int) -> None:
        self.model = fucina.load(path, "cpu", threads=threads, context=512)

    def prompt(self, tokens: list[int]) -> float:
        start = time.perf_counter()
        self.model.generate(tokens, max_tokens=1, **SAMPLING)
        return len(tokens) / (time.perf_counter() - start)

    def decode(self, tokens: list[int]) -> float:
        start = time.perf_counter()
        self.model.generate(tokens[:1], max_tokens=len(tokens), ignore_eos=True, **SAMPLING)
        return len(tokens) / (time.perf_counter() - start)

    def close(self) -> None:
        self.model.close()


class OursAtDepth:
    """The engine under `generate`, which can keep `history` from one repeat to the next."""

    def __init__(self, path: Path, threads: int, history: list[int]) -> None:
        limits = Limits(context=len(history) + 512)
        self.engine = start_engine(read_gguf(path), open_device("cpu", threads), limits)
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
    """Tokens a second, for the tests `prompt` and `decode`."""

    file: str
    fucina: dict[str, float]
    llama_cpp: dict[str, float]

    def ratio(self, test: str) -> float:
        return self.fucina[test] / self.llama_cpp[test]


def model_file(folder: Path, model: str, quant: str) -> Path:
    path, source = folder / f"{model}-{quant}.gguf", folder / f"{model}-F16.gguf"
    if not path.exists() and not source.exists():
        fucina.compile(MODELS[model], source, quant="F16")
    if not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
        with atomic_path(path) as draft:
            if llama_cpp.llama_model_quantize(bytes(source), bytes(draft), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not quantise {source}")
    return path


def compare(path: Path, threads: int, depth: int, repeats: int) -> Row:
    rng = random.Random(0)
    history, prompt, decode = (rng.choices(range(100, 49000), k=n) for n in (depth, PROMPT, DECODE))
    ours = OursAtDepth(path, threads, history) if depth else Ours(path, threads)
    engines = [ours, *(Peer(path, threads, flash, history) for flash in (True, False))]
    rates: list[dict[str, list[float]]] = [{"prompt": [], "decode": []} for _ in engines]
    for engine in engines:
        engine.prompt(prompt[:80])
        engine.decode(decode[:4])
    for _ in range(repeats):
        for engine, rate in zip(engines, rates, strict=True):
            time.sleep(0.1)  # The last engine's threads stop spinning.
            rate["prompt"].append(engine.prompt(prompt))
            rate["decode"].append(engine.decode(decode))
    for engine in engines:
        engine.close()
    own, *peers = ({test: statistics.median(each) for test, each in r.items()} for r in rates)
    return Row(path.stem, own, {test: max(peer[test] for peer in peers) for test in own})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--quants", nargs="+", default=QUANTS)
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the context")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=cache_dir("benchmarks"))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()

    setting = (
        f"{processor_name()}, {args.threads} threads, llama-cpp-python {llama_cpp.__version__}; "
        f"prompt of {PROMPT} and decoding of {DECODE} at depth {args.depth}, in tokens/s"
    )
    print(f"{setting}\n\n| File | Prompt | llama.cpp | Ratio | Decoding | llama.cpp | Ratio |")
    print("|---" * 7 + "|")
    rows = []
    for model in args.models:
        for quant in args.quants:
            path = model_file(args.folder, model, quant)
            rows.append(row := compare(path, args.threads, args.depth, args.repeats))
            cells = (
                f"{row.fucina[test]:,.1f} | {row.llama_cpp[test]:,.1f} | {row.ratio(test):.2f}"
                for test in row.fucina
            )
            print(f"| {row.file} | {' | '.join(cells)} |", flush=True)
    means = [statistics.geometric_mean(r.ratio(test) for r in rows) for test in rows[0].fucina]
    print(f"| Geometric mean | | | {means[0]:.2f} | | | {means[1]:.2f} |")
    if args.json:
        args.json.write_text(json.dumps({"setting": setting, "rows": [asdict(r) for r in rows]}))


if __name__ == "__main__":
    main()
