"""How often `fucina ab` errs on this machine: A against A, and against A made 5% slower.

    .venv/bin/python benchmarks/evidence_noise.py MODEL

Each comparison starts two new runs of the model, as the command does. The slower one does its real
round, and then spins for a twentieth of the time that this took.
"""

import argparse
import statistics
import sys
import time
from collections import Counter

from fucina.device import open_device
from fucina.evidence import contention
from fucina.evidence.ab import start_runs, time_runs
from fucina.evidence.variants import Choices
from fucina.evidence.workload import Run
from fucina.llm.evidence.workload import Round, open_model


class Slowed(Run):
    def __init__(self, run, device, slowdown):
        self._run, self._device, self._slowdown = run, device, slowdown

    def prepare(self):
        self._run.prepare()

    def advance(self):
        start = time.perf_counter()
        self._run.advance()
        self._device.synchronize()
        end = start + (time.perf_counter() - start) * (1 + self._slowdown)
        while time.perf_counter() < end:
            pass

    def cost(self, launch):
        return self._run.cost(launch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()

    findings = {}
    with open_device(options.device, options.threads) as device:
        workload = open_model(options.model, None, device, Round(prompt=8, decode=2))
        choices = Choices(workload.job.stages(device.backend))
        print(f"{device.name}; {options.seconds:g} s a comparison; a round is {workload.round}")
        for slowdown in (0, 0.05):
            timings = []
            with contention.watch(device) as others:
                for _ in range(options.runs):
                    a, b = start_runs(workload, choices, choices)
                    slowed = Slowed(b, device, slowdown)
                    timings.append(time_runs(workload, a, slowed, options.seconds))
            findings[slowdown] = Counter(timing.finding for timing in timings)
            changes = [timing.change.value for timing in timings]
            width = statistics.median(t.change.high - t.change.low for t in timings)
            print(
                f"Planted {slowdown:+.0%}: {dict(findings[slowdown])}; "
                f"measured {min(changes):+.1%} to {max(changes):+.1%}; "
                f"median interval ±{width / 2:.1%}; "
                f"others used {others.other_cores:.2f} cores"
            )
    false_alarms = findings[0]["faster"] + findings[0]["slower"]
    missed = options.runs - findings[0.05]["slower"]
    if max(false_alarms, missed) > options.runs / 10:
        sys.exit(f"{false_alarms} false alarms and {missed} misses: give it more --seconds.")


if __name__ == "__main__":
    main()
