"""A CPU device whose pool and kernels run in an emulated process, on memory that it shares."""

import mmap
import struct
import subprocess
import tempfile
from types import SimpleNamespace

import numpy as np

from fucina.device import Device, cache
from fucina.device.buffer import ALIGNMENT, round_up
from fucina.device.cpu import CpuDevice
from fucina.device.cpu.backend import CpuProgram
from fucina.errors import DeviceError

MEMORY_BYTES = 2**31


class EmulatedCpu(CpuDevice):
    """Memory is never used twice, so each test opens a device of its own."""

    def __init__(self, machine, threads=2):
        Device.__init__(self)
        self.compiler, self.threads, self.name = machine.compiler, threads, machine.emulator[0]
        command = machine.runner()
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(MEMORY_BYTES)
            self._memory, self._used = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8), 0
            self._process = subprocess.Popen(
                [*command, file.name, str(MEMORY_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            self._start, self._find = self._answer(), self._answer()
        pool = cache.build(
            self.compiler, self.compiler.include_dir / "pool.c", '#include "pool.c"\n'
        )
        create, self._run, self._destroy = (
            self._load(pool, f"pool_{name}") for name in ("create", "run", "destroy")
        )
        self._pool = self._call(create, threads)

    def map_file(self, path):
        return self.upload(np.fromfile(path, np.uint8))

    def free_bytes(self):
        return MEMORY_BYTES - self._used

    def close(self):
        if self._process.poll() is None:
            self._call(self._destroy, self._pool)
        self._process.communicate()

    def run_commands(self, commands, count, seconds=None):
        times = None if seconds is None else self.upload(seconds)
        self._call(self._run, self._pool, commands, count, times.address if times else 0)
        if times:
            seconds[:] = self.read(times)

    def _allocate(self, nbytes):
        assert nbytes < self.free_bytes()
        address = self._start + self._used
        self._used += round_up(nbytes + 1, ALIGNMENT)
        return SimpleNamespace(address=address, nbytes=nbytes)

    def _bytes(self, buffer):
        return self._memory[buffer.address - self._start :][: buffer.nbytes]

    def _write(self, buffer, array):
        self._bytes(buffer)[:] = array.reshape(-1).view(np.uint8)

    def _read(self, array, buffer):
        array.reshape(-1).view(np.uint8)[:] = self._bytes(buffer)

    def _copy(self, target, source):
        self._bytes(target)[:] = self._bytes(source)

    def _place(self, content):
        return self.upload(np.frombuffer(content, np.uint8)).address

    def _load(self, binary, name):
        address = self._call(self._find, *(self._place(f"{s}\0".encode()) for s in (binary, name)))
        assert address, f"{binary} does not load, or does not export {name}"
        return address

    def _record(self, launches, functions):
        operands = [self._place(launch.pack()) for launch in launches]
        table = np.array([*zip(functions, operands, strict=True)], np.uint64)
        return _Program(self, launches, self._place(table.tobytes()))

    def _call(self, function, *arguments):
        self._process.stdin.write(struct.pack("<5Q", function, *(*arguments, 0, 0, 0)[:4]))
        self._process.stdin.flush()
        return self._answer()

    def _answer(self):
        if len(word := self._process.stdout.read(8)) < 8:
            raise DeviceError(f"The emulated process ended with status {self._process.wait()}.")
        return int.from_bytes(word, "little")


class _Program(CpuProgram):
    def __init__(self, device, launches, commands):
        self.launches = tuple(launches)
        self._pool, self._commands = SimpleNamespace(run=device.run_commands), commands
