"""Times `fucina compile` from a checkpoint beside llama.cpp's quantiser from an F16 file.

Each runs in a process of its own, in turn, with the same threads. fucina's time is the whole
command's. llama.cpp's is that of its quantising call alone, in llama-cpp-python's native build.

    python benchmarks/llm_quantise.py ibm-granite/granite-3.1-1b-a400m-instruct granite-F16.gguf
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from children import wait_for_peak_bytes

PEER = """
import os, sys, time, llama_cpp
source, output, quant, threads = sys.argv[1:]
options = llama_cpp.llama_model_quantize_default_params()
options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}"), int(threads)
start = time.perf_counter()
assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(output), options) == 0
print(time.perf_counter() - start)
"""


def run(*command):
    """Return a command's output, its seconds, and its peak resident megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        peak = wait_for_peak_bytes(process)
    return output, time.perf_counter() - start, round(peak / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("f16", help="The same model, compiled with --quant F16.")
    parser.add_argument("--quant", default="Q4_K_M")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="Leave both results in this folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        ours, theirs = folder / "fucina.gguf", folder / "llama.cpp.gguf"
        flags = ["-o", ours, "--quant", options.quant, "--threads", options.threads]
        for _ in range(options.rounds):
            _, seconds, peak = run(
                sys.executable, "-m", "fucina", "compile", options.checkpoint, *flags
            )
            arguments = options.f16, theirs, options.quant, options.threads
            printed, _, peer_peak = run(sys.executable, "-c", PEER, *arguments)
            result = {
                "seconds": {"fucina": round(seconds, 2), "llama.cpp": round(float(printed), 2)},
                "speedup": round(float(printed) / seconds, 2),
                "peak_mb": {"fucina": peak, "llama.cpp": peer_peak},
                "bytes": {"fucina": ours.stat().st_size, "llama.cpp": theirs.stat().st_size},
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
