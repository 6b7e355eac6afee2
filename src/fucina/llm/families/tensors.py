"""Turns a checkpoint's tensors into GGUF's. Nothing is read until someone asks for rows."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.formats import F32, Format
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


def rename(
    tensors: Mapping[str, Tensor], names: Mapping[str, Target], prefix: str, origin: str
) -> dict[str, Tensor]:
    """Give every tensor its GGUF name, and refuse one that `names` lacks.

    `names` leaves out `prefix`, which not all checkpoints have, and `.weight` or `.bias`.
    It has `N` for a layer's number. An empty target drops a tensor that holds no weights.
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
                f"{origin} has the tensor {name!r}, which fucina does not compute for this "
                f"family. It knows {', '.join(names)}."
            )
        target = names[stem]
        transforms = {target: _as_it_is} if isinstance(target, str) else target
        for new_stem, transform in transforms.items():
            new_name = new_stem.replace(".N.", f".{number}.") + (pattern[len(stem) :] or ".weight")
            if new_name in renamed:
                raise FormatError(f"{origin} has both {renamed[new_name].origin!r} and {name!r}.")
            renamed[new_name] = transform(tensor)
    return renamed


def constant(origin: str, vector: NDArray[np.float64]) -> Tensor:
    """Make a tensor of values that follow from the settings."""
    row = vector.astype("<f4").view(np.uint8)[np.newaxis]
    return Tensor(origin, vector.shape, F32, lambda first, count: row)


def transposed(tensor: Tensor) -> Tensor:
    """Turn a matrix kept as [inputs, outputs] into [outputs, inputs]. A bias stays as it is."""
    if len(tensor.shape) != 2:
        return tensor

    def read(first: int, count: int) -> Rows:
        elements = tensor.read(0, tensor.rows).view(f"<u{tensor.format.block_bytes}")
        return np.ascontiguousarray(elements[:, first : first + count].T).view(np.uint8)

    return replace(tensor, shape=tensor.shape[::-1], read=read, grain=tensor.shape[1])


def paired(head_size: int) -> Transform:
    """Make neighbours of the outputs that turn together: i and i + head_size / 2 of each head."""

    def source_of(outputs: NDArray[np.intp]) -> NDArray[np.intp]:
        head, within = outputs // head_size, outputs % head_size
        return head * head_size + within // 2 + within % 2 * (head_size // 2)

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
        if len(tensor.shape) != 3 or tensor.shape[1] % 2:
            raise FormatError(
                f"The tensor {tensor.origin!r} has the shape {list(tensor.shape)}, "
                "but it should hold two matrices for each expert."
            )
        experts, both, columns = tensor.shape
        height = both // 2
        shape = (experts, height, columns)
        return _select_rows(tensor, shape, lambda rows: rows + (rows // height + half) * height)

    return transform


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


def _select_rows(
    tensor: Tensor,
    shape: tuple[int, ...],
    source_of: Callable[[NDArray[np.intp]], NDArray[np.intp]],
) -> Tensor:
    def read(first: int, count: int) -> Rows:
        wanted = source_of(np.arange(first, first + count))
        lowest, highest = int(wanted.min()), int(wanted.max())
        return tensor.read(lowest, highest - lowest + 1)[wanted - lowest]

    return replace(tensor, shape=shape, read=read)
