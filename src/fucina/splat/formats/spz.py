"""Niantic's `.spz`: a column of bytes for each attribute, under gzip or, from version 4, zstd.

Its axes are right, up, back unless a record names others, and a `.ply`'s are right, down, forward.
Some readers turn the one into the other and some take the numbers as they are. So files are written
in a `.ply`'s axes with that record, which gives the same scene either way.
"""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import zstandard

from fucina.device.buffer import Array
from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.progress import log
from fucina.splat.formats import packing
from fucina.splat.formats.packing import QUAT_LIMIT
from fucina.splat.motion import flipped
from fucina.splat.splats import Splats

VERSION = 4
_MAGIC, _GZIP_MAGIC = b"NGSP", b"\x1f\x8b"
_HEADER = struct.Struct("<4sIIBBBB")
_TABLE_PLACE = struct.Struct("<I12x")  # The rest of the header, from version 4.
_TABLE_ROW = struct.Struct("<QQ")  # A column's bytes, packed and unpacked.
_RECORD = struct.Struct("<II")  # An extension's type and length.
_IS_ANTIALIASED, _HAS_RECORDS = 1, 2
_MAX_RECORD_BYTES = 1 << 20
_AXES_RECORD = 0xADBE0003
_RIGHT_UP_BACK, _RIGHT_DOWN_FORWARD = 4, 6

_FRACTION_BITS = 12
_LARGEST_POSITION = 2**23 - 1
_COLOUR_LIMIT = 0.5 / 0.15
_LOG_SCALES = (-10, 255 / 16 - 10)
_QUAT_BITS = (2, 1, 9, 1, 9, 1, 9)  # Which is largest; then a sign and a size for each other.
_SH_STEP = 4
"""Of the 256 codes of a harmonic, every fourth is used, since fewer codes compress better."""
_ZSTD_LEVEL = 12


class _Header(NamedTuple):
    magic: bytes
    version: int
    splats: int
    degree: int
    fraction_bits: int
    flags: int
    columns: int

    @property
    def widths(self) -> list[int]:
        """The bytes that a splat has of position, alpha, colour, scale, rotation and harmonics."""
        return [9, 1, 3, 3, 3 if self.version == 2 else 4, 3 * ((self.degree + 1) ** 2 - 1)]

    @property
    def sizes(self) -> list[int]:
        return [width * self.splats for width in self.widths]


def write_spz(file: BinaryIO, splats: Splats) -> None:
    fraction_bits = _fraction_bits(splats.means)
    compressor = zstandard.ZstdCompressor(_ZSTD_LEVEL, write_checksum=True)
    columns = [column for column in _encode(splats, fraction_bits) if column.size]
    streams = [compressor.compress(column.tobytes()) for column in columns]
    record = _RECORD.pack(_AXES_RECORD, 4) + _RIGHT_DOWN_FORWARD.to_bytes(4, "little")
    degree = math.isqrt(splats.sh.shape[1]) - 1
    flags = _HAS_RECORDS | _IS_ANTIALIASED * splats.antialiased
    file.write(
        _HEADER.pack(_MAGIC, VERSION, len(splats), degree, fraction_bits, flags, len(streams))
    )
    file.write(_TABLE_PLACE.pack(_HEADER.size + _TABLE_PLACE.size + len(record)) + record)
    for stream, column in zip(streams, columns, strict=True):
        file.write(_TABLE_ROW.pack(len(stream), column.nbytes))
    file.writelines(streams)


def _fraction_bits(means: Array) -> int:
    """Positions have 24 bits: give up some of the fraction if the scene needs the range."""
    reach = float(np.abs(means).max(initial=1))
    bits = min(math.floor(math.log2(_LARGEST_POSITION / reach)), _FRACTION_BITS)
    mend = "If the scene is off centre, --upright centres it."
    if bits < 0:
        raise InputError(f"A .spz cannot hold a splat {reach:.3g} from the origin. {mend}")
    if bits < _FRACTION_BITS:
        log.warning(
            "With a splat %.3g from the origin, a .spz rounds positions to steps of %.2g. %s",
            *(reach, 2**-bits, mend),
        )
    return bits


def _encode(splats: Splats, fraction_bits: int) -> list[Array]:
    fixed = np.rint(splats.means * 2**fraction_bits).astype("<i4")
    largest, others = packing.smallest_three(np.roll(packing.unit_quats(splats.quats), -1, axis=1))
    signed = np.stack([others < 0, packing.to_codes(abs(others), 0, QUAT_LIMIT, 511)], axis=2)
    quats = packing.join_bits(np.column_stack([largest, signed.reshape(-1, 6)]), _QUAT_BITS)
    rest = _SH_STEP * np.rint(splats.sh[:, 1:].clip(-1, 1) * (128 / _SH_STEP)) + 128
    return [
        fixed.reshape(-1, 1).view(np.uint8)[:, :3],
        packing.alpha_bytes(splats.opacities),
        packing.to_codes(splats.sh[:, 0], -_COLOUR_LIMIT, _COLOUR_LIMIT, 255).astype(np.uint8),
        packing.to_codes(splats.scales, *_LOG_SCALES, 255).astype(np.uint8),
        quats.astype("<u4"),
        rest.clip(max=255).astype(np.uint8),
    ]


