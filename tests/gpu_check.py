"""The whole GPU check and benchmark, with only the engine's packages: `python -m tests.gpu_check [FOLDER]`.

Each part runs in a process of its own, so that it starts with the card empty, and writes FOLDER/PART.json.
"""

import importlib.util
import json
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

LIMIT_SECONDS = 470
TESTS = ["-m", "pytest", "-q", "tests/kame_engine/kernels", "tests/kame_engine/runtime/test_gpu.py", "-k", "not sm_80"]
BENCHMARKS = {
    "one-call": ({}, {"calls": 1, "against_moshi": bool(importlib.util.find_spec("moshi"))}),
    "40-calls": ({}, {"calls": 40}),
    "80-calls-int8": ({"kv_dtype": "int8"}, {"calls": 80}),
}


def benchmark(name, folder):
    from kame_engine.bench.report import print_results
    from kame_engine.bench.suite import BenchOptions, run_bench
    from kame_engine.options import ModelOptions

    model, bench = BENCHMARKS[name]
    results = run_bench(ModelOptions("random:7b", device="cuda", **model), BenchOptions(**bench))
    print_results(results)
    (folder / f"{name}.json").write_text(json.dumps(asdict(results), indent=2))


def check(folder):
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA GPU. Run this on a machine with one.")
    folder.mkdir(parents=True, exist_ok=True)
    parts = {"tests": TESTS} | {name: ["-m", "tests.gpu_check", folder, name] for name in BENCHMARKS}
    deadline, outcomes = time.monotonic() + LIMIT_SECONDS, {}
    for name, arguments in parts.items():
        try:
            status = subprocess.run([sys.executable, *arguments], timeout=deadline - time.monotonic()).returncode
            outcomes[name] = "failed" if status else "passed"
        except subprocess.TimeoutExpired:
            outcomes[name] = "out of time; compiled kernels are kept, so a second run is faster"
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    results_folder = Path(sys.argv[1] if sys.argv[1:] else "gpu-results")
    if sys.argv[2:]:
        benchmark(sys.argv[2], results_folder)
    else:
        check(results_folder)
