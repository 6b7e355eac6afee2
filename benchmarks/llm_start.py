"""How long `fucina run` takes to start on the CPU, and how much memory it needs at its peak.

    .venv/bin/python benchmarks/llm_start.py [MODEL] [--quant Q8_0]

Each start is a new process, timed from its launch to the first byte of the reply, in a FUCINA_HOME
that is empty at first. The checkpoint should already be in Hugging Face's cache.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from children import wait_for_peak_bytes

QUESTION = "What is the capital of France?"
LONG_PROMPT = "The smith heats the iron and hammers it on the anvil. " * 70


def start(command: list[str], home: Path) -> tuple[float, float]:
    """Return the seconds to the first output, and the peak resident memory in MB."""
    environment = os.environ | {"FUCINA_HOME": str(home)}
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
        return seconds, wait_for_peak_bytes(process) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", default="Q8_0")
    args = parser.parse_args()

    def run(prompt: str) -> list[str]:
        options = ["--device", "cpu", "--quant", args.quant, "--max-tokens", "8"]
        return [sys.executable, "-m", "fucina", "run", args.model, prompt, *options]

    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        rows = {"First: artifact, deployment and kernels": start(run(QUESTION), home)}
        shutil.rmtree(home / "cache" / "kernels")
        rows["Kernels alone"] = start(run(QUESTION), home)
        rows["Later (median of 21)"] = statistics.median_low(
            start(run(QUESTION), home) for _ in range(21)
        )
        rows["Later, with a prompt of about 1,000 tokens"] = start(run(LONG_PROMPT), home)
        artifact = next(home.rglob("*.gguf"), Path(args.model))
        print(f"{args.model}, {args.quant}: an artifact of {artifact.stat().st_size / 1e6:,.0f} MB")
    print("\n| Start | First token, s | Peak memory, MB |\n|---|---|---|")
    for name, (seconds, megabytes) in rows.items():
        print(f"| {name} | {seconds:.2f} | {megabytes:,.0f} |")


if __name__ == "__main__":
    main()
