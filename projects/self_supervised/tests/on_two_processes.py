"""Runs every method on two processes and on one, and compares. Its argument is an empty folder."""

import json
import sys
from pathlib import Path

import pytest
import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase, launch
from toolkit.testing import run_difference

METHODS = ["simclr", "moco", "byol", "dino"]
SHORT = ["SOLVER.MAX_ITER", 4, "SOLVER.IMS_PER_BATCH", 15, "LOG_PERIOD", 1, "DATASETS.TEST", []]
SHORT += ["TENSORBOARD.ENABLED", False, "SOLVER.OPTIMIZER", "sgd", "MODEL.DEVICE", "cpu"]
SHORT += ["SOLVER.CHECKPOINT_PERIOD", 2, "CHECKPOINT.BACKGROUND", False]


class Crash(HookBase):
    def after_step(self):
        if self.trainer.iter == 2:
            raise ZeroDivisionError


class FixedBatchNorm(HookBase):
    def before_step(self):
        for module in self.trainer.task.modules():
            if "BatchNorm" in type(module).__name__:
                module.eval()


def train(root, method, name, *opts, hook=HookBase):
    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [hook(), *super().build_hooks()]

    opts = [*SHORT, "TASK.NAME", method, "OUTPUT_DIR", root / method / name, *opts]
    Trainer(load_config("self_supervised/smoke", opts), resume=True).train()


def on_each_of_two(root):
    for method in METHODS:
        train(root, method, "whole")
        with pytest.raises(ZeroDivisionError):
            train(root, method, "broken", hook=Crash)
        assert (root / method / "broken/model_0000001.pth").exists()
        train(root, method, "broken")
        chunks = 1 if method == "simclr" else 2
        train(root, method, "split", "SOLVER.ACCUMULATION_STEPS", chunks, hook=FixedBatchNorm)
    train(root, "dino", "sharded", "DISTRIBUTED.FSDP", True, hook=FixedBatchNorm)


def assert_alike(one, other):
    weights, losses = [], []
    for folder in one, other:
        state = read_checkpoint(folder / "model_final.pth")
        weights.append(state["model"] | state["task"])
        rows = map(json.loads, (folder / "metrics.json").read_text().splitlines())
        losses.append([row[name] for row in rows for name in ("loss/train", "features/spread")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4), (other, losses)
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    launch(on_each_of_two, 2, args=(root,), start_method="fork")
    for method in METHODS:
        difference = run_difference(root / method / "whole", root / method / "broken")
        assert difference is None, (method, difference)
        train(root, method, "one", hook=FixedBatchNorm)
        assert_alike(root / method / "one", root / method / "split")
    assert_alike(root / "dino/one", root / "dino/sharded")
