"""Shares a device between models."""

import os
import threading

MAX_THREADS = 4
"""Small models wait for memory, so more threads only take cores from the calls."""


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else min(allowed, MAX_THREADS)


class Cores:
    """On a CPU, jobs take turns, first come first served: each uses every core, so two at once only slow each other."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._changed = threading.Condition()
        self._issued = self._serving = 0

    def __enter__(self) -> None:
        with self._changed:
            ticket = self._issued
            self._issued += 1
            self._changed.wait_for(lambda: self._shared or self._serving == ticket)

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._serving += 1
            self._changed.notify_all()

    def give_way(self) -> None:
        """Let everyone who waits go first."""
        self.__exit__()
        self.__enter__()
