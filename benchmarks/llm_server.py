"""The server under load: what HTTP costs, and how long tokens take when prompts arrive at random.

    .venv/bin/python benchmarks/llm_server.py throughput model.gguf --peer
    .venv/bin/python benchmarks/llm_server.py throughput --shape 8b --clients 64 --device cuda
    .venv/bin/python benchmarks/llm_server.py throughput --stand-in 13000 --clients 64
    .venv/bin/python benchmarks/llm_server.py latency --shape 8b --device cuda --rate 0.5

`throughput` times decoding alone. Each engine first reads the prompts, untimed; then all clients
ask at once, and the clock runs until the last has its whole reply. The in-process figure is the
same runtime with no server. llama.cpp gets bare `llama_decode` calls, with no sampling and no
server, and the better of flash attention on and off. Engines take turns; figures are medians.

`--stand-in` finds the server's own ceiling: a tiny model runs as a GPU would, with each step's
result held back for as long as the given tokens a second would take.

The clients are another process on the same machine, and every request is streamed.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from fucina.device import open_device
from fucina.device.host import processor_name, usable_cores
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import SHAPES, Shape
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.loading import LoadSettings, open_runtime
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.server.app import Server, listen
from fucina.llm.server.guards import Access
from fucina.llm.server.models import Models, Served
from fucina.llm.server.service import Service
from fucina.llm.text import keys

OPTIONS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
ROUTES = ("completions", "chat/completions", "responses", "messages")
SMALL = {
    "tiny": Shape("a tiny model", 1, 64, (1, 1, 64), 64, 512, tied=True),
    "small": Shape("a model of 4 layers", 4, 256, (4, 2, 64), 768, 4096, tied=True),
}


@dataclass(frozen=True)
class Timeline:
    """Seconds on one clock."""

    sent: float
    arrivals: list[float]
    """Of each read that held an event."""
    ended: float


def run_clients(port: int, route: str, requests: list[tuple[float, bytes]]) -> list[Timeline]:
    """Send each body after its delay, on a connection of its own, and read the whole stream."""

    async def client(delay: float, body: bytes) -> Timeline:
        await asyncio.sleep(delay)
        sent, arrivals, parts = time.perf_counter(), [], []
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        while part := await reader.read(2**16):
            parts.append(part)
            if b'"text":' in part:
                arrivals.append(time.perf_counter())
        ended, answer = time.perf_counter(), b"".join(parts)
        writer.close()
        if not answer.startswith(b"HTTP/1.1 200") or b'"error":{' in answer:
            raise RuntimeError(answer[-500:].decode())
        return Timeline(sent, arrivals, ended)

    async def everyone() -> list[Timeline]:
        return await asyncio.gather(*(client(*request) for request in requests))

    return asyncio.run(everyone())


class Rig:
    """A server in this process, and its clients in another."""

    def __init__(self, runtime: Runtime, port: int, clients: ProcessPoolExecutor) -> None:
        self.runtime, self._port, self._clients = runtime, port, clients
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        """Never the same twice, so never cached by chance."""
        return self._random.choices(range(256, min(self.runtime.vocabulary, 49000)), k=length)

    def ask(
        self, route: str, prompts: Sequence[list[int]], tokens: int, delays: Sequence[float] = ()
    ) -> list[Timeline]:
        bodies = []
        for prompt in prompts:
            # The other routes take no ids, so they get as many characters, each a token or less.
            text = [{"role": "user", "content": "".join(chr(97 + t % 26) for t in prompt)}]
            field = {"completions": "prompt", "responses": "input"}.get(route, "messages")
            body = {field: prompt if route == "completions" else text, "max_tokens": tokens}
            bodies.append(json.dumps(body | OPTIONS | {"stream": True}).encode())
        requests = list(zip(delays or [0.0] * len(bodies), bodies, strict=True))
        before = self.counts()["generated_tokens"]
        timelines = self._clients.submit(run_clients, self._port, route, requests).result()
        if (written := self.counts()["generated_tokens"] - before) != tokens * len(prompts):
            raise RuntimeError(f"the server wrote {written} tokens, not {tokens * len(prompts)}")
        return timelines

    def counts(self) -> dict[str, int]:
        return self.runtime.status()["counts"]

    def served_rate(self, route: str, prompts: Sequence[list[int]], tokens: int) -> float:
        self.ask(route, prompts, 1)
        with self._decoding_only(len(prompts)):
            timelines = self.ask(route, prompts, tokens)
        seconds = max(each.ended for each in timelines) - min(each.sent for each in timelines)
        return len(prompts) * tokens / seconds

    def own_rate(self, prompts: Sequence[list[int]], tokens: int) -> float:
        def finish(count: int) -> None:
            options: Any = OPTIONS | {"max_tokens": count}
            self.runtime.finish([self.runtime.reply(prompt, options) for prompt in prompts])

        finish(1)
        start = time.perf_counter()
        with self._decoding_only(len(prompts)):
            finish(tokens)
        return len(prompts) * tokens / (time.perf_counter() - start)

    @contextmanager
    def _decoding_only(self, replies: int) -> Iterator[None]:
        before = self.counts()["read_tokens"]
        yield
        if self.counts()["read_tokens"] - before > replies:
            raise RuntimeError("the cache did not keep all the prompts; try a longer --prompt")


class Peer:
    def __init__(self, args: argparse.Namespace, flash: bool) -> None:
        import llama_cpp
        import llama_cpp._logger

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        self._api, self.version = llama_cpp, llama_cpp.__version__
        model = llama_cpp.llama_model_load_from_file(
            bytes(Path(args.model)), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = args.threads
        settings.flash_attn_type, settings.n_seq_max = int(flash), args.clients
        settings.n_ctx = args.clients * 256 * math.ceil((args.prompt + args.tokens) / 256)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(max(args.prompt, args.clients), 0, 1)

    def rate(self, prompts: Sequence[list[int]], tokens: int) -> float:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        for sequence, prompt in enumerate(prompts):
            self._step([(sequence, place, token) for place, token in enumerate(prompt[:-1])], False)
        start, first = time.perf_counter(), len(prompts[0]) - 1
        for place in range(first, first + tokens):
            self._step([(n, place, p[place % len(p)]) for n, p in enumerate(prompts)], True)
        return len(prompts) * tokens / (time.perf_counter() - start)

    def _step(self, rows: list[tuple[int, int, int]], logits: bool) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, place, token) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, place, logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if self._api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")


def made_up_tokenizer(size: int) -> dict[str, Any]:
    """Return GGUF's keys for bytes, then words, so that every token of a random model has text."""
    tokens = [*sorted(ByteLevel.alphabet()), *(f"Ġw{n}" for n in range(size - 257)), "<|im_end|>"]
    return {
        keys.MODEL: keys.BYTE_LEVEL,
        keys.TOKENS: tokens,
        keys.MERGES: [],
        keys.CHAT_TEMPLATE: "{% for message in messages %}{{ message.content }}{% endfor %}",
    }


