"""Real FSDP jobs: they train as one process does, and their checkpoints serve everywhere."""

import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.engine import load_task
from toolkit.runs import read_json, read_rows
from toolkit.testing import run_difference

PLUGINS = [str(Path(__file__).parents[1] / "toy" / name) for name in ("toy.py", "wide.py")]
FSDP = ["DISTRIBUTED.FSDP", "true", "SOLVER.CLIP_GRAD_NORM", 0.5, "SOLVER.ACCUMULATION_STEPS", 2]
WIDE = ["PLUGINS", str(PLUGINS), "MODEL", "{NAME: wide_net, DEVICE: cpu}", "HOOKS", "irregular"]
WIDE += ["LOG_PERIOD", 1, "SOLVER.IMS_PER_BATCH", 11, "SOLVER.BASE_LR", 0.002, *FSDP]
FEW = ["DATASETS.VAL", "{NAME: toy_points_test, ARGS: {size: 2, seed: 2}}"]  # fewer than ranks


def losses(folder):
    return [row["loss"] for row in read_rows(folder)]


def scores(folder):
    return read_json(folder / "results.json")["toy_points_test"]


def close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-4)


def test_it_matches_one_process_and_resumes_on_any_number(job, train, tmp_path):
    alone, run = train("alone", *WIDE, *FEW), tmp_path / "fsdp"
    stopped = job("fsdp", *WIDE, *FEW, procs=3, fault="SIGTERM@eval@0").wait(75)
    assert "built on the meta device" in stopped.output and "arning" not in stopped.output
    assert len(list(run.glob("model_0000003.*.shards/*.distcp"))) == 3
    assert "Each rank holds" not in job("fsdp", *WIDE, *FEW, procs=2).wait().output
    assert losses(run) == pytest.approx(losses(alone), rel=1e-4)
    assert scores(run) == pytest.approx(scores(alone), rel=1e-4)
    ours, expected = ((each / "irregular.txt").read_text().split() for each in (run, alone))
    assert list(map(float, ours)) == pytest.approx(list(map(float, expected)), rel=1e-4)

    for name in ("model_best.pth", "model_final.pth"):  # ordinary files, whole by themselves
        with zipfile.ZipFile(run / name) as archive:
            assert archive.testzip() is None
        ours, expected = (torch.load(each / name) for each in (run, alone))
        close([ours["model"], ours["ema"]], [expected["model"], expected["ema"]])
        close(*(each["trainer"]["optimizers"]["model"]["state"] for each in (ours, expected)))
        assert ours["model"]["blocks.3.weight"] is ours["model"]["blocks.2.weight"]

    # Shards open on one process, and the pickle that torch keeps among them is never loaded.
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (metadata,) = run.glob("model_0000007.*.shards/.metadata")
    metadata.write_bytes(pickle.dumps(Trap()))
    sharded, averaged = (
        run / "model_0000007.pth",
        read_checkpoint(alone / "model_0000007.pth")["ema"],
    )
    assert losses(train("branch", *WIDE, *FEW, resume_from=str(sharded))) == pytest.approx(
        losses(alone), rel=1e-4
    )
    close(load_task(sharded, PLUGINS).model.state_dict(), averaged)
    tuned = train("tuned", *WIDE, "MODEL.WEIGHTS", sharded, "SOLVER.BASE_LR", 1e-12)
    close(read_checkpoint(tuned / "model_final.pth")["model"], averaged)
    assert not (tmp_path / "sprung").exists()


MIXED = """
import torch, toy
from torch import nn

@toy.MODEL_REGISTRY.register()
class Mixed(toy.Net):
    def __init__(self):
        super().__init__(3, noisy=False)
        self.norms = nn.Sequential(nn.LayerNorm(17), nn.BatchNorm1d(17))
        self.body[0].register_forward_hook(self.note)

    def note(self, layer, inputs, outputs):
        if self.training:
            print("gathered", layer.weight.dtype)

    def forward(self, inputs):
        self.norms[1].eval()
        features = self.norms(self.body(inputs).float())
        with torch.autocast("cpu", enabled=False):
            return self.out(features)
"""


