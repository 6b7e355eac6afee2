"""Turns a checkpoint's tensors into GGUF's. Nothing is read until someone asks for rows."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fucina.device.buffer import Array
from fucina.errors import FormatError, UnsupportedError
from fucina.llm.compiler.graph import unpaired
from fucina.llm.formats import BF16, F16, F32, Format
from fucina.llm.gguf import GgufFile

Rows = NDArray[np.uint8]


@dataclass(frozen=True)
class Tensor:
    """Weights that can be read. `read(first, count)` gives stored rows, as [count, row_bytes].

    `origin` is the tensor's name in its source. Reading fewer than `grain` rows saves no work.
    """

    origin: str
    shape: tuple[int, ...]
    format: Format
    read: Callable[[int, int], Rows]
    grain: int = 1

    @classmethod
    def in_file(cls, file: GgufFile, name: str) -> Self:
        info = file.tensors[name]
        return cls(name, info.shape, info.format, partial(file.read_rows, name))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


Transform = Callable[[Tensor], Tensor]
Target = str | Mapping[str, Transform]
"""A GGUF name; or one or more GGUF names, each with the transform that makes its tensor."""

_WHOLE_NAME = re.compile(r"\.(bias|scale|ssm_a)$")
_MAX_MAPPED = 2**24
_MAX_GAP = 16  # Rows. A longer gap costs more to read through than to seek past.


def rename(
    tensors: Mapping[str, Tensor], names: Mapping[str, Target], prefix: str, origin: str
) -> dict[str, Tensor]:
    """Give every tensor its GGUF name, and refuse one that `names` lacks.

    `names` leaves out `prefix`, which not all checkpoints have, and `.weight` or `.bias`.
    It has `N` for a layer's number. An empty target drops a tensor that holds no weights.
    A target takes on its source's ending, unless it is a whole name already.
    """
    renamed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        pattern = name.removeprefix(prefix)
        layer = re.search(r"(?<=\.)[0-9]+(?=\.)", pattern)
        number = layer[0] if layer else "N"
        pattern = pattern.replace(f".{number}.", ".N.", 1)
        stem = pattern if pattern in names else re.sub(r"\.(weight|bias)$", "", pattern)
        if stem not in names:
            raise UnsupportedError(
                f"{origin} has the tensor {tensor.origin!r}, which fucina does not compute for "
                f"this family. It knows {', '.join(names)}."
            )
        target = names[stem]
        transforms = {target: _as_it_is} if isinstance(target, str) else target
        for new_stem, transform in transforms.items():
            ending = pattern[len(stem) :] or ("" if _WHOLE_NAME.search(new_stem) else ".weight")
            new_name = new_stem.replace(".N.", f".{number}.") + ending
            if new_name in renamed:
                raise FormatError(f"{origin} has both {renamed[new_name].origin!r} and {name!r}.")
            renamed[new_name] = transform(tensor)
    return renamed


def constant(origin: str, vector: NDArray[np.float64]) -> Tensor:
    """Make a tensor of values that follow from the settings."""
    row = vector.astype("<f4").view(np.uint8)[np.newaxis]
    return Tensor(origin, vector.shape, F32, lambda first, count: row)


def mapped(function: Callable[[Array], Array]) -> Transform:
    """Apply a function to all values of a small tensor, in float32. It may change the shape."""

    def transform(tensor: Tensor) -> Tensor:
        if tensor.format not in (F32, F16, BF16) or not 0 < math.prod(tensor.shape) <= _MAX_MAPPED:
            return tensor  # It is refused later, for its type or its shape.
        shape = function(np.zeros(tensor.shape, np.float32)).shape

        def read(first: int, count: int) -> Rows:
            stored = tensor.read(0, tensor.rows)
            if tensor.format == BF16:
                values = (stored.view("<u2").astype("<u4") << 16).view("<f4")
            else:
                values = stored.view(f"<f{tensor.format.block_bytes}").astype("<f4")
            with np.errstate(all="ignore"):  # What is not finite is refused when it is stored.
                rows = function(values.reshape(tensor.shape)).reshape(-1, shape[-1])
            return np.ascontiguousarray(rows[first : first + count], "<f4").view(np.uint8)

        return Tensor(tensor.origin, shape, F32, read)

    return transform


def reordered(order: Array, axis: int = 0) -> Transform:
    """Take a matrix's rows, or with an `axis` of -1 any tensor's columns, in another order."""

    def transform(tensor: Tensor) -> Tensor:
        if tensor.shape[axis] != len(order) or (axis == 0 and len(tensor.shape) != 2):
            return tensor  # It is refused later, for its shape.
        if axis == 0:
            return _select_rows(tensor, tensor.shape, order.take)

        def read(first: int, count: int) -> Rows:
            elements = tensor.read(first, count).view(f"<u{tensor.format.block_bytes}")
            return elements.take(order, axis=1).view(np.uint8)

        return replace(_unpacked(tensor), read=read)

    return transform


def transposed(tensor: Tensor) -> Tensor:
    """Turn matrices kept as [inputs, outputs] into [outputs, inputs]. A bias stays as it is."""
    if len(tensor.shape) < 2:
        return tensor
    *outer, inputs, outputs = _unpacked(tensor).shape

    def read(first: int, count: int) -> Rows:
        start, end = first // outputs, (first + count - 1) // outputs + 1
        stored = tensor.read(start * inputs, (end - start) * inputs)
        matrices = stored.view(f"<u{tensor.format.block_bytes}").reshape(-1, inputs, outputs)
        rows = np.ascontiguousarray(matrices.swapaxes(1, 2)).reshape(-1, inputs)
        return rows[first - start * outputs :][:count].view(np.uint8)

    return replace(tensor, shape=(*outer, outputs, inputs), read=read, grain=outputs)


def paired(head_size: int) -> Transform:
    """Make neighbours of the outputs that turn together: i and i + head_size / 2 of each head."""
    source_of = partial(unpaired, head=head_size, turned=head_size)

    def transform(tensor: Tensor) -> Tensor:
        if len(tensor.shape) > 1:
            return _select_rows(tensor, tensor.shape, source_of)

        def read_bias(first: int, count: int) -> Rows:
            elements = tensor.read(0, 1).reshape(tensor.shape[0], -1)
            return elements[source_of(np.arange(len(elements)))].reshape(1, -1)

        return replace(tensor, read=read_bias)

    return transform


def expert_half(half: int) -> Transform:
    """Take the upper (0) or the lower (1) half of the rows of each expert."""

    def transform(tensor: Tensor) -> Tensor:
        experts, height, columns = _halved(tensor)
        shape = (experts, height, columns)
        return _select_rows(tensor, shape, lambda rows: rows + (rows // height + half) * height)

    return transform


def alternate_rows(tensor: Tensor, first: int) -> Tensor:
    """Take the even (0) or the odd (1) rows of each expert."""
    taken = _select_rows(tensor, _halved(tensor), lambda rows: 2 * rows + first)
    return replace(taken, grain=max(1, tensor.grain // 2))


def stack_experts(tensors: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Join `experts.0.NAME`, `experts.1.NAME` and so on into one tensor, `experts.NAME`."""
    joined: dict[str, Tensor] = {}
    groups: dict[tuple[str, str], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts\.)([0-9]+)\.(.*)", name):
            groups.setdefault((match[1], match[3]), {})[match[2]] = tensor
        else:
            joined[name] = tensor
    for (prefix, rest), group in groups.items():
        model = next(iter(group.values()))
        for number in map(str, range(len(group))):
            part = group.get(number)
            if part is None or (part.shape, part.format) != (model.shape, model.format):
                raise FormatError(
                    f"{origin}: the tensor {f'{prefix}{number}.{rest}'!r} is missing, or differs "
                    "from the other experts' in its shape or type."
                )
        if prefix + rest in joined:
            raise FormatError(f"{origin} has both {prefix + rest!r} and {model.origin!r}.")
        joined[prefix + rest] = _stacked([group[str(number)] for number in range(len(group))])
    return joined


