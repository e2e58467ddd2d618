"""NCCL, DDP and FSDP on GPUs, as far as the machine's number of GPUs allows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from toolkit.runs import read_rows
from toolkit.testing import run_difference

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")

GPU = ["MODEL.DEVICE", "auto"]


@pytest.mark.parametrize(
    "opts",
    [
        "SOLVER.OPTIMIZER sgd",
        "DISTRIBUTED.FSDP true SOLVER.OPTIMIZER sgd",
        "DISTRIBUTED.FSDP true SOLVER.OPTIMIZER adamw SOLVER.AMP.ENABLED true",
    ],
    ids=["ddp", "fsdp", "fsdp-bfloat16"],
)
def test_one_rank_over_nccl_trains_as_one_process(job, toy_file, tmp_path, opts):
    """Without a GPU, the rehearsal of this test uses the CPU and gloo."""
    words = [*GPU, *opts.split()]
    command = [sys.executable, Path(__file__).with_name("one_rank.py"), "--config-file", toy_file]
    command += [*words, "OUTPUT_DIR", tmp_path / "rank"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert ("cuda:nccl" in done.stdout) == torch.cuda.is_available()
    job("alone", *words).wait()
    ours, expected = ([row["loss"] for row in read_rows(tmp_path / n)] for n in ("rank", "alone"))
    assert ours == pytest.approx(expected, rel=0.02 if "AMP" in opts else 1e-3)


@real_gpu
@pytest.mark.parametrize("key", ["DISTRIBUTED.SYNC_BN", "TENSORBOARD.HISTOGRAMS"])
def test_two_processes_that_share_a_gpu_resume_exactly(toy_file, tmp_path, key):
    """NCCL wants a GPU for each process. Over gloo, one GPU is enough to run DDP and SyncBN."""

    def launch(name, fault=""):
        words = [
            "--config-file",
            toy_file,
            "--resume",
            "OUTPUT_DIR",
            tmp_path / name,
            *GPU,
            key,
            True,
        ]
        script = Path(__file__).with_name("share_a_gpu.py")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command = [*torchrun, "--nproc-per-node=2", script, *words]
        return subprocess.Popen(list(map(str, command)), env=os.environ | {"TOY_FAULT": fault})

    whole, broken = launch("whole"), launch("broken", "SIGTERM@5@1")
    assert broken.wait(200) != 0 and read_rows(tmp_path / "broken")[-1]["iteration"] == 5
    assert whole.wait(200) == 0 and launch("broken").wait(200) == 0
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("key", ["DISTRIBUTED.SYNC_BN", "DISTRIBUTED.FSDP"])
def test_two_gpus_resume_exactly(job, tmp_path, key):
    job("whole", *GPU, key, True, procs=2).wait()
    job("broken", *GPU, key, True, procs=2, fault="SIGTERM@5@1").wait(75)
    job("broken", *GPU, key, True, procs=2).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None
