"""What the host code of CUDA kernels may know of their device."""

from fucina.device.base import Device
from fucina.device.kernel import ContractError, Launch

_MOST_THREADS = 1024
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)


class Gpu(Device):
    backend = "cuda"
    multiprocessors: int
    shared_bytes: int
    """The most shared memory, static and dynamic together, that one block may have."""
    capability: tuple[int, int]
    hopper: bool
    """Whether kernels may use what came with compute capability 9.0; they then see `HOPPER`."""

    @property
    def warpgroups(self) -> bool:
        """Whether kernels may use `warpgroup_mma`."""
        return self.hopper and self.capability == (9, 0)

    @property
    def standing(self) -> str:
        if self.capability == (9, 0):
            return "The kernels are tested and measured on Hopper, on Linux."
        return (
            "The kernels have run only on Hopper, also with its features off, and never on "
            f"sm_{self.capability[0]}{self.capability[1]}. `fucina check` tests them here."
        )

    def _blocks(self, launch: Launch) -> tuple[int, int, int]:
        """Return the three dimensions of a launch's grid, which must be within the limits."""
        grid = launch.grid
        x, y, z = (*grid.blocks, 1, 1)[:3]
        if (
            not all(1 <= size <= most for size, most in zip((x, y, z), _MOST_BLOCKS, strict=True))
            or not 1 <= grid.threads <= _MOST_THREADS
            or grid.shared_bytes > self.shared_bytes
        ):
            raise ContractError(f"{launch.kernel.name}: {self.name} cannot launch {grid}")
        return x, y, z
