"""The training time of `cifar10/speedrun`, apart from start-up, compilation and evaluation."""

import json
import subprocess
import sys
from pathlib import Path

from toolkit.config import get_cfg
from toolkit.data import datasets_root

from .runner import Figures
from .trial import DEVICE

_ON_A_GPU = (
    "SOLVER.ACCUMULATION_STEPS 1 MODEL.CHANNELS_LAST true MODEL.COMPILE true MODEL.CAPTURE true"
)
# The model is compiled and captured in the first epoch, and again in the fourth, when its first
# layer stops training. Each of the two is counted as taking as long as the epoch after it.
_COMPILING_EPOCHS = (0, 3)


def speedrun(folder: Path, rounds: int, rehearsal: bool = False) -> Figures:
    """Run the recipe once: on CIFAR-10 if it is on disk, or else on noise of the same size."""
    words = ["OUTPUT_DIR", str(folder), "MODEL.DEVICE", DEVICE]
    words += _ON_A_GPU.split() if DEVICE == "cuda" else []
    is_real = any(datasets_root(get_cfg()).glob("cifar-10-*")) and not rehearsal
    if not is_real:
        noise = {"NAME": "bench_noise", "ARGS": {"count": 8 if rehearsal else 50_000}}
        words += ["PLUGINS", "dev.benchmarks.plugin", "DATASETS.TRAIN", json.dumps([noise])]
        words += ["DATASETS.TEST", "[]", "TEST.FLIP", "false"]
    words += ["SOLVER.IMS_PER_BATCH", "8"] if rehearsal else []
    command = [sys.executable, "-m", "toolkit", "train", "--config-file", "cifar10/speedrun"]
    subprocess.run([*command, *words], check=True, stdout=subprocess.DEVNULL)

    rows = [json.loads(line) for line in (folder / "metrics.json").read_text("utf-8").splitlines()]
    steps_per_epoch = rows[0]["iteration"] + 1
    epochs = [row["time/step"] * steps_per_epoch for row in rows]
    seconds = sum(epochs[number + (number in _COMPILING_EPOCHS)] for number in range(len(epochs)))
    accuracy = rows[-1]["cifar10_test/accuracy"] if is_real else None
    result = "on noise, since CIFAR-10 is not on disk" if accuracy is None else f"to {accuracy:.2%}"
    print(f"cifar10/speedrun trains for {seconds:.2f} s, {result}")
    return {"seconds": seconds, "accuracy": accuracy}
