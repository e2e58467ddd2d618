"""The engine's GPU paths. `make gpu-check` runs them, and rehearses most on the stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer
from toolkit.runs import read_rows
from toolkit.testing import check_config, run_difference
from toolkit.testing.check import run_checks
from toolkit.utils import device

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")

GPU = ["MODEL.DEVICE", "auto", "DETERMINISTIC", True]
PLAIN = ["MODEL.ARGS.noisy", False, "HOOKS", "[]", "CUDA.TF32", False]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("dtype", ["", "bfloat16", "float16"])
def test_resume_is_exact(train, dtype, optimizer):
    opts = [*GPU, "DATALOADER.NUM_WORKERS", 2, "SOLVER.OPTIMIZER", optimizer]
    opts += ["SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", dtype] if dtype else []
    train("broken", *opts, fault="SIGTERM@5")
    assert run_difference(train("whole", *opts), train("broken", *opts)) is None


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lars", "adabound"])
def test_a_run_moves_between_cpu_and_gpu(train, optimizer):
    opts = [*PLAIN, "SOLVER.OPTIMIZER", optimizer]
    train("moved", *opts, fault="SIGTERM@eval")
    moved = train("moved", *opts, "MODEL.DEVICE", device.accelerator().type)
    expected = read_rows(train("cpu", *opts))[-1]["loss"]
    assert read_rows(moved)[-1]["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("case", ["late gradient", "sparse gradient", "first step overflows"])
def test_sgd_takes_the_steps_of_torchs_plain_one(case):
    from toolkit.solver import OPTIMIZER_REGISTRY

    def final_weights(build):
        torch.manual_seed(0)
        table = torch.nn.Embedding(5, 3, sparse=case == "sparse gradient").to(place)
        late = torch.nn.Parameter(torch.ones(3, device=place))
        optimizer = build([table.weight, late], lr=0.1, momentum=0.9, nesterov=True)
        scaler = torch.amp.GradScaler(place.type, enabled=case == "first step overflows")
        for step in range(3):
            optimizer.zero_grad()
            loss = table(torch.tensor([1, 1, 3], device=place)).square().sum()
            loss = loss + late.square().sum() if step or case != "late gradient" else loss
            scaler.scale(loss * (1e38 if scaler.is_enabled() and not step else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return table.weight.detach().cpu(), late.detach().cpu()

    place = device.select("auto")
    if case == "sparse gradient" and place.type == "standin":
        pytest.skip("the stand-in has no sparse tensors")
    torch.testing.assert_close(
        final_weights(OPTIMIZER_REGISTRY.get("sgd")), final_weights(torch.optim.SGD)
    )


@real_gpu
def test_the_quickstart_learns(tmp_path):
    trainer = DefaultTrainer(
        load_config("quickstart", ["OUTPUT_DIR", tmp_path, "SOLVER.AMP.ENABLED", True])
    )
    assert trainer.device.type == "cuda"
    assert trainer.train()["fashion_mnist_sample_test"]["accuracy"] > 0.87


@real_gpu
def test_the_timer_counts_work_that_a_step_only_queued(train):
    from toolkit.engine import HookBase

    class Slow(HookBase):
        def after_backward(self):
            torch.cuda._sleep(200_000_000)  # clock cycles, so at least 0.05 s below 4 GHz

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [Slow()]

    rows = read_rows(train("slow", "MODEL.DEVICE", "cuda", trainer=Trainer))
    assert min(row["time/step"] for row in rows) > 0.05


@real_gpu
def test_the_quickstart_passes_the_check():
    check_config("quickstart")


@real_gpu
def test_a_kernel_without_a_deterministic_form_is_only_advice(toy_file, tmp_path):
    (tmp_path / "pooling.py").write_text("""
import toy, torch

@toy.MODEL_REGISTRY.register()
class Pooling(toy.Net):
    def forward(self, inputs):
        planes = super().forward(inputs)[:, None, None].expand(-1, 1, 5, -1)
        return torch.nn.functional.adaptive_avg_pool2d(planes, (2, 3)).mean((1, 2))
""")
    opts = ["PLUGINS", tmp_path / "pooling.py", "MODEL", "Pooling", "MODEL.DEVICE", "cuda"]
    findings = list(run_checks(str(toy_file), opts))
    assert [finding.problem for finding in findings] == [None] * 9
    assert "adaptive_avg_pool2d_backward_cuda has no deterministic form" in findings[1].advice[0]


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