def pace(engine: Engine, seconds: float) -> None:
    """Have each step end `seconds` after the one before, and be waited for without the GIL."""
    submit, free_at = engine.submit, 0.0

    def paced(chunks: Any) -> Callable[[], list[int]]:
        nonlocal free_at
        drawn = submit(chunks)()
        free_at = ends = max(free_at, time.perf_counter()) + seconds

        def read() -> list[int]:
            time.sleep(max(0.0, ends - time.perf_counter()))
            return drawn

        return read

    engine.submit, engine.asynchronous = paced, True


def open_model(args: argparse.Namespace, context: int) -> Runtime:
    if args.model:
        settings = LoadSettings(args.device, args.quant, threads=args.threads, context=context)
        return open_runtime(args.model, settings)
    shape = (SHAPES | SMALL)["tiny" if args.stand_in else args.shape]
    device = open_device("cpu", 1) if args.stand_in else open_device(args.device, args.threads)
    limits = Limits(context, contexts=2 * args.clients if args.test == "throughput" else 1)
    quant = args.quant or ("Q4_K_M" if args.shape in SHAPES else "Q8_0")
    engine = random_engine(shape, quant, device, limits)
    if args.stand_in:
        pace(engine, args.clients / args.stand_in)
    runtime = Runtime(engine, made_up_tokenizer(shape.vocabulary))
    runtime.on_host &= not args.stand_in
    return runtime


@contextmanager
def serving(runtime: Runtime) -> Iterator[Rig]:
    service = Service(Models([Served("model", lambda memory, shared: runtime)]), {}, {})
    spawning = multiprocessing.get_context("spawn")
    with listen("127.0.0.1", 0) as listener, ProcessPoolExecutor(1, spawning) as clients:
        server = Server(service, Access(), listener)
        thread = threading.Thread(target=server.run_until_stopped)
        thread.start()
        try:
            while service.state != "ok" and thread.is_alive():
                time.sleep(0.05)
            yield Rig(runtime, listener.getsockname()[1], clients)
        finally:
            server.should_exit = True
            thread.join()


