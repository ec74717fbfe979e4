"""`python -m tests.soak [SCENARIO...]`: prints a Markdown table, and exits with 1 if a check failed."""

import argparse
import multiprocessing
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.soak import scenarios
from tests.soak.callers import TRANSPORTS
from tests.soak.findings import table
from tests.support.browser import build_page


def main():
    names = [*scenarios.REAL_TIME, *scenarios.BATCH]
    parser = argparse.ArgumentParser("python -m tests.soak", description="Run it as root, on a quiet Linux machine.")
    parser.add_argument("scenario", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--transport", action="append", choices=TRANSPORTS, help="for the faults; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenario) - set(names):
        parser.error(f"there is no scenario {unknown.pop()}; choose from {', '.join(names)}")
    chosen = [name for name in names if name in (arguments.scenario or names)]
    if lacking := [program for program in ("ip", "nft", "livekit-server") if not shutil.which(program)]:
        parser.error(f"put {' and '.join(lacking)} on PATH; they come with iproute2, nftables and .ci/run")
    build_page()

    began = time.monotonic()
    findings = _run(chosen, arguments.transport or list(TRANSPORTS))
    passed, failed = sum(finding.passed for finding in findings), sum(finding.failed for finding in findings)
    print(table(findings))
    print(f"\nOf {len(findings)} checks, {passed} passed and {failed} failed, in {time.monotonic() - began:.0f} s.")
    return bool(failed)


def _run(names, transports):
    real_time = [name for name in names if name in scenarios.REAL_TIME]
    batch = [name for name in names if name in scenarios.BATCH and name != scenarios.BACKGROUND]
    with _pool(1) as background, _pool(2) as pool:
        runs = [background.submit(scenarios.run_batch, name) for name in names if name == scenarios.BACKGROUND]
        findings = pool.submit(scenarios.run_real_time, real_time, transports).result() if real_time else []
        runs += [pool.submit(scenarios.run_batch, name) for name in batch]
    return findings + [finding for run in runs for finding in run.result()]


def _pool(size):
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


if __name__ == "__main__":
    sys.exit(main())
