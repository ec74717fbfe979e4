"""Every scenario by name, each run in a network namespace."""

import asyncio
import io
import os
import sys
import threading
import time
import traceback
from contextlib import contextmanager, redirect_stdout

from tests.soak import endurance, faults, isolation, length, restart
from tests.soak.findings import Finding
from tests.support.network import Network

REAL_TIME = {
    "engine-stall": faults.Faults.engine_stall,
    "agent-stall": faults.Faults.agent_stall,
    "agent-freeze": faults.Faults.agent_freeze,
    "client-stall": faults.Faults.client_stall,
    "drift": faults.Faults.drift,
    "loss": faults.Faults.loss,
    "mute": faults.Faults.mute,
    "two-people": faults.Faults.two_people,
    "overload": faults.Faults.overload,
}
"""These time audio, so they run first, one at a time."""
BATCH = {
    "hour": endurance.hour,
    "calls": endurance.many_calls,
    "length": length.length,
    "restart": restart.restart,
    "isolation": isolation.isolation,
}
"""These run two at a time, longest first."""
BACKGROUND = "hour"
"""It starts at once, and gets only the CPU that the others leave."""


def run_real_time(names, transports):
    with _isolated("faults") as findings, faults.Faults.start(transports) as bench:
        for name in names:
            findings += _attempt(name, lambda name=name: REAL_TIME[name](bench))
    return findings


def run_batch(name):
    if name == BACKGROUND:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with _isolated(name) as findings:
        findings += _attempt(name, lambda: asyncio.run(BATCH[name]()))
    return findings


@contextmanager
def _isolated(name):
    """The servers' logs are shown only if something failed, and a traceback in them is a failure."""
    findings, logs = [], io.StringIO()
    with Network().inside(), redirect_stdout(logs):
        yield findings
    if "Traceback" in logs.getvalue():
        findings.append(Finding(name, "the servers' logs", "a traceback", False))
    if any(finding.failed for finding in findings):
        print(logs.getvalue(), file=sys.stderr)


def _attempt(name, scenario):
    began = time.monotonic()
    try:
        with _hiccups() as hiccups:
            findings = scenario()
    except Exception as error:
        traceback.print_exc()
        findings = [Finding(name, "the scenario itself", f"stopped by {type(error).__name__}", False)]
    took, noise = time.monotonic() - began, 1000 * max(hiccups)
    print(f"{name} took {took:.0f} s; the machine kept an idle thread waiting up to {noise:.0f} ms", file=sys.stderr)
    print(*(finding.row for finding in findings), sep="\n", file=sys.stderr)
    return findings


@contextmanager
def _hiccups():
    """How late a timer fires, which tells a busy machine from a fault of the product."""
    lateness, over = [0], threading.Event()

    def watch():
        while (due := time.monotonic() + 0.02) and not over.wait(0.02):
            lateness.append(time.monotonic() - due)

    threading.Thread(target=watch).start()
    try:
        yield lateness
    finally:
        over.set()
