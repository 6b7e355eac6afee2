"""Where each layer keeps its part of a page, and of a sequence's recurrent state."""

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from fucina.device import Buffer
from fucina.device.buffer import round_up
from fucina.llm.compiler.stages import DeltaStage, KvCache, QkvStage, Stage
from fucina.llm.kernels.operations import KvLayer, head_page_length

_LEAST_WIDTH = 32  # A model without attention still counts its positions in pages.


class CacheLayout:
    """A page holds every layer's keys and values, and a row of states every layer's state.

    A kernel sees the pool as layers that are all like its own. So each layer starts at a multiple
    of its own width, and a page's width is a multiple of them all. Widths count a position's keys.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        caches = [stage.cache for stage in stages if isinstance(stage, QkvStage) and stage.key]
        self._starts: dict[KvCache, int] = {}
        end = 0
        for cache in sorted(caches, key=_width, reverse=True):
            self._starts[cache] = round_up(end, _width(cache))
            end = self._starts[cache] + _width(cache)
        self._page_width = round_up(end, math.lcm(*map(_width, caches))) or _LEAST_WIDTH

        self.first_of_state: dict[DeltaStage, int] = {}
        self.state_length = 0
        for stage in stages:
            if isinstance(stage, DeltaStage):
                self.first_of_state[stage] = self.state_length
                self.state_length += stage.rule.heads.state_length

    def page_length(self, dtype: DTypeLike) -> int:
        return 2 * head_page_length(self._page_width, dtype)

    def layer(self, pool: Buffer, cache: KvCache) -> KvLayer:
        heads, width = cache.heads, _width(cache)
        shape = (self._page_width // width, 2, heads.kv, head_page_length(heads.size, pool.dtype))
        return KvLayer(pool.view((pool.shape[0], *shape)), self._starts[cache] // width, heads)


def _width(cache: KvCache) -> int:
    return cache.heads.kv * cache.heads.size