def throughput(rig: Rig, args: argparse.Namespace) -> dict[str, Any]:
    engines: dict[str, Callable[[Sequence[list[int]], int], float]] = {"in process": rig.own_rate}
    for route in args.routes:
        engines[f"/v1/{route}"] = lambda p, t, route=route: rig.served_rate(route, p, t)
    for flash in (True, False) if args.peer else ():
        peer = Peer(args, flash)
        engines[f"llama-cpp-python {peer.version}, flash attention {flash}"] = peer.rate
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for tokens in [4, *[args.tokens] * args.repeats]:  # The first round is not counted.
        for name, engine in engines.items():
            time.sleep(0.05)  # The last engine's threads stop spinning.
            rates[name].append(
                engine([rig.prompt(args.prompt) for _ in range(args.clients)], tokens)
            )
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    best_peer = max((rate for name, rate in medians.items() if "llama" in name), default=None)
    print(f"{args.clients} clients, {args.prompt} tokens in, {args.tokens} out\n")
    print(
        "| Engine | Tokens/s | Range | Of in process | Over llama.cpp |\n|---|---:|---:|---:|---:|"
    )
    for name, rate in medians.items():
        spread = f"{min(rates[name][1:]):,.0f}–{max(rates[name][1:]):,.0f}"
        ratio = f"{rate / best_peer:.2f}" if best_peer else ""
        print(f"| {name} | {rate:,.0f} | {spread} | {rate / medians['in process']:.0%} | {ratio} |")
    return {name: each[1:] for name, each in rates.items()}


def latency(rig: Rig, args: argparse.Namespace) -> dict[str, Any]:
    """Arrivals are a Poisson process, and the logarithm of a prompt's length is uniform."""
    chance = np.random.default_rng(0)
    lengths = chance.permutation(np.geomspace(args.shortest, args.longest, args.requests).round())
    delays = chance.exponential(1 / args.rate, args.requests).cumsum().tolist()
    rig.ask("completions", [rig.prompt(8)], 1)  # The clients' process starts.
    timelines = rig.ask("completions", [rig.prompt(int(n)) for n in lengths], args.tokens, delays)
    first = [each.arrivals[0] - each.sent for each in timelines]
    later = np.concatenate([np.diff(each.arrivals) for each in timelines])
    seconds = max(each.ended for each in timelines) - min(each.sent for each in timelines)
    print(
        f"{args.requests} requests at {args.rate:g} a second, {args.shortest:,} to "
        f"{args.longest:,} tokens in ({lengths.sum():,.0f} in all), {args.tokens} out; "
        f"{seconds:.0f} s\n\n| Time, ms | p50 | p99 | Samples |\n|---|---:|---:|---:|"
    )
    figures = {}
    for name, times in (("To the first token", first), ("Between tokens", later)):
        figures[name] = median, tail = (1000 * np.percentile(times, (50, 99))).tolist()
        print(f"| {name} | {median:,.1f} | {tail:,.1f} | {len(times):,} |")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("test", choices=("throughput", "latency"))
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?")
    source.add_argument("--shape", choices=[*SHAPES, *SMALL], help="random weights")
    source.add_argument("--stand-in", type=float, metavar="TOKENS_PER_SECOND")
    parser.add_argument("--quant")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    group = parser.add_argument_group("throughput")
    group.add_argument("--clients", type=int, default=8)
    group.add_argument("--prompt", type=int, default=256)
    group.add_argument("--repeats", type=int, default=3)
    group.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES[:1])
    group.add_argument("--peer", action="store_true", help="time llama.cpp on the same GGUF file")
    group = parser.add_argument_group("latency")
    group.add_argument("--requests", type=int, default=100)
    group.add_argument("--rate", type=float, default=0.5, help="requests a second")
    group.add_argument("--shortest", type=int, default=1000)
    group.add_argument("--longest", type=int, default=32000)
    args = parser.parse_args()
    if args.peer and not (args.model and Path(args.model).is_file()):
        parser.error("--peer needs a GGUF file")

    test = throughput if args.test == "throughput" else latency
    longest = args.longest if test is latency else args.prompt + 64  # A template adds some.
    with serving(open_model(args, longest + args.tokens + 1)) as rig:
        what = args.model or args.shape or f"a stand-in for {args.stand_in:,.0f} tokens/s"
        setting = f"{what} on {rig.runtime.status()['device']}; host: {processor_name()}"
        print(setting)
        figures = test(rig, args)
    if args.json:
        arguments = {name: str(value) for name, value in vars(args).items()}
        args.json.write_text(json.dumps({"setting": setting, "arguments": arguments, **figures}))


if __name__ == "__main__":
    main()
