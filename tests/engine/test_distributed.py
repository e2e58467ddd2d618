"""Real jobs of several processes: their arithmetic, their signals and their failures."""

import json
import os
import re
import signal

import pytest

from toolkit.checkpoint import read_checkpoint
from toolkit.runs import read_rows, read_status
from toolkit.testing import run_difference

PLAIN = ["MODEL.ARGS.noisy", "false", "HOOKS", "[]", "LOG_PERIOD", 1, "SOLVER.IMS_PER_BATCH", 11]


def losses(folder):
    return [row["loss"] for row in read_rows(folder)]


@pytest.mark.parametrize("procs", [2, 3])
def test_resume_is_exact(job, tmp_path, procs):
    opts = [
        "SOLVER.ACCUMULATION_STEPS",
        2,
        "DATALOADER.NUM_WORKERS",
        1,
        "SOLVER.CHECK_SPLIT",  # The branch depends on a chunk's first sample.
        False,
        "MODEL.ARGS.branch",
        "true",
    ]
    job("whole", *opts, procs=procs).wait()
    for fault in ("SIGTERM>group@1@0", "SIGTERM@eval@1", "SIGUSR1@5@1"):
        job("broken", *opts, procs=procs, fault=fault).wait(75)
    job("broken", *opts, procs=procs, fault="SIGKILL@9@1").wait(1)
    output = job("broken", *opts, procs=procs).wait().output
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None
    assert "arning" not in output
    assert (tmp_path / "broken" / "log.txt.rank1").read_text().count("rank: 1") == 5


def test_process_counts_agree_and_may_change_on_resume(job, train, tmp_path):
    alone = train("alone", *PLAIN)
    job("four", *PLAIN, procs=4).wait()
    assert losses(tmp_path / "four") == pytest.approx(losses(alone), rel=1e-4)
    job("changed", *PLAIN, "SOLVER.ACCUMULATION_STEPS", 2, procs=2, fault="SIGTERM@eval").wait(75)
    assert "process count changed from 2 to 3" in job("changed", *PLAIN, procs=3).wait().output
    assert losses(tmp_path / "changed") == pytest.approx(losses(alone), rel=1e-4)


def test_uneven_stream_shards_resume_exactly(job, tmp_path):
    opts = ["DATASETS.TRAIN", "toy_stream", "SOLVER.MAX_ITER", 9, "TEST.EVAL_PERIOD", 0]
    job("whole", *opts, procs=3).wait()
    job("broken", *opts, procs=3, fault="SIGTERM@4@2").wait(75)
    job("broken", *opts, procs=3).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None


@pytest.mark.parametrize("size", [7, 2])
def test_evaluation_is_never_padded(job, train, size):
    data = ["DATASETS.TEST.0.size", size]
    folder = train("run", *data)
    job("run", "--eval-only", *data, procs=3).wait()
    alone, shared = (
        json.loads((folder / name).read_text())["toy_points_test"]
        for name in ("results.json", "eval/results.json")
    )
    assert shared["num_samples"] == size and shared == pytest.approx(alone)


@pytest.mark.parametrize("fault", ["SIGTERM>launcher", "SIGINT>group"])
def test_a_signal_makes_all_ranks_save(job, tmp_path, fault):
    opts = ["SOLVER.MAX_ITER", 10**6, "SOLVER.CHECKPOINT_PERIOD", 0, "TEST.EVAL_PERIOD", 0]
    stopped = job("run", *opts, "DATALOADER.NUM_WORKERS", 2, procs=2, fault=f"{fault}@3@0").wait(75)
    saved = read_status(tmp_path / "run")["steps_saved"]
    state = read_checkpoint(tmp_path / "run" / f"model_{saved - 1:07d}.pth")
    assert saved >= 4 and len(state["trainer"]["ranks"]) == 2
    assert "Traceback" not in stopped.output


COUNTING = """
import torch.distributed as dist, toy
import sys
from toolkit.utils import comm

votes, all_reduce = [], dist.all_reduce
comm.StepVote._PERIOD_S = 1000  # so that the steps count as fast on any machine

def counting(tensor, op=dist.ReduceOp.SUM, *args, **options):
    votes.append(sys._getframe(2).f_code.co_qualname.startswith("StepVote"))
    return all_reduce(tensor, op, *args, **options)
dist.all_reduce = counting

@toy.HOOK_REGISTRY.register()
class Counting(toy.HookBase):
    def after_backward(self):
        gradients = [p.grad for p in self.trainer.model.parameters()]
        self.storages = len({each.untyped_storage().data_ptr() for each in gradients})

    def after_train(self):
        print(f"{sum(votes)} votes, {self.storages} storages")
"""


