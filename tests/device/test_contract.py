import struct
from pathlib import Path

import numpy as np
import pytest

from fucina.device import Contract, Kernel, reads, record_type, writes
from fucina.device.kernel import ContractError

POINT = record_type("Point", tag=np.uint8, place=(np.float32, (3,)))
CONTRACT = Contract(
    "example",
    (
        reads("x", "ELEMENT", ("rows", "WIDTH"), alignment=16),
        reads("points", POINT, ("rows",), when="WIDTH > 8"),
        writes("y", np.float32, ("ceil_div(rows, 2)", 3)),
    ),
    {"gain": float, "shift": int},
)
KERNEL = Kernel(CONTRACT, Path("example.c"), {"WIDTH": 8, "ELEMENT": np.dtype(np.float16)})


@pytest.fixture
def arguments(cpu):
    x, y = cpu.allocate((5, 8), np.float16), cpu.allocate((3, 3), np.float32)
    return {"x": x, "y": y, "gain": 0.5, "shift": 2**40}


def test_the_struct_and_its_bytes_follow_the_contract(arguments):
    text = " ".join(KERNEL.text.split())
    assert "typedef struct { uint8_t tag; float place[3]; } Point;" in text
    fields = (
        "const half *x; const Point *points; float *y; int64_t rows; float gain; int64_t shift;"
    )
    assert f"typedef struct {{ {fields} }} Operands;" in text
    expected = (arguments["x"].address, 0, arguments["y"].address, 5, 0.5, 2**40)
    assert struct.unpack("<3Qqf4xq", KERNEL.bind(**arguments).pack()) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, new: {"x": new((5, 8), np.float32)}, r"x must be float16\[5, 8\]"),
        (lambda a, new: {"x": new((5, 9), np.float16)}, r"not float16\[5, 9\]"),
        (lambda a, new: {"x": new((40,), np.float16)}, r"not float16\[40\]"),
        (lambda a, new: {"x": new((7, 8), np.float16)}, r"y must be float32\[4, 3\]"),
        (lambda a, new: {"x": new((48,), np.float16).view((5, 8), None, 8)}, "aligned to 16"),
        (lambda a, new: {"y": a["x"].view((3, 3), np.float32, 44)}, "x overlaps y"),
        (lambda a, new: {"y": None}, "takes"),
        (lambda a, new: {"points": new((5,), POINT)}, "takes"),
        (lambda a, new: {"gian": 1.0}, "gian"),
    ],
)
def test_buffers_that_break_the_contract_are_refused(cpu, arguments, change, message):
    with pytest.raises(ContractError, match=message):
        KERNEL.bind(**arguments | change(arguments, cpu.allocate))


def test_views_stay_within_their_buffer(cpu):
    whole = cpu.upload(np.arange(12, dtype=np.int32).reshape(4, 3))
    assert cpu.read(whole[1:3]).tolist() == [[3, 4, 5], [6, 7, 8]]
    assert cpu.read(whole[3:9].view((2,), offset=4)).tolist() == [10, 11]
    with pytest.raises(ValueError, match="pass a buffer of 24"):
        whole[1:3].view((6,), offset=4)
    with pytest.raises(ValueError, match="does not fit"):
        cpu.write(whole, np.zeros((4, 3), np.int64))
    cpu.copy(whole[:1], whole[3:])
    assert cpu.read(whole[:1]).tolist() == [[9, 10, 11]]
    with pytest.raises(ValueError, match="separate"):
        cpu.copy(whole[:2], whole[1:3])
