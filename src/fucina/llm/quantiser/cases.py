"""Checks of the quantiser's kernels against their references. They run on the CPU alone."""

from dataclasses import replace
from functools import partial

import numpy as np

from fucina.device import Tolerance
from fucina.device.buffer import Array
from fucina.device.cpu import CpuDevice
from fucina.evidence.harness import Harness, compare
from fucina.evidence.workload import Case
from fucina.llm.formats import IQ4_XS, Q4_K, Q8_0, Format
from fucina.llm.kernels.blocks import CODINGS
from fucina.llm.quantiser import contracts, kernels, reference
from fucina.llm.quantiser.guide import Guide


def cases() -> list[Case]:
    return [
        Case("quantiser: second moments", check_gram),
        Case("quantiser: Cholesky factor", check_factor),
        Case("quantiser: Q4_K with feedback", partial(check_quantise, format=Q4_K, feedback=True)),
        Case("quantiser: IQ4_XS", partial(check_quantise, format=IQ4_XS, feedback=False)),
    ]


def check_gram(harness: Harness, columns: int = 96) -> None:
    random = np.random.default_rng(0)
    inputs, factors = random.standard_normal((470, columns), "f4"), random.random(470, "f4")
    before = random.standard_normal((3, columns, columns), "f4")
    spans = np.array([(2, 0, 1), (0, 10, 450)], contracts.SPAN)
    matrices = harness.upload(before)
    buffers = {"inputs": inputs, "factors": factors, "spans": spans}
    harness.run(
        kernels.GRAM.bind(
            **{name: harness.upload(array) for name, array in buffers.items()},
            strips=harness.allocate((columns, kernels.GRAM_DEPTH), np.float32),
            matrices=matrices,
        )
    )
    expected = before.astype(np.float64)
    for matrix, first, count in spans.tolist():
        expected[matrix] += reference.moments(inputs[first:][:count], factors[first:][:count])
    actual = harness.device.read(matrices)
    compare("gram.matrices", np.triu(actual), np.triu(expected), harness.tolerance(matrices))


def check_factor(harness: Harness, columns: int = 224) -> None:
    matrix = _correlated(columns)
    order = np.random.default_rng(0).permutation(columns).astype(np.int32)
    unread = np.where(np.tri(columns, dtype=bool), np.float32("nan"), matrix)
    result = harness.allocate(matrix.shape, np.float32)
    harness.run(
        kernels.FACTOR.bind(
            matrix=harness.upload(unread),
            diagonal=harness.upload(matrix.diagonal().copy()),
            order=harness.upload(order),
            strips=harness.allocate((columns, kernels.FACTOR_DEPTH), np.float32),
            result=result,
        )
    )
    harness.expect(result, reference.triangle(matrix, order))


def check_quantise(harness: Harness, format: Format, feedback: bool, rows: int = 37) -> None:
    """The file's bytes must lose what the kernel says, and each code must be the nearest."""
    from gguf import GGMLQuantizationType, dequantize

    assert isinstance(harness.device, CpuDevice)
    random, columns = np.random.default_rng(0), 512
    weights = (random.standard_t(5, (rows, columns)) * 0.02).astype(np.float32)
    matrix, order = _correlated(columns), np.arange(columns, dtype=np.int32)
    if feedback:
        order = random.permutation(random.permuted(order.reshape(-1, 16), axis=1).reshape(-1, 32))
        order = order.ravel()
        triangle = reference.triangle(matrix, order).astype(np.float32)
        guide = Guide(triangle.diagonal().copy(), order, triangle, probes=9)
    else:
        matrix = np.diag(matrix.diagonal())
        guide = Guide(matrix.diagonal().copy())
    types = kernels.output_types(format, weights)
    outputs = {name: harness.allocate(*kind) for name, kind in types.items()}
    workspace = harness.allocate((harness.device.threads, 2, columns, contracts.STRIP), np.float32)
    harness.run(
        kernels.bind_quantise(
            weights, format, guide, harness.upload, workspace=workspace, **outputs
        )
    )

    rounded = kernels.as_rounded(format, {n: harness.device.read(b) for n, b in outputs.items()})
    decode = partial(dequantize, qtype=GGMLQuantizationType(format.ggml_type))
    values = decode(rounded.rows())
    harness.expect(outputs["losses"], reference.losses(weights, values, matrix))
    aims = reference.aims(weights, values, matrix, order)
    nearest = np.full(aims.shape, np.inf)
    for code in range(int(format == Q8_0), 2 ** CODINGS[format.name].bits):
        fields = replace(rounded.fields, codes=np.full_like(rounded.fields.codes, code))
        nearest = np.minimum(nearest, np.abs(decode(replace(rounded, fields=fields).rows()) - aims))
    compare("quantise.codes", np.abs(values - aims), nearest, Tolerance(absolute=1e-6))


def _correlated(columns: int) -> Array:
    """Return the second moments of inputs that share a few directions, in unequal sizes."""
    random = np.random.default_rng(1)
    mixing = random.standard_normal((24, columns))
    sizes = np.exp(0.5 * random.standard_normal(columns))
    matrix: Array = (mixing.T @ mixing / 24 + 0.2 * np.eye(columns)) * np.outer(sizes, sizes)
    return matrix.astype(np.float32)