def test_fast_steps_rarely_vote_and_keep_one_copy_of_the_gradients(job, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    opts = ["PLUGINS", tmp_path / "counting.py", "HOOKS", "[toy_memory, Counting]"]
    opts += ["SOLVER.MAX_ITER", 160, "SOLVER.CHECKPOINT_PERIOD", 0, "TEST.EVAL_PERIOD", 0]
    output = job("whole", *opts, procs=2).wait().output
    votes, storages = map(int, re.search(r"(\d+) votes, (\d+) storages", output).groups())
    assert 16 < votes < 60 and storages == 1  # The gradients are views of one message.
    job("broken", *opts, procs=2, fault="SIGTERM@120@1").wait(75)
    assert 121 <= read_status(tmp_path / "broken")["steps_saved"] <= 121 + 16
    job("broken", *opts, procs=2).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None


def hung(job, tmp_path, procs):
    """A job whose rank 0 is stuck in a step, with loader workers."""
    env = {"TOY_PHASE": str(tmp_path / "phase")}
    stuck = job("run", "DATALOADER.NUM_WORKERS", 1, procs=procs, fault="hang@0@0", env=env)
    stuck.until((tmp_path / "phase").exists)
    return stuck


@pytest.mark.parametrize("procs", [1, 2])
def test_a_second_ctrl_c_quits_at_once(job, tmp_path, procs):
    stuck = hung(job, tmp_path, procs)
    os.killpg(stuck.pid, signal.SIGINT)
    stuck.until(lambda: "Ctrl-C again" in stuck.output)
    os.killpg(stuck.pid, signal.SIGINT)
    stuck.wait(130)


def test_a_live_job_holds_its_folder_and_a_killed_one_leaves_nothing(job, tmp_path):
    stuck = hung(job, tmp_path, procs=2)
    assert len(stuck.members()) >= 4
    assert "Another job is running" in job("run").wait(2).output
    assert read_status(tmp_path / "run")["state"] == "running"
    os.kill(stuck.pid, signal.SIGKILL)
    stuck.wait(-signal.SIGKILL)
    assert read_status(tmp_path / "run")["state"] == "stopped"
    job("run").wait()


def test_the_failing_rank_is_reported_not_its_peers(job):
    output = job("raises", procs=3, fault="raise@2@1").wait(1).output
    assert "Rank 1 failed first" in output and "the toy broke" in output
    assert output.count("Traceback") == 1
    assert "Rank 2 failed first: the process was killed by SIGKILL" in (
        job("dies", procs=3, fault="SIGKILL@2@2").wait(1).output
    )


def test_a_hung_rank_ends_the_job(job):
    output = job("run", "DISTRIBUTED.TIMEOUT", 8, procs=2, fault="hang@2@1").wait(1).output
    assert "Rank 1 hung" in output and "in fault" in output


def test_slow_work_on_rank_0_is_outside_the_timeout(job, tmp_path):
    (tmp_path / "slow_data.py").write_text(
        "import time, toy\n"
        "@toy.DATASET_REGISTRY.register()\n"
        "def slow_points():\n"
        "    time.sleep(10 * toy.comm.is_main_process())\n"
        "    return toy.Points()\n"
    )
    opts = ["PLUGINS", tmp_path / "slow_data.py", "DATASETS.TRAIN", "slow_points"]
    job("run", *opts, "DISTRIBUTED.TIMEOUT", 8, procs=2).wait()


def test_a_users_mistake_is_said_once(job):
    output = job("run", "DISTRIBUTED.SYNC_BN", "true", procs=2).wait(2).output
    assert output.count("SYNC_BN") == 1 and "Traceback" not in output


def test_sparse_gradients_are_averaged(job, tmp_path):
    (tmp_path / "sparse_model.py").write_text(
        "import toy\n"
        "@toy.MODEL_REGISTRY.register()\n"
        "class Table(toy.nn.Embedding):\n"
        "    def __init__(self):\n"
        "        super().__init__(6, 3, sparse=True)\n"
        "    def forward(self, inputs):\n"
        "        return super().forward(inputs.argmax(1))\n"
    )
    opts = ["PLUGINS", tmp_path / "sparse_model.py", "MODEL", "Table", *PLAIN[2:]]
    opts += ["SOLVER.OPTIMIZER", "SparseAdam", "SOLVER.WEIGHT_DECAY", 0]
    for procs in (1, 2):
        job(f"on{procs}", *opts, procs=procs).wait()
    assert losses(tmp_path / "on2") == pytest.approx(losses(tmp_path / "on1"), rel=1e-4)
