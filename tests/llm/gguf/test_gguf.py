import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fucina.errors import FormatError, FucinaError, StorageError, UnsupportedError
from fucina.llm.formats import F16, F32, FORMATS, Q8_0
from fucina.llm.gguf import gguf_size, lay_out, read_gguf, write_gguf

METADATA = {
    "text": "fucina 🔥",
    "flag": True,
    "count": 7,
    "ratio": 0.25,
    "signed": np.int32(-3),
    "wide": np.uint64(2**40),
    "words": ["a", "", "猫"],
    "numbers": np.array([1, -2, 3], np.int16),
}
RANDOM = np.random.default_rng(0)
ROWS = {
    "vector": RANDOM.integers(0, 256, (1, 20), np.uint8),
    "experts": RANDOM.integers(0, 256, (6, 68), np.uint8),
    "matrix": RANDOM.integers(0, 256, (4, 16), np.uint8),
}
TENSORS = lay_out([("vector", (5,), F32), ("experts", (2, 3, 64), Q8_0), ("matrix", (4, 8), F16)])


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(path, METADATA, TENSORS, lambda tensor: ROWS[tensor.name])
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def tensor(name, dimensions, kind=0, offset=0):
    rank = len(dimensions)
    return string(name) + struct.pack(f"<I{rank}QIQ", rank, *dimensions, kind, offset)


def raw_file(keys=(), tensors=(), version=3):
    counts = struct.pack("<IQQ", version, len(tensors), len(keys))
    return b"GGUF" + counts + b"".join([*keys, *tensors]) + bytes(1024)


def test_the_gguf_package_reads_what_we_write(path):
    theirs = gguf.GGUFReader(path)
    for name, value in METADATA.items():
        assert np.array_equal(theirs.fields[name].contents(), value)
    types = [theirs.fields[name].types[-1].name for name in METADATA]
    assert types == ["STRING", "BOOL", "UINT32", "FLOAT32", "INT32", "UINT64", "STRING", "INT16"]
    assert {t.name: t.data.tobytes() for t in theirs.tensors} == {
        name: rows.tobytes() for name, rows in ROWS.items()
    }
    assert theirs.tensors[1].shape.tolist() == [64, 3, 2]
    assert path.stat().st_size == gguf_size(METADATA, TENSORS)


