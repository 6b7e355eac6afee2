"""llama.cpp's presets: a format for most matrices, and more bits for a few, by role and depth."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fucina.llm import formats as f
from fucina.llm.formats import Format


@dataclass(frozen=True)
class Place:
    """Where a matrix stands. `sharing` query heads have one head of keys and values."""

    layer: int
    layers: int
    sharing: int


Where = Callable[[Place], bool]


def _everywhere(place: Place) -> bool:
    return True


def _shared_widely(place: Place) -> bool:
    return place.sharing >= 4


def _first_eighth(place: Place) -> bool:
    return place.layer < place.layers // 8


def _half(place: Place) -> bool:
    """The first and the last eighth of the layers, and every third between."""
    after = place.layer - place.layers // 8
    return after < 0 or place.layer >= 7 * place.layers // 8 or after % 3 == 2


@dataclass(frozen=True)
class Mix:
    bulk: Format
    promotions: tuple[tuple[str, Format, Where], ...] = ()
    """The first that has a matrix's role, as GGUF names it, and holds for its place decides."""
    head: Format = f.Q6_K

    def format_of(self, name: str, layers: int, sharing: int) -> Format:
        match = re.fullmatch(r"blk\.([0-9]+)\.(\w+?)(_exps|_shexp)?\.weight", name)
        if match is None:
            return self.bulk
        place = Place(int(match[1]), layers, sharing)
        for role, format, where in self.promotions:
            if match[2] == role and where(place):
                return format
        return self.bulk


_V, _QKV, _OUT, _DOWN = "attn_v", "attn_qkv", "attn_output", "ffn_down"
_IQ4 = (_V, f.Q5_K, _shared_widely), (_DOWN, f.Q5_K, _first_eighth)
_MEDIUM = (_V, f.Q6_K, _half), (_DOWN, f.Q6_K, _half)

MIXES = {
    **{each.name: Mix(each, head=each) for each in (f.F32, f.F16, f.BF16, f.Q8_0)},
    "Q6_K": Mix(f.Q6_K),
    "Q5_K_M": Mix(f.Q5_K, (*_MEDIUM, (_QKV, f.Q6_K, _everywhere))),
    "Q5_K_S": Mix(f.Q5_K),
    "Q5_1": Mix(f.Q5_1),
    "Q5_0": Mix(f.Q5_0),
    "Q4_K_M": Mix(f.Q4_K, (*_MEDIUM, (_QKV, f.Q5_K, _everywhere))),
    "Q4_K_S": Mix(f.Q4_K, ((_V, f.Q5_K, lambda at: at.layer < 4), (_DOWN, f.Q5_K, _first_eighth))),
    "Q4_1": Mix(f.Q4_1),
    "Q4_0": Mix(f.Q4_0, head=f.Q8_0),
    "IQ4_NL": Mix(f.IQ4_NL, _IQ4),
    "IQ4_XS": Mix(f.IQ4_XS, _IQ4),
    "Q3_K_L": Mix(
        f.Q3_K,
        (*((role, f.Q5_K, _everywhere) for role in (_V, _OUT, _DOWN)), (_QKV, f.Q4_K, _everywhere)),
    ),
    "Q3_K_M": Mix(
        f.Q3_K,
        (
            (_V, f.Q5_K, lambda at: at.layer < 2),
            (_DOWN, f.Q5_K, lambda at: at.layer < at.layers // 16),
            *((role, f.Q4_K, _everywhere) for role in (_V, _QKV, _OUT, _DOWN)),
        ),
    ),
    "Q3_K_S": Mix(f.Q3_K),
    "Q2_K": Mix(
        f.Q2_K,
        ((_V, f.Q4_K, _shared_widely), *((r, f.Q3_K, _everywhere) for r in (_V, _OUT, _DOWN))),
    ),
    "Q2_K_S": Mix(f.Q2_K, ((_V, f.Q4_K, _shared_widely), (_DOWN, f.Q4_K, _first_eighth))),
}

SHORT_BLOCKS = {
    f.Q2_K: f.IQ4_NL,
    f.Q3_K: f.IQ4_NL,
    f.IQ4_XS: f.IQ4_NL,
    f.Q4_K: f.Q5_0,
    f.Q5_K: f.Q5_1,
    f.Q6_K: f.Q8_0,
}
"""What stands in where rows do not divide by 256. Each takes as many bytes as llama.cpp's does."""

ONE_BIT_LESS = {f.Q6_K: f.Q5_K, f.Q5_K: f.Q4_K, f.Q4_K: f.Q3_K, f.Q3_K: f.Q2_K}