def _stacked(parts: list[Tensor]) -> Tensor:
    height = parts[0].rows

    def read(first: int, count: int) -> Rows:
        pieces, end = [], first + count
        while first < end:
            part, row = divmod(first, height)
            pieces.append(parts[part].read(row, min(height - row, end - first)))
            first += len(pieces[-1])
        return np.concatenate(pieces)

    return replace(parts[0], shape=(len(parts), *parts[0].shape), read=read)


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _unpacked(tensor: Tensor) -> Tensor:
    if tensor.format.quantised:
        raise UnsupportedError(
            f"The tensor {tensor.origin!r} is stored as {tensor.format}, but this family needs it "
            "as floats. Use the model's original checkpoint (F32, F16 or BF16), or a GGUF file."
        )
    return tensor


def _halved(tensor: Tensor) -> tuple[int, int, int]:
    if len(tensor.shape) != 3 or tensor.shape[1] % 2:
        raise FormatError(
            f"The tensor {tensor.origin!r} has the shape {list(tensor.shape)}, "
            "but it should hold two matrices for each expert."
        )
    return tensor.shape[0], tensor.shape[1] // 2, tensor.shape[2]


def pick_rows(read: Callable[[int, int], Rows], wanted: NDArray[np.intp]) -> Rows:
    """Read some rows in any order, and few others with them."""
    needed = np.unique(wanted)
    stretches = np.split(needed, np.flatnonzero(np.diff(needed) > _MAX_GAP) + 1)
    if len(stretches) == 1:
        rows = read(int(needed[0]), int(needed[-1] - needed[0]) + 1)
        as_read = len(rows) == len(wanted) and np.array_equal(needed, wanted)
        return rows if as_read else rows[wanted - needed[0]]
    parts = [pick_rows(read, stretch) for stretch in stretches]
    return np.concatenate(parts)[np.searchsorted(needed, wanted)]


def _select_rows(
    tensor: Tensor,
    shape: tuple[int, ...],
    source_of: Callable[[NDArray[np.intp]], NDArray[np.intp]],
) -> Tensor:
    def read(first: int, count: int) -> Rows:
        return pick_rows(tensor.read, source_of(np.arange(first, first + count)))

    return replace(tensor, shape=shape, read=read)
