"""Runs each trial in a process of its own, so that no setting or memory carries over."""

import contextlib
import dataclasses
import importlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from .trial import DEVICE, Trial

Figures = dict[str, Any]

_importers: dict[str, ProcessPoolExecutor] = {}


@contextlib.contextmanager
def _scratch(trial: Trial, figures: Figures) -> Iterator[Trial]:
    """Gives the trial a folder, and afterwards reads its report into `figures`."""
    with tempfile.TemporaryDirectory(prefix="toolkit-bench-") as folder:
        figures["started"] = time.monotonic()
        yield dataclasses.replace(trial, folder=folder)
        result = Path(folder, "result.json")
        if not result.exists():
            raise RuntimeError(f"{trial} failed:\n{Path(folder, 'log').read_text()[-3000:]}")
        figures.update(json.loads(result.read_text()))


def run(contender: str, trial: Trial) -> Figures:
    """Run a trial in a fork of a process that has imported that contender, and no other."""
    if contender not in _importers:
        _importers[contender] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    figures: Figures = {}
    with _scratch(trial, figures) as placed:
        _importers[contender].submit(_fork, contender, placed).result()
    return figures


def _fork(contender: str, trial: Trial) -> None:
    name = f"dev.benchmarks.contenders.{contender}"
    # Importing a peer may probe for GPUs, and a fork of a process that has done so cannot use one.
    importlib.import_module(name if DEVICE == "cpu" else "dev.benchmarks.workloads")
    if contender.endswith(
        "ours"
    ):  # its command line imports this late, which would be in every trial
        importlib.import_module("toolkit.engine")

    def child() -> None:
        os.setpgid(0, 0)
        with open(Path(trial.folder, "log"), "w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        multiprocessing.set_start_method("fork", force=True)
        importlib.import_module(name).train(trial)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()


def run_cold(contender: str, trial: Trial) -> Figures:
    """Run a trial in a new interpreter, imports and all."""
    script = (
        f"from dev.benchmarks.contenders.{contender} import Trial, train; train(Trial.current())"
    )
    figures: Figures = {}
    with _scratch(trial, figures) as placed, open(Path(placed.folder, "log"), "w") as log:
        placed.export()
        subprocess.run([sys.executable, "-c", script], stdout=log, stderr=log, process_group=0)
    return figures


def interleave(
    entries: Mapping[str, tuple[str, Trial]], rounds: int, how: Any = run
) -> dict[str, list[Figures]]:
    """Each entry's figures for each round. The order turns round, to spread any drift."""
    results: dict[str, list[Figures]] = {name: [] for name in entries}
    for number in range(rounds):
        for name in list(entries)[:: -1 if number % 2 else 1]:
            results[name].append(how(*entries[name]))
    return results


def spread(values: Sequence[float], style: str = ".2f") -> str:
    """The median, with the lowest and highest in brackets."""
    return f"{statistics.median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def ratios(ours: Sequence[Figures], theirs: Sequence[Figures]) -> list[float]:
    """Our speed over theirs, round by round."""
    return [a["steps_per_s"] / b["steps_per_s"] for a, b in zip(ours, theirs, strict=True)]
