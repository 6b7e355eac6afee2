"""Deals a text out: most of it to calibrate on, and a little to measure with or to hold out."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.llm.quality.corpus import CHUNK, SHORTEST_CHUNK, Corpus
from fucina.llm.sources import Source
from fucina.llm.text import keys

_MOST_CHUNKS = 64
_HELD_OUT_CHUNKS, _SAMPLE_CHUNKS = 6, 8
_FEWEST_CHUNKS = 8  # A short text is cut into shorter chunks, so that one in eight is held out.
_PROBES, _PROBE_LENGTH = 2, 128


@dataclass(frozen=True)
class Texts:
    """Token ids, each array as `[chunks, length]`. Any but `probes` may have no chunks."""

    digest: str
    calibration: Array
    held_out: Array
    sample: Array
    """The part of `calibration` that guides the trial roundings of a measurement."""
    probes: Array
    """What those are measured on: pieces of the rest of `calibration`."""


def deal_text(text: str, source: Source) -> Texts:
    corpus = Corpus(text, source.metadata)
    count = len(corpus.tokens)
    if not count:
        raise InputError("The calibration text has no tokens in this model's vocabulary.")
    length = count // _FEWEST_CHUNKS if count >= _FEWEST_CHUNKS * SHORTEST_CHUNK else count
    chunks = corpus.chunks(min(length, CHUNK, source.graph.context))
    kept = len(chunks) - min(len(chunks) // _FEWEST_CHUNKS, _HELD_OUT_CHUNKS)
    calibration = _spread(chunks[:kept], _MOST_CHUNKS)
    sample = _spread(calibration[0::2], _SAMPLE_CHUNKS)
    probes = _spread(calibration[1::2] if kept > 1 else calibration, _PROBES)[:, :_PROBE_LENGTH]
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Texts(digest, calibration, chunks[kept:], sample, probes)


def stock_texts(source: Source) -> Texts:
    """Return probes alone, from a few paragraphs of our own, or random ones without a tokenizer."""
    length = min(_PROBE_LENGTH, source.graph.context)
    if keys.TOKENS in source.metadata:
        text = Path(__file__).with_name("probe.txt").read_text(encoding="utf-8")
        probes = _spread(Corpus(text, source.metadata).chunks(length), _PROBES)
    else:
        random = np.random.RandomState(0)  # This generator's numbers never change.
        probes = random.randint(source.graph.vocabulary, size=(_PROBES, length)).astype(np.int32)
    return Texts("", probes[:0], probes[:0], probes[:0], probes)


def _spread(chunks: Array, most: int) -> Array:
    """Take up to `most` chunks, each from the middle of an equal stretch."""
    count = min(most, len(chunks))
    return chunks[(2 * np.arange(count) + 1) * len(chunks) // max(2 * count, 1)]
