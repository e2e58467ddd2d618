"""The other ways to start a job: torchrun, several machines, and a user's own script."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.engine.distributed.place import Place, place_from_environment
from toolkit.testing import run_difference

SCRIPT = Path(__file__).parents[2] / "tools" / "train_net.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_ranks_come_from_slurms_environment(monkeypatch):
    env = {"STEP_NUM_TASKS": 7, "STEP_TASKS_PER_NODE": "2(x2),3", "STEP_NUM_NODES": 3, "NODEID": 2}
    for name, value in (env | {"PROCID": 5, "LOCALID": 1, "JOB_ID": 123456, "STEP_ID": 0}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("MASTER_ADDR", "first")
    assert place_from_environment() == Place(5, 7, 1, 3, "tcp://first:23456")


def test_two_jobs_and_two_machines_at_once(job, tmp_path):
    alone = job("one_machine", procs=2)
    flags = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}"]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    for each in [alone, *(job("two", *flags, "--machine-rank", rank, env=env) for rank in (0, 1))]:
        each.wait()
    assert run_difference(tmp_path / "one_machine", tmp_path / "two") is None


@pytest.mark.slow
def test_torchrun_restarts_a_failed_job_exactly(job, toy_file, tmp_path):
    (tmp_path / "once.py").write_text(
        "import os\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    os.environ['TOY_FAULT'] = 'SIGKILL@6@1'\n"
    )
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", SCRIPT, "--resume"]
    command += [
        "--config-file",
        toy_file,
        f"OUTPUT_DIR={tmp_path}/run",
        f"PLUGINS={tmp_path}/once.py",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "Resuming from" in result.stdout
    job("whole", procs=2).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "run") is None


@pytest.fixture
def machines():
    """Two network namespaces joined by a cable, and by nothing else."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"toolkit{os.getpid()}-{number}" for number in (0, 1)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for number, name in enumerate(names):
        commands += [f"-n {name} addr add 192.0.2.{number + 1}/24 dev wire"]
        commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
    try:
        for command in commands:
            if (result := subprocess.run(["ip", *command.split()], capture_output=True)).returncode:
                pytest.skip(f"cannot make network namespaces: {result.stderr.decode()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.slow
def test_two_machines_in_network_namespaces(machines, job, toy_file, tmp_path):
    def run(fault):
        env = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "TOY_FAULT": fault}
        arguments = [
            SCRIPT,
            "--config-file",
            toy_file,
            "--resume",
            "--num-procs=2",
            "--num-machines=2",
        ]
        arguments += ["--dist-url=tcp://192.0.2.1:29500", f"OUTPUT_DIR={tmp_path}/run"]
        started = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, sys.executable, *arguments, f"--machine-rank={rank}"],
                env=env,
            )
            for rank, name in enumerate(machines)
        ]
        return [process.wait(600) for process in started]

    assert run("SIGTERM@2@3") == [75, 75]
    assert run("SIGKILL@6@2") == [1, 1]
    assert run("") == [0, 0]
    job("whole", procs=4).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "run") is None


@pytest.mark.slow
def test_a_file_plugin_reaches_spawned_loader_workers(job, tmp_path):
    short = ["SOLVER.MAX_ITER", 3, "TEST.IMS_PER_BATCH", 23]
    job("spawned", *short, "DATALOADER", "{NUM_WORKERS: 1, START_METHOD: spawn}").wait()
    job("plain", *short).wait()
    assert run_difference(tmp_path / "plain", tmp_path / "spawned") is None
