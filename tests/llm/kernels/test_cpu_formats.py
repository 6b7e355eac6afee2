"""The corners of the CPU's layouts, which random blocks do not reach."""

import numpy as np
import pytest

from fucina.device import Tolerance
from fucina.device.cpu import CCompiler, CpuDevice
from fucina.evidence.harness import compare
from fucina.llm.formats import FORMATS, IQ2_XXS, MXFP4
from fucina.llm.kernels.operations import Affine, Lookup, Product
from tests.llm.kernels.rig import Rig, Sequences, random_blocks


def looked_up(rig, weight_format, blocks, columns):
    table, values = rig.pack(weight_format, [blocks], columns)
    tokens, out = np.arange(len(blocks), dtype=np.int32), rig.output(len(blocks), columns)
    rig.execute(Lookup(Sequences(rig, [(0, len(tokens))], tokens).batch, table, 1.0, None, out))
    return rig.device.read(out[: len(tokens)]), values


def test_every_exponent_of_mxfp4(cpu):
    blocks = np.full((256, MXFP4.block_bytes), 0x91, np.uint8)
    blocks[:, 0] = np.arange(256)
    assert np.array_equal(*looked_up(Rig(cpu), MXFP4, blocks, 32))


def test_the_grid_on_avx512_without_byte_permutes(avx2):
    with CpuDevice(1, CCompiler(flags=["-mno-avx512vbmi"])) as device:
        rig = Rig(device)
        blocks = random_blocks(rig.rng, IQ2_XXS, 37, 768)
        assert np.array_equal(*looked_up(rig, IQ2_XXS, blocks, 768))


@pytest.mark.parametrize("device", ["cpu", "avx2"], indirect=True)
@pytest.mark.parametrize("name", ["Q8_0", "Q2_K", "Q3_K", "IQ4_NL", "IQ2_XXS", "MXFP4"])
def test_the_largest_sums_do_not_overflow(rig, name):
    """Each row repeats one byte, and so some repeat the extreme codes."""
    weight_format = FORMATS[name]
    columns = 768 if weight_format.block_size == 256 else 160
    blocks = random_blocks(rig.rng, weight_format, 83, columns)
    fill = np.array([*range(0, 256, 17), 0x7F, 0x80, *range(1, 66)], np.uint8)
    codes = {"Q2_K": slice(16, 80), "Q3_K": slice(96), "MXFP4": slice(1, None)}
    by_block = blocks.reshape(83, -1, weight_format.block_bytes)
    by_block[..., codes.get(name, slice(2, None))] = fill[:, None, None]
    weights, values = rig.pack(weight_format, [blocks], columns)
    x, out = np.array([[1], [-1]], np.float32).repeat(columns, axis=1), rig.output(2, 83)
    rig.execute(Product(rig.count(2), rig.rows(x), Affine(weights), out))
    compare("out", rig.device.read(out[:2]), x @ values.T, Tolerance(of_peak=5e-6))


def test_a_grid_shares_its_input_with_another_layout(cpu):
    rig = Rig(cpu)
    gate, apply_gate = rig.affine(IQ2_XXS, 32, 256)
    up, apply_up = rig.affine(FORMATS["Q2_K"], 32, 256)
    x, out = rig.normal(3, 256), rig.output(3, 32)
    rig.execute(Product(rig.count(3), rig.rows(x), up, out, None, gate, "silu"))
    gates = apply_gate(x)
    rig.expect_rows(out, gates / (1 + np.exp(-gates)) * apply_up(x))
