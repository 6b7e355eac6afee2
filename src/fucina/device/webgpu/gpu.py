"""What the host code of WGSL kernels may know of their device."""

from fucina.device.base import Device

FEATURES = {
    "subgroups": "subgroup",
    "f16": "shader-f16",
    "float-atomics": "shader-float32-atomic",
    "timestamps": "timestamp-query",
}
"""What an adapter may lack, with `wgpu`'s name for each."""

WORKGROUP_BYTES = 32 << 10
MOST_BUFFERS = 29
"""Apple's limits, which hold on every adapter. Of 31 buffers, two are for sizes and scalars."""

_STANDINGS = {
    "Vulkan": "Its kernels have passed on lavapipe and an H100, and were tried on no other GPU.",
    "Metal": "Its kernels have never been run on Metal, only through Vulkan.",
}


class WebGpu(Device):
    backend = "webgpu"
    api: str
    """`Metal` or `Vulkan`."""
    features: frozenset[str]
    most_threads: int
    """Of a workgroup."""
    lanes: range
    """The sizes that a subgroup may have. The driver picks one for each kernel."""

    @property
    def standing(self) -> str:
        return f"{_STANDINGS[self.api]} `fucina check --device webgpu` tests them here."
