"""A workload on a virtual clock, whose costs, noise and faults are planted by the test."""

import math
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fucina.device import Contract, Kernel, Launch, Program
from fucina.device.kernel import Grid
from fucina.evidence import gates
from fucina.evidence.compile_only import CompileOnly
from fucina.evidence.limits import Limits
from fucina.evidence.variants import Choices, Risk, Stage, Variant
from fucina.evidence.workload import Cost, Job, Run, Subject, Workload

LIMITS = Limits(1e9, {"f32": 1e9}, 1e-6)


class Clock:
    """Work takes its time × jitter × a slow drift, and now and then the system interrupts it."""

    def __init__(self, seed=0, noise=0.0):
        self.now, self._noise, self._random, self._drift = 100.0, noise, random.Random(seed), 0.0

    def __call__(self):
        return self.now

    def spend(self, seconds):
        draw = self._random
        self._drift = 0.995 * self._drift + draw.gauss(0, self._noise / 4)
        burst = draw.uniform(1, 3) if self._noise and draw.random() < 0.02 else 1
        seconds *= math.exp(self._drift + draw.gauss(0, self._noise)) * burst
        self.now += seconds
        return seconds


class Scripted(Program):
    def __init__(self, launches, clock):
        super().__init__(launches)
        self._clock = clock

    def replay(self):
        self.time_launches()

    def time(self, repeats=1):
        return sum(self.time_launches())

    def time_launches(self):
        return [self._clock.spend(launch.numbers["seconds"]) for launch in self.launches]


class VirtualDevice(CompileOnly):
    name, backend, driver = "virtual", "cpu", None
    compiler = SimpleNamespace(identity="none")

    def __init__(self, clock):
        self.clock = clock

    def record(self, launches):
        self._functions = {(each.kernel.source, each.kernel.text): None for each in launches}
        return super().record(launches)

    def compile(self, kernels):
        pass

    def _record(self, launches, functions):
        return Scripted(launches, self.clock)


def stage(name, *variants, risk=Risk.SAME_BITS):
    first, *others = variants
    rest = (Variant(each, risk, "") for each in others)
    return Stage(name, (Variant(first, Risk.SAME_BITS, ""), *rest), (name,))


class Planted(Workload):
    """`seconds[kernel][variant]` is a launch's time; `losses[stage, variant]` is in dB."""

    round, shortest, length = "a step", 1, 1

    def __init__(self, clock, stages, seconds, losses=(), name="planted"):
        self.device, self.job = VirtualDevice(clock), Job("llm", lambda _: stages, lambda _: ())
        self.subject = Subject(name, "random")
        self.defaults, self.seconds, self.losses = Choices(stages), seconds, dict(losses)

    def start(self, choices):
        return PlantedRun(self, choices)

    def shorten_rounds(self, length):
        self.length = min(max(length, self.shortest), 1)
        return self.length

    def judge(self, a, b, risk, seconds):
        def score(choices):
            return 30 - sum(self.losses.get(pair, 0) for pair in choices.described().items())

        if risk is Risk.SAME_BITS:
            return [gates.same_bits("a step", *({"x": np.array(score(c))} for c in (a, b)))]
        return [gates.at_most("a trained scene", score(a) - score(b), 0.05, "dB lost")]


class PlantedRun(Run):
    def __init__(self, workload, choices):
        launches = [
            Launch(
                Kernel(Contract(name, ()), Path(name)),
                {},
                {"seconds": times[choices.get(name)] * workload.length},
                Grid(),
            )
            for name, times in workload.seconds.items()
        ]
        self._device = workload.device
        self._program = choices.record(self._device, launches)

    def prepare(self):
        pass

    def advance(self):
        self._program.replay()

    def cost(self, launch):
        return Cost(bytes=5e6)  # 5 ms at the limit.
