"""The variants of a language model's step, on each backend. A stage's first is its default."""

import re
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from fucina.device import Device
from fucina.errors import InputError
from fucina.evidence import stored
from fucina.evidence.variants import LAUNCH, Choices, Risk, Stage, Variant

JOB_NAME = "llm"
_chosen: WeakKeyDictionary[Device, Choices] = WeakKeyDictionary()

_PRODUCTS = {
    "cpu": ("product", "project_qkv"),
    "cuda": ("matvec", "matmul", "to_halves"),
    "webgpu": ("matvec", "matmul", "prepare_inputs"),
}
_ATTENTION = {
    "cpu": ("attend", "project_qkv"),
    "cuda": ("attend_tokens", "attend_runs", "attend_plain", "find_runs", "store_heads"),
    "webgpu": ("attend", "merge_attention", "store_heads"),
}
_FUSION = (
    Variant("on", Risk.REORDERED_SUMS, "norms, gates and residuals inside their products"),
    Variant("off", Risk.REORDERED_SUMS, "a launch for each norm, gate and residual of a product"),
)
_KV = (
    Variant("f16", Risk.LOWER_PRECISION, "keys and values in float16"),
    Variant("f32", Risk.SAME_BITS, "keys and values in float32"),
    Variant("q8_0", Risk.LOWER_PRECISION, "keys and values in blocks of eight-bit codes"),
)


def _sizes(sizes: Iterable[int], risk: Risk, summary: str) -> tuple[Variant, ...]:
    return tuple(Variant(str(size), risk, summary.format(size)) for size in sizes)


_TILES = {
    "cpu": (
        Stage(
            "product_tile",
            _sizes((64, 32, 128), Risk.SAME_BITS, "{} tokens share one pass over the weights"),
            _PRODUCTS["cpu"],
        ),
        Stage(
            "attention_tile",
            _sizes((128, 64, 256), Risk.REORDERED_SUMS, "{} positions in a piece of a softmax"),
            ("attend",),
        ),
    ),
    "cuda": (
        Stage(
            "product_tile",
            _sizes((128, 64, 32), Risk.REORDERED_SUMS, "up to {} tokens in a block of a product"),
            ("matmul",),
        ),
        Stage(
            "matvec_threads",
            (
                Variant("auto", Risk.REORDERED_SUMS, "512 threads for long rows, else 256"),
                Variant("256", Risk.REORDERED_SUMS, "two blocks of 256 on a multiprocessor"),
            ),
            ("matvec",),
        ),
    ),
    "webgpu": (
        Stage(
            "product_tile",
            _sizes((64, 32), Risk.SAME_BITS, "{} tokens in a workgroup of a product"),
            ("matmul",),
        ),
        Stage(
            "matvec_threads",
            (
                Variant("auto", Risk.REORDERED_SUMS, "256 threads; on Vulkan, 512 for few rows"),
                *_sizes((512, 128, 256), Risk.REORDERED_SUMS, "up to {} threads for 32 rows"),
            ),
            ("matvec",),
        ),
        Stage(
            "codes",
            (
                Variant("spliced", Risk.REORDERED_SUMS, "a code's bits are put into a float's"),
                Variant("converted", Risk.REORDERED_SUMS, "a code is converted from an integer"),
            ),
            ("matvec", "matmul"),
        ),
    ),
}


def stages(backend: str) -> tuple[Stage, ...]:
    return (
        LAUNCH,
        Stage("fusion", _FUSION, (*_PRODUCTS[backend], "blend")),
        Stage("kv", _KV, _ATTENTION[backend], option="--kv"),
        *_TILES[backend],
    )


def choose(device: Device) -> Choices:
    """Return what an audit stored for the device, with the device's own `variants` on top."""
    if device not in _chosen:  # Loading asks several times, and should give its notices once.
        choices = stored.choose(JOB_NAME, stages(device.backend), device, device.variants)
        if "kv" in choices.names:
            raise InputError(f"Here the variant of kv is chosen with `--kv {choices['kv']}`.")
        folder = Path(__file__).parent / device.backend
        choices.require_kernels(_kernel_names(folder) if choices.edits else ())
        _chosen[device] = choices
    return _chosen[device]


def _kernel_names(folder: Path) -> set[str]:
    """Return the names that a user's edited source may stand in for."""
    if shaders := {path.stem: path.read_text(encoding="utf-8") for path in folder.glob("*.wgsl")}:
        return {name for name, text in shaders.items() if f"\nfn {name}()" in text}
    sources = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.c*"))
    return set(re.findall(r"KERNEL void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", sources))
