"""`toolkit submit`, `toolkit sweep --slurm` and plain srun, on a real Slurm."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

from toolkit.cli import main
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer
from toolkit.runs import read_json

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tmp_path, toy_file):
    path = tmp_path / "gated.yaml"
    gate = Path(__file__).with_name("gate.py")
    path.write_text(f"_BASE_: {toy_file}\nPLUGINS: [{gate}]\nHOOKS: [toy_memory, gate]\n")
    return path


@pytest.fixture
def submit(slurm, config, capsys):
    def run(folder, *words, command="submit", env=""):
        setup = ["--setup", f"export {env}"] if env else []
        argv = [command, "--config-file", str(config), *setup, *words, "OUTPUT_DIR", str(folder)]
        assert main(argv) == 0
        return re.search(r"Submitted job (\d+)", capsys.readouterr().out)[1]

    return run


def status(folder):
    return json.loads((folder / "status.json").read_text())


def log(folder):
    return "".join(path.read_text() for path in folder.glob("launch/slurm-*.out"))


def final_weights(folder):
    return torch.load(folder / "model_final.pth", weights_only=True)["model"]


def unbroken_weights(config, folder, *overrides):
    DefaultTrainer(load_config(config, ["OUTPUT_DIR", folder, *overrides])).train()
    return final_weights(folder)


def reach(slurm, job, file):
    slurm.wait(lambda: file.exists() or slurm.show(job, "JobState") not in ("PENDING", "RUNNING"))
    assert file.exists(), log(file.parent)


def test_a_run_outlasts_time_limits_and_preemptions(slurm, submit, config, tmp_path):
    expected = unbroken_weights(config, tmp_path / "unbroken")
    folder = tmp_path / "100%j 'odd' \"$(touch hacked)\" #run"
    job = submit(folder, "--time", "60", "--save-lead", "600", env="GATE=1,4,6,9")
    config.write_text("SOLVER: {BASE_LR: 5}\n")

    def requeued_with(steps):
        assert slurm.wait_until_idle(job) == "PENDING", log(folder)
        assert (status(folder)["state"], status(folder)["steps_saved"]) == ("stopped", steps)

    def preempt():
        slurm.run("sbatch", "-p", "urgent", "-c8", "-o/dev/null", "--wrap", "true")

    reach(slurm, job, folder / "at_1")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # so the warning is due
    slurm.wait(lambda: slurm.show(job, "Restarts") == "1", seconds=120)
    requeued_with(2)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.start_now(job)

    reach(slurm, job, folder / "at_4")
    preempt()
    slurm.wait(lambda: slurm.show(job, "Restarts") == "2")
    requeued_with(5)
    slurm.run("scontrol", "update", f"JobId={job}", "Partition=cancelled")
    slurm.start_now(job)

    reach(slurm, job, folder / "at_6")
    preempt()
    slurm.wait(lambda: slurm.show(job, "JobState") != "RUNNING")
    requeued_with(7)
    slurm.start_now(job)

    reach(slurm, job, folder / "at_9")
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")  # no time to act on a warning
    slurm.wait(lambda: slurm.show(job, "JobState") != "RUNNING")
    requeued_with(10)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.start_now(job)

    assert slurm.wait_until_idle(job) == "COMPLETED", log(folder)
    assert slurm.show(job, "Restarts") == "4"
    torch.testing.assert_close(final_weights(folder), expected, rtol=0, atol=0)
    assert log(folder).count("Resuming from") == 4
    assert not Path("hacked").exists()


def test_a_preemption_with_a_grace_period(slurm, submit, tmp_path):
    job = submit(tmp_path, "--partition", "graceful", env="GATE=2")
    reach(slurm, job, tmp_path / "at_2")
    slurm.run("sbatch", "-p", "urgent", "-c8", "-o/dev/null", "--wrap", "true")
    assert slurm.wait_until_idle(job) == "PENDING", log(tmp_path)
    assert status(tmp_path)["steps_saved"] == 3


def test_scancel_saves_two_ranks_and_ends_the_job(slurm, submit, config, tmp_path, capsys):
    folder = tmp_path / "run"
    job = submit(folder, "--num-gpus", "2", env="GATE=5")
    assert main(["submit", "--config-file", str(config), "OUTPUT_DIR", str(folder)]) == 2
    assert f"Job {job} is already queued" in capsys.readouterr().err
    reach(slurm, job, folder / "at_5")
    slurm.run("scancel", job)
    assert slurm.wait_until_idle(job) == "CANCELLED"
    assert (status(folder)["state"], status(folder)["steps_saved"]) == ("stopped", 6)
    assert (folder / "log.txt.rank1").exists()
    assert "stopped on request" in log(folder)


def test_an_error_is_not_requeued(slurm, submit, tmp_path):
    job = submit(tmp_path, env="TOY_FAULT=raise@6")
    slurm.wait(lambda: slurm.show(job, "JobState") != "PENDING")
    assert slurm.wait_until_idle(job) == "FAILED"
    assert slurm.show(job, "ExitCode") == "1:0"
    assert status(tmp_path)["error"] == "ZeroDivisionError: the toy broke"


def test_a_start_without_progress_is_not_requeued(slurm, submit, tmp_path):
    job = submit(tmp_path, env="GATE=start")
    reach(slurm, job, tmp_path / "at_start")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait_until_idle(job) == "FAILED"
    assert slurm.show(job, "ExitCode") == "75:0"
    assert "saved no new step" in log(tmp_path)


def test_sbatch_reads_the_script_as_it_is_shown(slurm, config, tmp_path, capsys):
    name = 'it\'s "a" \\ $HOME #1'
    argv = ["submit", "--config-file", str(config), "--job-name", name, "--sbatch", "hold"]
    assert main([*argv, "--dry-run", "OUTPUT_DIR", str(tmp_path)]) == 0
    slurm.run("sbatch", input=capsys.readouterr().out)
    assert slurm.run("squeue", "--noheader", "--format=%j|%r").stdout == f"{name}|JobHeldUser\n"


def test_sbatch_s_refusal_is_passed_on(slurm, config, tmp_path, capsys):
    argv = ["submit", "--config-file", str(config), "--partition", "absent"]
    assert main([*argv, "OUTPUT_DIR", str(tmp_path)]) == 2
    assert "invalid partition" in capsys.readouterr().err.lower()


def test_srun_gives_the_ranks(slurm, config, tmp_path):
    steady = ["MODEL.ARGS.noisy", "false", "HOOKS", "[]"]
    command = [sys.executable, "-m", "toolkit", "train", "--config-file", config, *steady]
    slurm.run("srun", "-n2", *command, "OUTPUT_DIR", tmp_path / "two")
    assert "world size: 2" in (tmp_path / "two" / "env.yaml").read_text()
    assert "rank: 1" in (tmp_path / "two" / "log.txt.rank1").read_text()
    expected = unbroken_weights(config, tmp_path / "one", *steady)
    torch.testing.assert_close(final_weights(tmp_path / "two"), expected, rtol=0, atol=1e-5)


def test_a_sweep_is_a_throttled_array(slurm, submit, config, tmp_path, capsys):
    root = tmp_path / "sweep"
    words = ["--slurm", "--jobs", "1", "SOLVER.IMS_PER_BATCH", "600,24,12"]  # 0, 6 and 12 steps
    job = submit(root, *words, command="sweep", env="GATE=8")
    broken, short, long = (root / f"ims_per_batch={size}" for size in (600, 24, 12))
    again = ["sweep", "--config-file", str(config), *words, "OUTPUT_DIR", str(root)]
    assert main(again) == 0
    assert capsys.readouterr().out.endswith(": 3 queued.\n")

    def reached_alone():
        assert len(slurm.run("squeue", "-h", "--states=R", "-o%i").stdout.split()) <= 1
        return (long / "at_8").exists()

    slurm.wait(reached_alone)
    slurm.run("scancel", "--batch", "--signal=USR1", f"{job}_2")
    assert slurm.wait_until_idle(f"{job}_2") == "PENDING", log(root)
    assert [slurm.show(f"{job}_{i}", "JobState") for i in (0, 1)] == ["FAILED", "COMPLETED"]
    slurm.start_now(f"{job}_2")
    assert slurm.wait_until_idle(f"{job}_2") == "COMPLETED"
    assert [status(each)["state"] for each in (broken, short, long)] == [
        "failed",
        *["finished"] * 2,
    ]
    assert "IMS_PER_BATCH" in status(broken)["error"]
    assert main([*again, "--sbatch", "hold"]) == 0
    assert "an array of 1," in capsys.readouterr().out


def test_a_pruned_sweep_submits_its_rungs_in_turn(slurm, submit, config, tmp_path):
    root, shared = tmp_path / "sweep", ["DATASETS.VAL", "toy_points_test", "SOLVER.MAX_EPOCHS", "8"]
    shared += ["DATASETS.TEST.0.seed", "2"]
    submit(root, "--slurm", "--prune", "SOLVER.BASE_LR", "0,0.05,1e30", *shared, command="sweep")
    slurm.wait(lambda: not slurm.run("squeue", "--noheader").stdout)
    states = [status(root / f"base_lr={rate}")["state"] for rate in ("0", "0.05", "1e+30")]
    assert states == ["pruned", "finished", "failed"], log(root)
    assert status(root / "base_lr=0")["steps_saved"] == 16
    expected = unbroken_weights(config, tmp_path / "alone", "SOLVER.BASE_LR", 0.05, *shared)
    torch.testing.assert_close(final_weights(root / "base_lr=0.05"), expected, rtol=0, atol=0)


def test_a_job_submitted_from_an_array_task_requeues_itself_though_slurm_stumbles(
    slurm, config, tmp_path
):
    for name in ("squeue", "scontrol"):  # each fails the first time
        (tmp_path / name).write_text(
            f'#!/bin/sh\nmkdir "$0.failed" 2>&- && exit 1\nexec {shutil.which(name)} "$@"\n'
        )
        (tmp_path / name).chmod(0o755)
    folder = tmp_path / "run"
    command = [sys.executable, "-m", "toolkit", "submit", "--config-file", config]
    command += ["--setup", f"export GATE=2 PATH={tmp_path}:$PATH", "OUTPUT_DIR", folder]
    script = shlex.join(["srun", *map(str, command)])
    words = ["--parsable", "--array=3", f"-o{tmp_path}/parent.out", "--wrap", script]
    parent = slurm.run("sbatch", *words).stdout.strip()
    slurm.wait(lambda: slurm.show(parent, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"))
    job = (folder / "launch" / "slurm_job_id").read_text().strip()
    reach(slurm, job, folder / "at_2")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait_until_idle(job) == "PENDING", log(folder)
    assert slurm.show(parent, "JobState") == "COMPLETED"
    assert len(list(tmp_path.glob("*.failed"))) == 2


@pytest.mark.parametrize("warned", [True, False])
def test_a_step_that_outlasts_the_limit_is_requeued_from_a_periodic_save(
    slurm, submit, tmp_path, warned
):
    job = submit(tmp_path, "--time", "60", "--save-lead", "1", env="TOY_FAULT=hang@4")
    slurm.wait(lambda: read_json(tmp_path / "status.json").get("steps_saved") == 4)
    slurm.run("scontrol", "update", f"JobId={job}", f"EndTime=now+{20 if warned else 1}")
    if warned:
        slurm.run("scancel", "--batch", "--signal=USR1", job)
    slurm.wait(lambda: slurm.show(job, "Restarts") == "1", seconds=120)
    assert "Requeueing" in log(tmp_path)
