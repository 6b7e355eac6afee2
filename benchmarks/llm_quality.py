"""Scores GGUF files against an unquantised one, with llama.cpp running them all.

The protocol is that of `llama-perplexity --kl-divergence`, on llama-cpp-python's native build.
Nothing of fucina's takes part.

    python benchmarks/llm_quality.py f16.gguf eval.txt ours.gguf theirs.gguf
"""

import argparse
import hashlib
import json
import os
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

CHUNK = 512
FIRST = CHUNK // 2


def log_probabilities(path, text, options):
    """Yield those of each chunk's scored positions, with the tokens that follow them."""
    threads = {"n_threads": options.threads, "n_threads_batch": options.threads}
    model = llama_cpp.Llama(str(path), n_ctx=CHUNK, logits_all=True, verbose=False, **threads)
    tokens = model.tokenize(text.removesuffix(b"\n"), add_bos=True, special=False)
    has_bos = model.tokenize(b"", add_bos=True)[:1] == [model.token_bos()]
    for index in range(min(options.chunks, len(tokens) // CHUNK)):
        chunk = tokens[index * CHUNK :][:CHUNK]
        model.reset()
        model.eval([model.token_bos(), *chunk[1:]] if has_bos else chunk)
        logits = model.scores[FIRST : CHUNK - 1]
        logits = logits - logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        yield logits, chunk[FIRST + 1 :]


def surprises(logs, following):
    return -logs[np.arange(len(following)), following]


def keep_reference(text, options, cache):
    """Return the files that hold the reference's predictions, and its perplexity."""
    status = options.reference.stat()
    key = repr((options.reference.name, status.st_size, status.st_mtime, options.chunks)).encode()
    folder = cache / hashlib.sha256(key + text).hexdigest()[:16]
    if not (folder / "perplexity").exists():
        folder.mkdir(parents=True, exist_ok=True)
        losses = []
        for logs, following in log_probabilities(options.reference, text, options):
            np.save(folder / f"{len(losses):05}.npy", logs)
            losses.append(surprises(logs, following))
        (folder / "perplexity").write_text(str(np.exp(np.mean(losses, dtype=np.float64))))
    return sorted(folder.glob("*.npy")), float((folder / "perplexity").read_text())


def score(path, text, options, saved):
    divergences, agreements, losses = [], [], []
    for file, (logs, following) in zip(saved, log_probabilities(path, text, options), strict=True):
        reference = np.load(file)
        divergences.extend((np.exp(reference) * (reference - logs)).sum(axis=1).tolist())
        agreements.extend(reference.argmax(axis=1) == logs.argmax(axis=1))
        losses.extend(surprises(logs, following).tolist())
    return {
        "file": path.name,
        "bytes": path.stat().st_size,
        "mean_kl": round(np.mean(divergences), 5),
        "mean_kl_error": round(np.std(divergences, ddof=1) / len(divergences) ** 0.5, 5),
        "p99_kl": round(np.quantile(divergences, 0.99), 4),
        "top1_agreement": round(np.mean(agreements), 4),
        "perplexity": round(np.exp(np.mean(losses)), 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cache", type=Path, help="Keep the reference's predictions here.")
    options = parser.parse_args()
    text = options.text.read_bytes()
    with tempfile.TemporaryDirectory() as temporary:
        saved, perplexity = keep_reference(text, options, options.cache or Path(temporary))
        scope = {"text": options.text.name, "chunks": len(saved), "perplexity": perplexity}
        print(json.dumps({"file": options.reference.name, **scope}), flush=True)
        for path in options.files:
            print(json.dumps(score(path, text, options, saved)), flush=True)


if __name__ == "__main__":
    main()
