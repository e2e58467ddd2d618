"""The GPU paths."""

import pytest
import torch

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer
from toolkit.testing import check_config, run_difference
from toolkit.utils.run_status import read_rows

pytestmark = pytest.mark.gpu

CUDA = ["MODEL.DEVICE", "cuda", "DETERMINISTIC", True]


@pytest.mark.parametrize("dtype", ["", "bfloat16", "float16"])
def test_resume_is_exact(train, dtype):
    opts = [*CUDA, "DATALOADER.NUM_WORKERS", 2]
    opts += ["SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", dtype] if dtype else []
    train("broken", *opts, fault="SIGTERM@5")
    assert run_difference(train("whole", *opts), train("broken", *opts)) is None


def test_a_run_moves_between_cpu_and_gpu(train):
    plain = ["MODEL.ARGS.noisy", False, "HOOKS", "[]", "CUDA.TF32", False]
    train("moved", *plain, fault="SIGTERM@eval")
    moved, cpu = train("moved", *plain, "MODEL.DEVICE", "cuda"), train("cpu", *plain)
    assert read_rows(moved)[-1]["loss"] == pytest.approx(read_rows(cpu)[-1]["loss"], rel=1e-3)


@pytest.mark.parametrize("mode", ["", "default", "reduce-overhead"])
def test_the_quickstart_learns(tmp_path, mode):
    opts = ["OUTPUT_DIR", tmp_path, "SOLVER.AMP.ENABLED", True]
    opts += ["MODEL.COMPILE", True, "MODEL.COMPILE_MODE", mode] if mode else []
    trainer = DefaultTrainer(load_config("quickstart", opts))
    assert trainer.device.type == "cuda"
    assert trainer.train()["fashion_mnist_sample_test"]["accuracy"] > 0.87


def test_the_quickstart_passes_the_check():
    check_config("quickstart")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("key", ["DISTRIBUTED.SYNC_BN", "DISTRIBUTED.FSDP"])
def test_two_gpus_resume_exactly(job, tmp_path, key):
    job("whole", *CUDA, key, True, procs=2).wait()
    job("broken", *CUDA, key, True, procs=2, fault="SIGTERM@5@1").wait(75)
    job("broken", *CUDA, key, True, procs=2).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None
