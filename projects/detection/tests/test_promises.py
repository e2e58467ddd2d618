import subprocess
import sys

import pytest
import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.engine import DefaultTrainer
from toolkit.testing import check_config


@pytest.mark.slow
def test_the_smoke_recipe_passes_the_check():
    check_config("detection/smoke", ["DATALOADER.NUM_WORKERS", 0])


@pytest.mark.slow
def test_two_processes_resume_bit_for_bit_and_score_like_one(config, tmp_path):
    def train(name, *flags):
        command = [sys.executable, "-m", "toolkit", "train", "--config-file", "detection/smoke"]
        words = ["SOLVER.MAX_ITER", "16", "SOLVER.CHECKPOINT_PERIOD", "7", "MODEL.DEVICE", "cpu"]
        words += ["--num-procs", "2", "OUTPUT_DIR", tmp_path / name, *flags]
        subprocess.run([*command, *words], check=True)
        return read_checkpoint(tmp_path / name / "model_final.pth")["model"]

    whole = train("whole")
    resumed = train("resumed", "--resume-from", min((tmp_path / "whole").glob("model_0*.pth")))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    DefaultTrainer.test(config("MODEL.WEIGHTS", tmp_path / "whole/model_final.pth"))
    folders = "whole", "resumed", "run/eval"
    assert len({(tmp_path / f / "shapes/coco_results.json").read_text() for f in folders}) == 1