@pytest.mark.parametrize("alignment", [32, 256])
def test_we_read_what_the_gguf_package_writes(tmp_path, alignment):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    writer.add_custom_alignment(alignment)
    writer.add_array("words", ["x", "é"])
    writer.add_int8("small", -5)
    writer.add_tensor("first", np.ones(3, np.float32))
    writer.add_tensor("values", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    file = read_gguf(tmp_path / "theirs.gguf")
    assert (file.metadata["words"], file.metadata["small"]) == (["x", "é"], -5)
    assert file.tensors["values"].shape == (2, 3, 4)
    assert np.array_equal(file.read_rows("values", 2, 3).view("<f4"), values.reshape(6, 4)[2:5])


def test_a_copy_keeps_every_type(path, tmp_path):
    file = read_gguf(path)
    assert [type(file.metadata[name]) for name in ("flag", "wide", "ratio")] == [bool, int, float]
    copy = tmp_path / "copy.gguf"
    write_gguf(copy, file.typed_metadata(), TENSORS, lambda t: file.read_rows(t.name, 0, t.rows))
    assert copy.read_bytes() == path.read_bytes()


def test_formats_have_the_sizes_that_ggml_gives_them():
    for format in FORMATS.values():
        kind = gguf.GGMLQuantizationType[format.name]
        assert (format.ggml_type, format.block_size, format.block_bytes) == (
            kind.value,
            *gguf.GGML_QUANT_SIZES[kind],
        )


def test_types_that_cannot_run_still_open(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(raw_file(tensors=[tensor(b"a", [32], 9), tensor(b"b", [8], 999, 96)]))
    tensors = read_gguf(path).tensors.values()
    assert [(t.format.name, t.nbytes) for t in tensors] == [("Q8_1", 40), ("type 999", 0)]


HUGE = struct.pack("<Q", 2**62)
DAMAGED = {
    "is empty": b"",
    "not a GGUF file": b"PK\3\4 and so on",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "web page": b"\n<!doctype html>",
    "claims .* tensors": b"GGUF\3\0\0\0" + HUGE + bytes(64),
    "claims .* keys": b"GGUF\3\0\0\0" + bytes(8) + HUGE + bytes(64),
    "name of key 0 claims": raw_file([HUGE]),
    "'text' claims": raw_file([key(b"text", 8, HUGE)]),
    "'long' ends at byte": raw_file([key(b"long", 8, struct.pack("<Q", 10**8))]),
    "'numbers' claims": raw_file([key(b"numbers", 9, b"\6\0\0\0" + HUGE)]),
    "'words' claims .* strings": raw_file([key(b"words", 9, b"\x08\0\0\0" + HUGE)]),
    "'many' ends at byte": raw_file([key(b"many", 9, struct.pack("<IQ", 8, 10**6))]),
    "'word' claims": raw_file([key(b"word", 9, struct.pack("<IQ", 8, 1) + HUGE)]),
    "array of arrays": raw_file([key(b"nested", 9, struct.pack("<IQ", 9, 1) * 5000)]),
    "unknown value type 77": raw_file([key(b"odd", 77, b"")]),
    "'bytes' is not UTF-8": raw_file([key(b"bytes", 8, string(b"\xff"))]),
    "key 'same' appears twice": raw_file([key(b"same", 0, b"\1")] * 2),
    "not a power of two": raw_file([key(b"general.alignment", 4, bytes(4))]),
    "tensor 'w' appears twice": raw_file(tensors=[tensor(b"w", [8])] * 2),
    "'w' claims 5 dimensions": raw_file(tensors=[tensor(b"w", [1] * 5)]),
    "'w' has the empty shape": raw_file(tensors=[tensor(b"w", [8, 0])]),
    "'w' ends at byte": raw_file(tensors=[tensor(b"w", [2**63] * 4)]),
    "'w' has rows of 33": raw_file(tensors=[tensor(b"w", [33], kind=8)]),
    "'w' does not start at a multiple": raw_file(tensors=[tensor(b"w", [8], offset=4)]),
    "'b' overlaps 'a'": raw_file(tensors=[tensor(b"a", [16]), tensor(b"b", [8], offset=32)]),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named_and_nothing_is_allocated_for_it(tmp_path, message):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(DAMAGED[message])
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=rf"damaged\.gguf.*{message}"):
            read_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("version", "message"), [(1, "version 1"), (4, "version 4"), (3 << 24, "big")]
)
def test_other_versions_are_refused_by_name(tmp_path, version, message):
    (tmp_path / "model.gguf").write_bytes(raw_file(version=version))
    with pytest.raises(UnsupportedError, match=message):
        read_gguf(tmp_path / "model.gguf")


def test_a_file_cut_off_anywhere_is_refused(path):
    for size in reversed(range(1, path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(FormatError, match="cut off"):
            read_gguf(path)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.integers(0, 420), st.integers(0, 255), min_size=1, max_size=3))
def test_a_changed_header_is_refused_or_stays_inside_the_file(path, changes):
    data = bytearray(path.read_bytes())
    for position, byte in changes.items():
        data[position] = byte
    changed = path.with_name("changed.gguf")
    changed.write_bytes(data)
    try:
        file = read_gguf(changed)
    except FucinaError:
        return
    assert all(t.offset + t.nbytes <= len(data) for t in file.tensors.values())


def test_rows_never_come_from_another_tensor_or_another_file(path):
    file = read_gguf(path)
    with pytest.raises(IndexError):
        file.read_rows("experts", 5, 2)
    path.write_bytes(bytes(4096))
    with pytest.raises(StorageError, match="changed while 'experts'"):
        file.read_rows("experts", 0, 1)


def test_contents_of_the_wrong_size_leave_no_file(tmp_path):
    with pytest.raises(ValueError, match="vector got 3 bytes of 20"):
        write_gguf(tmp_path / "model.gguf", {}, TENSORS, lambda tensor: [np.zeros(3, np.uint8)])
    assert list(tmp_path.iterdir()) == []
