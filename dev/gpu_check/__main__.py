"""Run the GPU tests and then the benchmark, going on after any failure, and report them all."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .checkout import ROOT, is_installed, use_checkout

_NEEDED = [
    "torch",
    "torchvision",
    "fvcore",
    "iopath",
    "yacs",
    "tabulate",
    "pytest",
    "pytest-xdist",
    "psutil",
]
_DESCRIBE = """
import torch
from toolkit.utils import device
if device.accelerator():
    name = device.describe(device.select("auto"))
    print(f"{device.accelerator_count()} × {name}, torch {torch.__version__}")
"""


@dataclasses.dataclass
class Outcome:
    """A row of the report.

    `result` is `passed`, `FAILED` or `skipped`. For a speed target that was measured, it is `met`
    or `missed`.
    """

    name: str
    result: str
    seconds: float = 0.0
    detail: str = ""


def run_tests(folder: Path) -> list[Outcome]:
    """Run the tests marked `gpu`, write pytest's report in `folder`, and return their outcomes."""
    report = folder / "tests.xml"
    report.unlink(missing_ok=True)
    workers = min(max(len(os.sched_getaffinity(0)) * 3 // 4, 2), 12)
    options = ["-m", "gpu", "-q", "--continue-on-collection-errors", f"--junitxml={report}"]
    options += [f"--numprocesses={workers}", "--dist=worksteal"]
    status = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=ROOT).returncode
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = sorted(map(_test_outcome, cases), key=lambda outcome: outcome.name)
    if status and all(outcome.result != "FAILED" for outcome in outcomes):
        outcomes.append(Outcome("pytest", "FAILED", detail=f"it exited with {status}"))
    return outcomes


def _test_outcome(case: ElementTree.Element) -> Outcome:
    outcome = Outcome(case.attrib["name"], "passed", round(float(case.get("time", 0)), 1))
    for part in case:
        if part.tag in ("failure", "error", "skipped"):
            outcome.result = "skipped" if part.tag == "skipped" else "FAILED"
            outcome.detail = part.get("message", "").strip().partition("\n")[0][:100]
    return outcome


def run_benchmarks(folder: Path, rehearsal: bool) -> list[Outcome]:
    """Measure each speed target, write the figures in `folder`, and return the outcomes.

    A `rehearsal` runs small jobs on the CPU, which show only that the benchmarks work.
    """
    from dev.benchmarks.targets import GPU_TARGETS, SPEEDRUN_SECONDS

    outcomes = []
    for workload, target in GPU_TARGETS.items():
        suite, rounds = ("convnet", 1) if rehearsal else (workload, 3)
        options = [suite, f"--rounds={rounds}", f"--against={target.against}"]
        outcome, figures = _measure(f"{workload}: {target.text}", options, folder, rehearsal)
        if figures:
            rival, ratio = min(figures["speed_over"].items(), key=lambda pair: pair[1])
            outcome.result = "met" if ratio >= target.ratio else "missed"
            outcome.detail = f"{ratio:.2f}× {rival}"
        outcomes.append(outcome)
    name = f"cifar10/speedrun: under {SPEEDRUN_SECONDS:g} s of training"
    suite = "speedrun_rehearsal" if rehearsal else "speedrun"
    outcome, figures = _measure(name, [suite], folder, rehearsal)
    if figures:
        outcome.result = "met" if figures["seconds"] < SPEEDRUN_SECONDS else "missed"
        accuracy = f"to {figures['accuracy']:.2%}" if figures["accuracy"] else "on noise"
        outcome.detail = f"{figures['seconds']:.2f} s, {accuracy}"
    return [*outcomes, outcome]


def _measure(
    name: str, options: list[str], folder: Path, rehearsal: bool
) -> tuple[Outcome, dict[str, Any]]:
    """Run the benchmark suite `options[0]`, and return its outcome and its figures.

    The figures are empty after a failure or a rehearsal.
    """
    path, started = folder / f"{options[0]}.json", time.monotonic()
    path.unlink(missing_ok=True)
    command = [sys.executable, "-m", "dev.benchmarks", *options, f"--json={path}"]
    status = subprocess.run(command, cwd=ROOT).returncode
    seconds = round(time.monotonic() - started, 1)
    if status:
        return Outcome(name, "FAILED", seconds, f"it exited with {status}"), {}
    if rehearsal:
        return Outcome(name, "skipped", seconds, "only rehearsed, on the CPU"), {}
    return Outcome(name, "passed", seconds), json.loads(path.read_text())[options[0]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--output", type=Path, default=ROOT / "output" / "gpu-check")
    args = parser.parse_args()
    started = time.monotonic()
    use_checkout()
    if missing := [name for name in _NEEDED if not is_installed(name)]:
        sys.exit(
            f"error: {sys.executable} lacks {', '.join(missing)}. Name a Python with torch as "
            "PYTHON=..., and run `make gpu-wheels` beforehand on a machine with a network."
        )
    os.environ["TEST_ON_STAND_IN"] = "1" if args.stand_in else ""
    script = "import toolkit.testing.stand_in" * args.stand_in + _DESCRIBE
    hardware = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    if not hardware:
        sys.exit("error: torch sees no GPU here. To rehearse without one, add ARGS=--stand-in.")
    folder = args.output.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = run_tests(folder) if args.only != "benchmark" else []
    outcomes += run_benchmarks(folder, args.stand_in) if args.only != "tests" else []

    from tabulate import tabulate

    seconds, failed = (
        round(time.monotonic() - started),
        [o for o in outcomes if o.result == "FAILED"],
    )
    rows = [dataclasses.asdict(outcome) for outcome in outcomes]
    report = {"hardware": hardware, "seconds": seconds, "failed": len(failed), "outcomes": rows}
    (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    print(f"\n{tabulate(rows, 'keys')}\n\n{hardware}: {len(failed)} failed, in {seconds} s.")
    print(f"The report is {folder / 'report.json'}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
