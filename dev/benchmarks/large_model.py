"""`python -m dev.benchmarks.large_model`: each rank's peak memory in every phase of a sharded run.

It runs on CPU ranks under Linux, whose count of a process's peak resident memory can be reset.
"""

import argparse
import importlib
import json
import multiprocessing
import re
import shutil
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn

from toolkit.config import load_config
from toolkit.data import DATASET_REGISTRY
from toolkit.engine import HOOK_REGISTRY, DefaultTrainer, HookBase, default_setup, launch
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import comm

CONFIG = Path(__file__).with_suffix(".yaml")
PERIODIC = "model_0000002.pth"

_peaks: dict[str, float] = {}


@MODEL_REGISTRY.register()
def bench_stack(blocks: int, width: int) -> nn.Module:
    hidden = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(blocks))
    return nn.Sequential(nn.Linear(8, width), *hidden, nn.Linear(width, 2))


@DATASET_REGISTRY.register()
def bench_points(size: int) -> torch.utils.data.TensorDataset:
    points = torch.randn(size, 8)
    return torch.utils.data.TensorDataset(points, (points[:, 0] > 0).long())


def _take_peak() -> float:
    """The most MiB that this process has had resident since the last call."""
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kibibytes) / 1024


def _end_phase(name: str) -> None:
    _peaks[name] = max(_peaks.get(name, 0), _take_peak())


@HOOK_REGISTRY.register(name="bench_phases")
class Phases(HookBase):
    """Tells the phases of the config's four steps apart, by what lies between its calls."""

    def before_step(self) -> None:
        saves = {2: "best save", 3: "periodic save"}
        _end_phase(saves.get(self.trainer.iter, "training, with EMA"))

    def after_step(self) -> None:
        _end_phase("training, with EMA")

    def after_eval(self, results: object) -> None:
        _end_phase("validation")

    def after_train(self) -> None:
        _end_phase("final save and test")


def _rank(phase: str, options: list[str], resume_from: str | None, report: Path) -> None:
    cfg = load_config(CONFIG, options)
    default_setup(cfg)
    _take_peak()
    idle = _take_peak()
    if phase == "--eval-only":
        DefaultTrainer.test(cfg)
        _end_phase(phase)
    else:
        trainer = DefaultTrainer(cfg, resume_from=resume_from)
        _end_phase(phase)
        if phase == "build":
            trainer.train()
    ranks = comm.all_gather({name: peak - idle for name, peak in _peaks.items()})
    if comm.is_main_process():
        report.write_text(json.dumps({name: max(each[name] for each in ranks) for name in _peaks}))


def _job(ranks: int, phase: str, options: list[str], resume_from: str | None) -> dict[str, float]:
    """The highest peak of any rank above its idle self, in MiB, by phase."""
    with tempfile.TemporaryDirectory(prefix="toolkit-bench-") as folder:
        report = Path(folder, "peaks.json")
        arguments = phase, ["OUTPUT_DIR", folder, *options], resume_from, report
        job = multiprocessing.get_context("fork").Process(
            target=launch, args=(_rank, ranks), kwargs={"args": arguments, "start_method": "fork"}
        )
        job.start()
        job.join()
        if job.exitcode:
            raise RuntimeError(f"The job for {phase} on {ranks} rank(s) failed.")
        return dict(json.loads(report.read_text()))


def measure(
    counts: list[int], blocks: int, width: int, folder: Path
) -> dict[int, dict[str, float]]:
    """Peaks by rank count and phase. Each count also resumes the run of the one before it."""
    size = ["MODEL.ARGS.blocks", str(blocks), "MODEL.ARGS.width", str(width)]
    peaks: dict[int, dict[str, float]] = {}
    for ranks in counts:
        run = folder / str(ranks)
        peaks[ranks] = _job(ranks, "build", [*size, "OUTPUT_DIR", str(run)], None)
        weights = [*size, "MODEL.WEIGHTS", str(run / "model_final.pth")]
        peaks[ranks] |= _job(ranks, "MODEL.WEIGHTS", weights, None)
        peaks[ranks] |= _job(ranks, "--eval-only", weights, None)
        peaks[ranks] |= _job(ranks, "resume", size, str(run / PERIODIC))
        for name in ("model_best.pth", "model_final.pth"):
            (run / name).unlink()
    for ranks, other in zip(counts, counts[-1:] + counts[:-1], strict=True):
        checkpoint = folder / str(other) / PERIODIC
        peaks[ranks] |= _job(ranks, "resume from another count", size, str(checkpoint))
        shutil.rmtree(checkpoint.parent)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m dev.benchmarks.large_model", description=__doc__
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--json", type=Path, metavar="FILE", help="for the figures")
    args = parser.parse_args()
    for late in ("fsdp", "checkpoint", "tensor"):  # An idle process has imported everything.
        importlib.import_module(f"torch.distributed.{late}")
    with tempfile.TemporaryDirectory(prefix="toolkit-bench-") as folder:
        peaks = measure(args.ranks, args.blocks, args.width, Path(folder))
    with torch.device("meta"):
        weights = sum(p.nbytes for p in bench_stack(args.blocks, args.width).parameters()) / 2**20
    print(f"\ntorch {torch.__version__}; {weights:,.0f} MiB of weights, {4 * weights:,.0f} saved")
    rows = [[phase, *(each[phase] for each in peaks.values())] for phase in peaks[args.ranks[0]]]
    headers = ["peak MiB above idle", *(f"{ranks} rank(s)" for ranks in peaks)]
    print(tabulate(rows, headers, "github", ",.0f"))
    if args.json:
        args.json.write_text(json.dumps({"weights": weights, "peaks": peaks}, indent=2) + "\n")


if __name__ == "__main__":
    main()
