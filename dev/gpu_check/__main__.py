"""Check a GPU machine, in parts of a few minutes each. The most telling part comes first.

Each result goes to `report.json` as soon as it is known, so a check that is cut short keeps what it
has found. Later calls with the same --output add to that report.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dev.benchmarks.targets import GPU_TARGETS, SPEEDRUN_ACCURACY, SPEEDRUN_SECONDS

from .checkout import ROOT, is_installed, use_checkout
from .report import Outcome, Report

_NEEDED = ["torch", "torchvision", "fvcore", "iopath", "yacs", "tabulate"]
_NEEDED_BY_TESTS = ["pytest", "pytest-xdist", "psutil"]
_DESCRIBE = """
import torch
from toolkit.utils import device
if device.accelerator():
    name = device.describe(device.select("auto"))
    print(f"{device.accelerator_count()} × {name}, torch {torch.__version__}")
"""

# Each part's expression for pytest's -k. Together they select every test that is marked `gpu` once.
TEST_PARTS = {
    "core": "not test_recipes and not test_ranks and not test_capture",
    "capture": "test_capture",
    "ranks": "test_ranks",
    "recipes": "test_recipes and not half_precision and not compiled",
    "precision": "test_recipes and half_precision",
    "compile": "test_recipes and compiled",
}

Figures = dict[str, Any]
Verdict = tuple[str, str]


def run_tests(part: str, report: Report) -> None:
    import pytest

    workers = min(max(len(os.sched_getaffinity(0)) * 3 // 4, 1), 12)
    options = ["-m", "gpu", "-k", TEST_PARTS[part], "-q", "--continue-on-collection-errors"]
    options += [f"--numprocesses={workers}", "--dist=worksteal"]
    status = pytest.main(options, plugins=[report])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        report.add(Outcome("pytest", "FAILED", detail=f"it exited with {int(status)}"))


def _judge_throughput(workload: str, figures: Figures) -> Verdict:
    target = GPU_TARGETS[workload]
    result = "met" if figures["by default"] >= target.ratio else "missed"
    speeds = ", ".join(f"{ratio:.2f}× {how}" for how, ratio in figures.items())
    return result, f"{speeds}; the target is {target.ratio:g}× {target.rival}"


def _judge_determinism(figures: Figures) -> Verdict:
    gains = ", ".join(f"{workload} {ratio:.2f}×" for workload, ratio in figures.items())
    return "measured", f"speed with DETERMINISTIC false: {gains}"


def _judge_speedrun(figures: Figures) -> Verdict:
    is_accurate = figures["accuracy"] is None or figures["accuracy"] >= SPEEDRUN_ACCURACY
    result = "met" if is_accurate and figures["seconds"] < SPEEDRUN_SECONDS else "missed"
    accuracy = f"to {figures['accuracy']:.2%}" if figures["accuracy"] else "on noise"
    return result, f"{figures['seconds']:.2f} s, {accuracy}; the target is {SPEEDRUN_SECONDS:g} s"


# Each part is the benchmark suite of the same name.
BENCHMARK_PARTS: dict[str, Callable[[Figures], Verdict]] = {
    "determinism": _judge_determinism,
    **{workload: functools.partial(_judge_throughput, workload) for workload in GPU_TARGETS},
    "speedrun": _judge_speedrun,
}


def run_benchmark(part: str, rehearsal: bool) -> Outcome:
    """Run a suite and judge its figures. A rehearsal runs a small job on the CPU in its place."""
    suite, started = part, time.monotonic()
    if rehearsal and part == "speedrun":
        suite = "speedrun_rehearsal"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        command = [sys.executable, "-m", "dev.benchmarks", suite, f"--json={path}"]
        command.append(f"--rounds={1 if rehearsal else 3}")
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        seconds = time.monotonic() - started
        if done.returncode:
            return Outcome(
                part, "FAILED", seconds, f"it exited with {done.returncode}", done.stderr
            )
        figures = json.loads(path.read_text())[suite]
    result, detail = BENCHMARK_PARTS[part](figures)
    if rehearsal:
        return Outcome(part, "skipped", seconds, "only rehearsed, on the CPU")
    return Outcome(part, result, seconds, detail, json.dumps(figures))


def main() -> int:
    parts = [*TEST_PARTS, *BENCHMARK_PARTS]
    groups = {"tests": list(TEST_PARTS), "benchmark": list(BENCHMARK_PARTS)}
    parser = argparse.ArgumentParser(prog="python3 -m dev.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", action="extend", choices=[*parts, *groups], help="default: all parts")
    add("--output", type=Path, default=ROOT / "output" / "gpu-check", metavar="DIR")
    add("--stand-in", action="store_true", help="rehearse without a GPU")
    args = parser.parse_args()
    use_checkout()
    if missing := [name for name in _NEEDED + _NEEDED_BY_TESTS if not is_installed(name)]:
        sys.exit(
            f"error: {sys.executable} lacks {', '.join(missing)}. Use a Python with torch, and run "
            "`python3 -m dev.gpu_check.wheels` beforehand on a machine with a network."
        )
    os.environ["TEST_ON_STAND_IN"] = "1" if args.stand_in else ""
    os.environ["PYTHONUNBUFFERED"] = "1"
    script = f"import toolkit.testing.stand_in{_DESCRIBE}" if args.stand_in else _DESCRIBE
    hardware = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    if not hardware:
        sys.exit("error: torch sees no GPU here. To rehearse without one, add --stand-in.")
    report = Report(args.output.absolute() / "report.json")
    os.chdir(ROOT)
    chosen = [part for name in args.only or parts for part in groups.get(name, [name])]
    for part in chosen:
        # pytest's own settings, such as one thread for each test, must not reach the benchmarks.
        environment = dict(os.environ)
        with report.recording(part, hardware):
            if part in TEST_PARTS:
                run_tests(part, report)
            else:
                report.add(run_benchmark(part, args.stand_in))
        os.environ.clear()
        os.environ.update(environment)
    print(f"\n{report.table(chosen)}\n\nThe report is {report.path}")
    return int(report.has_failed(chosen))


if __name__ == "__main__":
    sys.exit(main())
