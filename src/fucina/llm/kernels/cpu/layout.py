"""Packs matrices into the panels that `panel.h` describes and reads."""

from collections.abc import Sequence

import numpy as np

from fucina.device.buffer import Array, ceil_div
from fucina.llm.formats import Format
from fucina.llm.kernels.blocks import CODINGS, gather_bits, grid, split_blocks

PANEL = 16
SLICE = 32


def layout_literal(weight_format: Format) -> str:
    """Return the C initialiser of the format's `Layout`."""
    if not weight_format.quantised:
        return f"((Layout){{.element = {weight_format.name}}})"
    coding = CODINGS[weight_format.name]
    fields: dict[str, object] = {
        "bits": coding.bits,
        "block": weight_format.block_size,
        "group": coding.group,
        "has_minimum": int(coding.has_minimum),
        "power_of_two": int(coding.power_of_two),
    }
    levels = np.array(coding.levels, np.int8)
    if coding.on_grid:
        levels, table = _grid_tables()
        fields |= {"on_grid": 1, "grid": _string(table)}
    if len(levels):
        fields |= {"peak": np.abs(levels).max(), "levels": _string(levels)}
    return f"((Layout){{{', '.join(f'.{name} = {value}' for name, value in fields.items())}}})"


def input_constants(formats: Sequence[Format], columns: int) -> dict[str, int]:
    """Return what `inputs.h` needs to know of a rounded row that meets `formats`."""
    on_grid = any(each.quantised and CODINGS[each.name].on_grid for each in formats)
    slice_bytes = SLICE * (1 + on_grid) + 8 + 8 * len(formats)
    return {"ON_GRID": on_grid, "INPUT_BYTES": (columns // SLICE | 1) * slice_bytes}


def panel_bytes(weight_format: Format, columns: int) -> int:
    if weight_format.block_size <= SLICE or CODINGS[weight_format.name].bits == 2:
        return PANEL * weight_format.row_bytes(columns)
    coding, block = CODINGS[weight_format.name], weight_format.block_size
    header = (2 + block // coding.group) * (1 + coding.has_minimum)
    return PANEL * (columns // block) * (header + block * coding.bits // 8)


def packed_bytes(weight_format: Format, rows: int, columns: int) -> int:
    return ceil_div(rows, PANEL) * panel_bytes(weight_format, columns)


def pack(weight_format: Format, rows: Array) -> Array:
    rows = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0)))
    if not weight_format.quantised:
        return _interleave(rows.view(f"u{weight_format.block_bytes}")[:, None]).ravel()
    fields = split_blocks(weight_format, rows)
    parts = [half[..., None] for half in (fields.scales, fields.minimums) if half is not None]
    factors = [part for part in (fields.group_scales, fields.group_minimums) if part is not None]
    bits = CODINGS[weight_format.name].bits
    if fields.signs is not None:
        parts.append(_grid_words(fields.codes, fields.signs, factors[0]))
    else:
        parts += [factors[0] | factors[1] << 4] if bits == 2 else factors
        parts.append(_code_words(fields.codes, bits))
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
    low_bits = 2 if bits < 4 else 4
    words = [gather_bits(quads, low_bits)]
    if bits > low_bits:
        words.append(gather_bits(quads >> np.uint32(low_bits), bits - low_bits))
    return np.concatenate(words, axis=-1).reshape(*codes.shape[:2], -1)


def _grid_words(codes: Array, signs: Array, factors: Array) -> Array:
    """A factor is odd. Its other four bits replace the signs that parity implies."""
    factor_bits = factors.view(np.uint8)[..., None] >> np.arange(1, 5, dtype=np.uint8) << 7
    second = signs & 127 | factor_bits.reshape(signs.shape)
    words = np.stack([codes.view(np.uint32), second.view(np.uint32)], axis=-1)
    return words.reshape(*codes.shape[:2], -1)


def _grid_tables() -> tuple[Array, Array]:
    """Return the levels, with the negative ones from 4 on, and the grid as their indices."""
    magnitudes, indices = np.unique(grid(), return_inverse=True)
    levels = np.zeros((4, 4), np.int8)
    levels[:2, : len(magnitudes)] = magnitudes, -magnitudes
    # A table's byte is columns (0, 1, 4, 5) or (2, 3, 6, 7).
    by_table = indices.reshape(256, 2, 2, 2).transpose(2, 0, 1, 3).reshape(2, 256, 4)
    return levels.ravel(), (by_table << np.arange(0, 8, 2)).sum(axis=-1).astype(np.uint8)


def _string(table: Array) -> str:
    return '"' + "".join(f"\\{byte:o}" for byte in table.tobytes()) + '"'
