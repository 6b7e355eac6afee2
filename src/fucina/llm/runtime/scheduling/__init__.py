"""Decides what each step computes. It is plain Python, and sees the engine through `Stepper`."""

from fucina.llm.runtime.scheduling.scheduler import Scheduler, Stepper

__all__ = ["Scheduler", "Stepper"]
