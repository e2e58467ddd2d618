"""The real `tools/train_net.py`."""

import runpy
import sys
from pathlib import Path

from dev.benchmarks.trial import DEVICE, Trial

ROOT = Path(__file__).parents[3]


def train(trial: Trial) -> None:
    trial.export()
    sys.argv = ["train_net.py", "--config-file", str(ROOT / "dev" / "benchmarks" / "config.yaml")]
    sys.argv += [f"OUTPUT_DIR={trial.folder}/run", f"MODEL.DEVICE={DEVICE}", *trial.overrides()]
    if trial.workload == "empty":
        sys.argv += ["TASK=bench_empty", "DATASETS.TRAIN=[]"]
    runpy.run_path(str(ROOT / "tools" / "train_net.py"), run_name="__main__")