def read_spz(path: Path) -> Splats:
    content = path.read_bytes()
    try:
        unpack = _unpack_gzip if content.startswith(_GZIP_MAGIC) else _unpack_zstd
        header, columns, records = unpack(path, content)
        if list(map(len, columns)) != header.sizes:
            raise EOFError(f"its columns do not hold {header.splats:,} splats")
        axes = _axes(records if header.flags & _HAS_RECORDS else b"")
    except (EOFError, struct.error, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise FormatError(f"{path} is cut off or damaged: {error}.") from error
    if axes > 8:
        raise UnsupportedError(f"{path} swaps its y and z axes. Save it with the usual ones.")
    # The first eight count in binary, from the lowest bit: right, up, forward.
    right, up, forward = (1 if (axes - 1) >> bit & 1 else -1 for bit in range(3))
    return flipped(_decode(header, columns), (right, -up, forward))


def _read_header(path: Path, start: bytes, versions: tuple[int, ...]) -> _Header:
    if not start.startswith(_MAGIC):
        raise FormatError(f"{path} is not a .spz file.")
    header = _Header(*_HEADER.unpack_from(start))
    if header.version not in versions:
        raise UnsupportedError(
            f"{path} is a .spz of version {header.version}. This release reads 2 and 3 under "
            "gzip, and 4."
        )
    if header.degree > 3:
        raise UnsupportedError(f"{path} has harmonics of degree {header.degree}, past 3.")
    if header.fraction_bits > 24:
        raise FormatError(f"{path} is damaged: positions have {header.fraction_bits} of 24 bits.")
    packing.require_count(path, header.splats, (header.degree + 1) ** 2)
    return header


def _unpack_gzip(path: Path, content: bytes) -> tuple[_Header, list[bytes], bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
        header = _read_header(path, stream.read(_HEADER.size), (2, 3))
        columns = [stream.read(size) for size in header.sizes]
        return header, columns, stream.read(_MAX_RECORD_BYTES)  # Its end checks the sum.


def _unpack_zstd(path: Path, content: bytes) -> tuple[_Header, list[bytes], bytes]:
    header = _read_header(path, content, (4,))
    (table,) = _TABLE_PLACE.unpack_from(content, _HEADER.size)
    sizes = header.sizes
    if header.columns != sum(map(bool, sizes)):
        raise FormatError(f"{path} is damaged: it lists {header.columns} columns.")
    columns, start = [b""] * len(sizes), table + header.columns * _TABLE_ROW.size
    for index in range(header.columns):
        packed, size = _TABLE_ROW.unpack_from(content, table + index * _TABLE_ROW.size)
        if size != sizes[index] or start + packed > len(content):
            raise EOFError(f"column {index} does not fit its table")
        with zstandard.ZstdDecompressor().stream_reader(content[start : start + packed]) as stream:
            columns[index] = stream.read(size + 1)  # One more, to get as far as the checksum.
        start += packed
    return header, columns, content[_HEADER.size + _TABLE_PLACE.size : table][:_MAX_RECORD_BYTES]


def _axes(records: bytes) -> int:
    start = 0
    while start + _RECORD.size <= len(records):
        kind, length = _RECORD.unpack_from(records, start)
        start += _RECORD.size
        if kind == _AXES_RECORD:
            return int(struct.unpack_from("<I", records, start)[0]) or _RIGHT_UP_BACK
        start += length
    return _RIGHT_UP_BACK


def _decode(header: _Header, columns: list[bytes]) -> Splats:
    count = header.splats
    positions, alphas, colours, scales, rotations, rest = (
        np.frombuffer(column, np.uint8).reshape(count, width)
        for column, width in zip(columns, header.widths, strict=True)
    )
    # A zero byte below each makes an int32 of the same sign, and 256 times the value.
    fixed = np.pad(positions.reshape(-1, 3), ((0, 0), (1, 0))).view("<i4").reshape(count, 3)
    if header.version == 2:
        largest, others = np.full(count, 3), rotations / 127.5 - 1
    else:
        fields = packing.split_bits(rotations.view("<u4")[:, 0], _QUAT_BITS)
        sizes = packing.from_codes(fields[:, 2::2], 0, QUAT_LIMIT, 511)
        largest, others = fields[:, 0], np.where(fields[:, 1::2], -sizes, sizes)
    constant = packing.from_codes(colours[:, None], -_COLOUR_LIMIT, _COLOUR_LIMIT, 255)
    higher = rest.reshape(count, rest.shape[1] // 3, 3) / np.float32(128) - 1
    return Splats(
        fixed / 2 ** (8 + header.fraction_bits),
        packing.from_codes(scales, *_LOG_SCALES, 255),
        np.roll(packing.from_smallest_three(largest, others), 1, axis=1),
        packing.logits_of(alphas[:, 0] / 255),
        np.concatenate([constant, higher], axis=1, dtype=np.float32),
        antialiased=bool(header.flags & _IS_ANTIALIASED),
    )
