"""Packs matrices into the panels that `panel.h` describes and reads."""

import numpy as np

from fucina.device.buffer import Array, ceil_div
from fucina.llm.formats import Format
from fucina.llm.kernels.blocks import CODINGS, split_blocks

PANEL = 16
SLICE = 32


def layout_literal(weight_format: Format) -> str:
    """Return the C initialiser of the format's `Layout`."""
    if not weight_format.quantised:
        return f"((Layout){{.element = {weight_format.name}}})"
    coding = CODINGS[weight_format.name]
    return (
        f"((Layout){{.bits = {coding.bits}, .block = {weight_format.block_size}, "
        f".group = {coding.group}, .has_minimum = {int(coding.has_minimum)}}})"
    )


def panel_bytes(weight_format: Format, columns: int) -> int:
    if not weight_format.quantised:
        return PANEL * weight_format.row_bytes(columns)
    coding, block = CODINGS[weight_format.name], weight_format.block_size
    groups = block // coding.group if block > SLICE else 0
    header = (2 + groups) * (1 + coding.has_minimum)
    return PANEL * (columns // block) * (header + block * coding.bits // 8)


def packed_bytes(weight_format: Format, rows: int, columns: int) -> int:
    return ceil_div(rows, PANEL) * panel_bytes(weight_format, columns)


def pack(weight_format: Format, rows: Array) -> Array:
    rows = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0)))
    if not weight_format.quantised:
        return _interleave(rows.view(f"u{weight_format.block_bytes}")[:, None]).ravel()
    fields = split_blocks(weight_format, rows)
    parts = [half[..., None] for half in (fields.scales, fields.minimums) if half is not None]
    parts += [part for part in (fields.group_scales, fields.group_minimums) if part is not None]
    parts.append(_code_words(fields.codes, CODINGS[weight_format.name].bits))
    return np.concatenate([_interleave(part) for part in parts], axis=-1).ravel()


def _interleave(field: Array) -> Array:
    """From `[rows, blocks, items]` to the bytes of `[panels, blocks, items, PANEL]`."""
    by_panel = field.reshape(-1, PANEL, *field.shape[1:]).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(by_panel).view(np.uint8).reshape(*by_panel.shape[:2], -1)


def _code_words(codes: Array, bits: int) -> Array:
    """Return `[rows, blocks, words]`, `bits` words for each slice. A word holds four columns."""
    quads = np.ascontiguousarray(codes).view(np.uint32)
    if bits == 8:
        return quads ^ np.uint32(0x80808080)
    quads = quads.reshape(*codes.shape[:2], -1, SLICE // 4)
    low = quads & np.uint32(0x0F0F0F0F)
    words = [low[..., 0::2] | low[..., 1::2] << np.uint32(4)]
    if extra := bits - 4:
        high = ((quads ^ low) >> np.uint32(4)).reshape(*quads.shape[:-1], extra, -1)
        words.append(sum(high[..., i] << np.uint32(i * extra) for i in range(8 // extra)))
    return np.concatenate(words, axis=-1).reshape(*codes.shape[:2], -1)
