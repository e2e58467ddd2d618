"""The table of ratios: each interface against what a user would write, with the worst first."""

import dataclasses
import functools
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from . import jobs
from .datasets import write_arrays, write_jpegs, write_masks, write_texts
from .runner import Figures, interleave, ratios, run, run_cold, spread
from .trial import Trial


class Row(NamedTuple):
    """One comparison.

    Attributes:
        workload: a job of `contenders/jobs_ours.py`, and its size.
        data: the method of `Inputs` that makes its files, if it needs any.
        target: the ratio that the row should reach, if it is one of the quick rows.
        steps: how many steps to time, for a job whose steps are slow.
        peer: the contender to compare with.
        fused: whether the peer asks for torch's fused AdamW, in place of the default one.
    """

    workload: str
    data: str = ""
    target: float | None = None
    steps: int = 0
    peer: str = "jobs_plain"
    fused: bool = True


ROWS = {
    "fit-tensors": Row("fit_tensors small", target=0.8),
    "fit-tensors-unfused": Row("fit_tensors small", fused=False),
    "fit-tensors-large": Row("fit_tensors large"),
    "fit-lightning": Row("fit_tensors small", target=2, peer="jobs_lightning"),
    "fit-dataset": Row("fit_dataset small", target=1),
    "fit-dataset-unfused": Row("fit_dataset small", fused=False),
    "fit-dataset-large": Row("fit_dataset large"),
    "fit-ranks": Row("fit_ranks small", target=0.9),
    "fit-ranks-large": Row("fit_ranks large"),
    "fit-unet": Row("fit_unet 8", target=1.5, steps=6),
    "fit-unet-large": Row("fit_unet 32", steps=3),
    "evaluate-tensors": Row("evaluate_tensors small"),
    "evaluate-tensors-large": Row("evaluate_tensors large"),
    "predict-tensors": Row("predict_tensors small"),
    "predict-tensors-large": Row("predict_tensors large"),
    "sweep": Row("sweep small", target=1.2),
    "first-step": Row("convnet", "arrays", target=0.95, peer="plain"),
    "vit": Row("train_images vit_tiny_patch16_224", "jpegs", target=1.5, steps=6),
    "vit-large": Row("train_images vit_small_patch16_224", "jpegs", steps=3),
    "resnet18": Row("train_images resnet18", "jpegs", target=1.5, steps=6),
    "resnet50": Row("train_images resnet50", "jpegs", target=1.5, steps=4),
    "mobilenet": Row("train_images mobilenetv3_large_100", "jpegs", target=1.3, steps=8),
    "causal": Row("train_causal gpt2", "texts", target=2, steps=2),
    "eval-only": Row("eval_only many", "image_run", target=1.5),
    "eval-only-small": Row("eval_only few", "image_run"),
    "predict-jpegs": Row("predict_images many", "image_run", target=1.3),
    "predict-jpegs-small": Row("predict_images few", "image_run"),
    "predict-texts": Row("predict_texts many.txt", "text_run", target=1.3),
    "predict-texts-small": Row("predict_texts few.txt", "text_run"),
    "generate": Row("generate few.txt", "causal_run"),
    "segmentation": Row("train_masks small", "masks", steps=12),
    "segmentation-large": Row("train_masks large", "masks", steps=3),
    "diffusion": Row("train_diffusion small", "jpegs", steps=20),
    "diffusion-large": Row("train_diffusion large", "jpegs", steps=4),
    "sample": Row("sample 4", "diffusion_run"),
    "sample-large": Row("sample 64", "diffusion_run"),
    "export-onnx": Row("export onnx", "image_run"),
    "export-pt2": Row("export pt2", "image_run"),
}
QUICK = [name for name, row in ROWS.items() if row.target]


class Inputs:
    """Makes each kind of input once, when a row first needs it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @functools.cached_property
    def arrays(self) -> str:
        return write_arrays(self.folder)

    @functools.cached_property
    def jpegs(self) -> str:
        return write_jpegs(self.folder, distinct=64, total=640)

    @functools.cached_property
    def texts(self) -> str:
        return write_texts(self.folder / "texts")

    @functools.cached_property
    def masks(self) -> str:
        return write_masks(self.folder / "masks", jobs.MASK_CLASSES)

    @functools.cached_property
    def diffusion_run(self) -> str:
        return self._with_run(self.folder / "diffusion", "train_diffusion large", self.jpegs)

    @functools.cached_property
    def image_run(self) -> str:
        folder = self.folder / "images"
        for name, total in ("few", 32), ("many", 640):
            Path(write_jpegs(folder, min(total, 64), total)).rename(folder / name)
        return self._with_run(folder, "train_images resnet18", self.jpegs)

    @functools.cached_property
    def text_run(self) -> str:
        return self._with_run(self._beside_texts("classifier"), "train_texts bert", self.texts)

    @functools.cached_property
    def causal_run(self) -> str:
        folder, length = self._beside_texts("causal"), f"TEXT.SAMPLE.MAX_TOKENS={jobs.NEW_TOKENS}"
        return self._with_run(folder, "train_causal gpt2", self.texts, length)

    def _beside_texts(self, name: str) -> Path:
        (self.folder / name).mkdir()
        for path in Path(self.texts).iterdir():
            (self.folder / name / path.name).symlink_to(path)
        return self.folder / name

    def _with_run(self, folder: Path, workload: str, data: str, *settings: str) -> str:
        """Train for one step into `folder/run`, to have a checkpoint."""
        arguments = f"OUTPUT_DIR={folder}/run", "SOLVER.MAX_ITER=1", *settings
        run("jobs_ours", Trial(workload, data, arguments=arguments))
        return str(folder)


def _measure(row: Row, inputs: Inputs, rounds: int) -> dict[str, list[Figures]]:
    trial = Trial(row.workload, getattr(inputs, row.data) if row.data else "", steps=row.steps)
    trial = dataclasses.replace(trial, fused=row.fused)
    if row.peer != "plain":
        return interleave({"ours": ("jobs_ours", trial), "peer": (row.peer, trial)}, rounds)
    trial = dataclasses.replace(trial, seconds=0)
    results = interleave({"ours": ("ours", trial), "peer": ("plain", trial)}, rounds, run_cold)
    for figures in [*results["ours"], *results["peer"]]:
        figures["steps_per_s"] = 1 / (figures["first_step"] - figures["started"])
    return results


def table(names: Sequence[str], folder: Path, rounds: int) -> Figures:
    """Print the rows, the lowest ratio first. A time is that of one step, or of a whole job."""
    inputs, medians, lines = Inputs(folder), {}, {}
    for name in names:
        results = _measure(ROWS[name], inputs, rounds)
        speeds = ratios(*results.values())
        medians[name] = statistics.median(speeds)
        lines[name] = [
            name,
            spread(speeds) if rounds > 1 else f"{speeds[0]:.2f}",
            ROWS[name].target,
        ]
        for side in results.values():
            lines[name].append(f"{1000 / statistics.median(f['steps_per_s'] for f in side):,.2f}")
        for side in results.values():
            lines[name].append(f"{statistics.median(each['memory'] for each in side):,.0f}")
        print(*lines[name], file=sys.stderr, flush=True)
    headers = ["row", "speed over the peer", "target", "ms", "peer's ms", "peak MiB", "peer's MiB"]
    rows = [lines[name] for name in sorted(medians, key=medians.__getitem__)]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    return medians
