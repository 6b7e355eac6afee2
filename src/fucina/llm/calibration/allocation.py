"""Chooses the formats that lose least within a size."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fucina.errors import InputError
from fucina.llm.artifact import Blueprint
from fucina.llm.artifact.plan import Choice
from fucina.llm.calibration.sensitivity import Costs
from fucina.llm.families import Tensor
from fucina.llm.formats import Format
from fucina.llm.gguf.layout import ALIGNMENT, aligned, stored_bytes
from fucina.llm.quantiser import SEARCHED
from fucina.sizes import format_bytes


class Budget:
    """The bytes that a file of `size` leaves for the tensors whose formats are not fixed."""

    def __init__(self, blueprint: Blueprint, size: int) -> None:
        self._blueprint, self.size = blueprint, size
        self.options = {
            name: _sizes_by_format(blueprint.source.tensors[name])
            for name, choice in blueprint.choices.items()
            if not choice.fixed
        }
        """The formats that each of those can have, each with its bytes."""
        cheapest = {name: min(sizes, key=sizes.__getitem__) for name, sizes in self.options.items()}
        # The header names each tensor's format, so a choice can lengthen it, and its padding.
        self._least = self._with(cheapest, {}).size() + ALIGNMENT
        for name, sizes in self.options.items():
            self._least += max(len(format.name) for format in sizes) - len(cheapest[name].name)

    @property
    def possible(self) -> bool:
        return self.size >= self._least

    def require_possible(self) -> None:
        if not self.possible:
            raise InputError(
                f"{self._blueprint.source.name} does not fit in {format_bytes(self.size)} "
                f"({self.size:,} bytes). With the smallest format that each tensor can have, it "
                f"takes {format_bytes(self._least)} ({self._least:,} bytes)."
            )

    def spend(self, costs: Costs) -> Blueprint:
        return self._with(allocate(self.options, costs, self.size - self._least), costs)

    def _with(self, formats: Mapping[str, Format], costs: Costs) -> Blueprint:
        def choice(name: str, format: Format) -> Choice:
            cost = costs[name][format] if costs else 0  # Every reason takes as many bytes.
            return Choice(
                format, f"measured: it adds about {min(cost, 9):.6f} to the KL divergence"
            )

        choices = {name: choice(name, format) for name, format in formats.items()}
        return replace(self._blueprint, choices=self._blueprint.choices | choices)


def _sizes_by_format(tensor: Tensor) -> dict[Format, int]:
    formats = [format for format in SEARCHED if tensor.shape[-1] % format.block_size == 0]
    return {each: aligned(stored_bytes(tensor.shape, each)) for each in (*formats, tensor.format)}


def allocate(
    sizes: Mapping[str, Mapping[Format, int]], costs: Costs, spare: int
) -> dict[str, Format]:
    """From the smallest formats, always buy what saves most for a byte, while anything fits."""
    options = [(name, format) for name in sizes for format in sizes[name]]
    places = {name: place for place, name in enumerate(sizes)}
    owners = np.array([places[name] for name, _ in options], np.intp)
    size = np.array([sizes[name][format] for name, format in options], np.int64)
    cost = np.array([costs[name][format] for name, format in options])
    # For each tensor, the index of its option: at first the smallest, and of those the best.
    ranked = np.lexsort((cost, size, owners))
    chosen = ranked[np.unique(owners[ranked], return_index=True)[1]]
    while True:
        price, saving = size - size[chosen[owners]], cost[chosen[owners]] - cost
        worth = np.where((price > 0) & (price <= spare), saving / np.maximum(price, 1), 0)
        if not worth.max(initial=0) > 0:
            return dict(options[index] for index in chosen)
        best = worth.argmax()
        chosen[owners[best]] = best
        spare -= price[best]
