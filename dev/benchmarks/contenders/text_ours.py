"""The real `tools/train_net.py`, with the language recipe that the workload names."""

import runpy
import sys

from dev.benchmarks.trial import DEVICE, Trial

from .ours import ROOT


def train(trial: Trial) -> None:
    trial.export()
    sys.argv = ["train_net.py", "--config-file", f"language/{trial.workload}", "SEED=-1"]
    sys.argv += [f"DATASETS.TRAIN={trial.data}", "DATASETS.TEST=[]", f"MODEL.DEVICE={DEVICE}"]
    sys.argv += [f"OUTPUT_DIR={trial.folder}/run", f"TEXT.CACHE_DIR={trial.folder}/tokens"]
    # The Trainer leaves TF32 off.
    sys.argv += ["PLUGINS=dev.benchmarks.plugin", "HOOKS=bench_clock", "CUDA.TF32=false"]
    sys.argv += trial.overrides()
    runpy.run_path(str(ROOT / "tools" / "train_net.py"), run_name="__main__")