def test_bfloat16_gathers_half_the_bytes_and_trains_as_one_process(job, tmp_path):
    (tmp_path / "mixed.py").write_text(MIXED)
    opts = ["PLUGINS", tmp_path / "mixed.py", "MODEL", "Mixed", "HOOKS", "[]", *FSDP]
    opts += ["SOLVER.AMP", "{ENABLED: true, DTYPE: bfloat16}", "SOLVER.OPTIMIZER", "sgd"]
    job("alone", *opts).wait()
    assert "gathered torch.bfloat16" in job("whole", *opts, procs=2).wait().output
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "alone"), rel=0.01)
    assert read_checkpoint(tmp_path / "whole/model_final.pth")["model"]["out.weight"].itemsize == 4
    job("broken", *opts, procs=2, fault="SIGTERM@eval@1").wait(75)
    job("broken", *opts, procs=2).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None


def test_sgd_is_not_fused_on_shards_where_it_would_be_on_a_gpu(job, tmp_path):
    (tmp_path / "no_cpu.py").write_text(
        "import torch\n"
        "from toolkit.solver import OPTIMIZER_REGISTRY\n"
        "from unittest import mock\n"
        "@OPTIMIZER_REGISTRY.register()\n"
        "def sgd_as_on_a_gpu(params, lr):\n"
        "    with mock.patch.object(torch.distributed.tensor.DTensor, 'is_cpu', False):\n"
        "        return OPTIMIZER_REGISTRY.get('sgd')(params, lr=lr)\n"
    )
    opts = ["PLUGINS", tmp_path / "no_cpu.py", "SOLVER.OPTIMIZER", "sgd_as_on_a_gpu"]
    opts += ["SOLVER.MAX_ITER", 2, "SOLVER.WEIGHT_DECAY", 0]
    job("run", *FSDP, *opts, procs=2).wait()


def test_resume_is_exact_after_a_damaged_shard(job, tmp_path):
    opts = [*FSDP, *FEW, "MODEL.ARGS.width", 131]
    job("whole", *opts, "SOLVER.CHECKPOINT_PERIOD", 0, procs=3).wait()
    job("broken", *opts, procs=3, fault="SIGTERM@5@1").wait(75)
    (shard,) = (tmp_path / "broken").glob("model_0000005.*.shards/__2_0.distcp")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    assert "Falling back to model_0000003.pth" in job("broken", *opts, procs=3).wait().output
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None


@pytest.mark.slow
def test_weights_stream_in_to_evaluate_and_to_tune(job, train, tmp_path):
    source = train("source", *WIDE)
    assert "built on the meta" in job("source", "--eval-only", *WIDE, procs=3).wait().output
    assert scores(source / "eval") == pytest.approx(scores(source), rel=1e-5)
    opts = [*WIDE, "MODEL.WEIGHTS", source / "model_final.pth", "SOLVER.FREEZE", "blocks.0"]
    opts += ["CHECKPOINT.SKIP_FROZEN", "true"]
    job("tuned", *opts, procs=2, fault="SIGTERM@eval@0").wait(75)
    job("tuned", *opts, procs=2).wait()
    assert losses(tmp_path / "tuned") == pytest.approx(losses(train("alone", *opts)), rel=1e-4)


@pytest.mark.slow
def test_a_model_that_needs_real_memory_is_built_whole(job, train, tmp_path):
    opts = [*WIDE, "MODEL.ARGS.by_numpy", "true"]
    assert "it calls numpy()" in job("fsdp", *opts, procs=2).wait().output
    assert losses(tmp_path / "fsdp") == pytest.approx(losses(train("alone", *opts)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("period, victim", [(2, ".shards on rank 0"), (0, "model_best.pth")])
def test_a_full_disk_is_told_and_leaves_no_checkpoint(job, tmp_path, period, victim):
    (tmp_path / "quota.py").write_text(
        "import resource, signal\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
    )
    opts = [*WIDE, "PLUGINS", str([*PLUGINS, str(tmp_path / "quota.py")])]
    opts += FEW  # Without it, there would be no best weights.
    output = job("run", *opts, "SOLVER.CHECKPOINT_PERIOD", period, procs=2).wait(1).output
    assert f"{victim}: File too large. Earlier files are intact." in output
    assert not list((tmp_path / "run").glob("*.pth"))
