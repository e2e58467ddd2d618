"""`toolkit train` under a real srun, as people start it, rightly or not."""

import contextlib
import os
import pty
import shlex
import subprocess
import sys

import pytest

from toolkit.runs import read_json
from toolkit.testing import run_difference

pytestmark = pytest.mark.slow


@pytest.fixture
def line(toy_file, tmp_path):
    """The shell line that trains the toy in `run`."""
    words = [sys.executable, "-m", "toolkit", "train", "--config-file", toy_file, "--resume"]
    return shlex.join(map(str, [*words, "OUTPUT_DIR", tmp_path / "run"]))


def test_tasks_with_their_own_seeds_and_folders_do_not_merge(slurm, line, tmp_path):
    own = f"{line} SEED $SLURM_PROCID OUTPUT_DIR {tmp_path}/$SLURM_PROCID"
    result = slurm.run("srun", "-n2", "bash", "-c", own, check=False)
    assert result.returncode == 2
    assert "SEED is 0 on rank 0, but 1 on rank 1" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_second_command_meets_anew_even_after_a_failed_one(slurm, line, tmp_path):
    script = f"TOY_FAULT=raise@5@1 {line}; cp {tmp_path}/run/status.json {tmp_path}/failed.json; "
    result = slurm.run("srun", "-n2", "bash", "-c", f"{script} {line} --eval-only")
    assert read_json(tmp_path / "failed.json")["error"] == "ZeroDivisionError: the toy broke"
    assert "Rank 1 failed first" in result.stderr
    assert "world size: 2" in (tmp_path / "run" / "eval" / "env.yaml").read_text()


@pytest.mark.parametrize("how", ["hang", "SIGSTOP"])
def test_a_stuck_task_ends_the_step(slurm, line, tmp_path, how):
    stuck = f"TOY_FAULT={how}@2@1 exec {line} DISTRIBUTED.TIMEOUT 10"
    result = slurm.run("srun", "-n2", "bash", "-c", stuck, check=False)
    assert result.returncode != 0 and "Rank 1 hung" in result.stderr
    assert ("in fault" if how == "hang" else "No answer from rank 1") in result.stderr
    assert "Rank 1 hung" in read_json(tmp_path / "run" / "status.json")["error"]


def test_a_command_typed_into_one_tasks_shell_trains_alone_and_says_so(slurm, line, tmp_path):
    terminal, tty = pty.openpty()
    streams = {"stdin": tty, "stdout": tty, "stderr": tty}
    output = b""
    with subprocess.Popen(["srun", "-n2", "--pty", "bash", "--norc"], env=slurm.env, **streams):
        os.close(tty)
        output += os.read(terminal, 4096)  # the prompt
        os.write(terminal, f"{line}; exit\n".encode())
        with contextlib.suppress(OSError):
            while block := os.read(terminal, 4096):
                output += block
    os.close(terminal)
    assert b"was typed into one task's shell, so it runs as 1 process" in output, output.decode()
    assert read_json(tmp_path / "run" / "status.json")["state"] == "finished"


def test_a_batch_script_without_srun_is_warned(slurm, line, tmp_path):
    slurm.run("sbatch", "--wait", "-n2", f"-o{tmp_path}/out", "--wrap", line)
    assert (tmp_path / "out").read_text().count("was not started by srun") == 2


def test_two_nodes_with_uneven_tasks(two_nodes, line, job, tmp_path):
    srun = ["srun", "-N2", "-n3", "bash", "-c"]
    refused = two_nodes.run(*srun, f"{line} --num-gpus 2", check=False)
    assert refused.stderr.count("has already started 1 or 2 process(es)") == 3
    two_nodes.run(*srun, f"TOY_FAULT=SIGHUP@5@2 {line}; [ $? = 75 ] && {line}")
    assert "host: node1" in (tmp_path / "run" / "log.txt.rank2").read_text()
    job("whole", procs=3).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "run") is None


def test_a_job_on_two_nodes_requeues_itself(two_nodes, toy_file, job, tmp_path):
    folder, gate = tmp_path / "run", toy_file.parents[1] / "slurm" / "gate.py"
    opts = ["PLUGINS", gate, "HOOKS", "[toy_memory, gate]"]
    command = [sys.executable, "-m", "toolkit", "submit", "--config-file", toy_file, *opts]
    command += ["--num-machines", 2, "--num-gpus", 2, "--setup", "export GATE=5"]
    number = two_nodes.run(*command, "OUTPUT_DIR", folder).stdout.split()[2].rstrip(".")
    two_nodes.wait((folder / "at_5").exists)
    two_nodes.run("scancel", "--batch", "--signal=USR1", number)
    assert two_nodes.wait_until_idle(number) == "PENDING"
    two_nodes.start_now(number)
    assert two_nodes.wait_until_idle(number) == "COMPLETED"
    job("whole", *opts, procs=4).wait()
    assert run_difference(tmp_path / "whole", folder) is None
