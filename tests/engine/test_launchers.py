"""The other ways to start a job: torchrun, several machines, and a user's own script."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.engine import launch
from toolkit.launch import rendezvous
from toolkit.launch.environment import RankInfo, rank_from_environment, restoring_variables
from toolkit.runs import read_json, read_status
from toolkit.testing import run_difference
from toolkit.utils import UserError

SCRIPT = Path(__file__).parents[2] / "tools" / "train_net.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def in_srun(monkeypatch):
    """Task 5 of 7, on the last of three nodes."""
    env = {"STEP_NUM_TASKS": 7, "STEP_TASKS_PER_NODE": "2(x2),3", "STEP_NUM_NODES": 3, "NODEID": 2}
    env |= {"PROCID": 5, "LOCALID": 1, "JOB_ID": 123456, "STEP_ID": 0}
    for name, value in (env | {"STEP_NODELIST": "rack2-n[08-09,11],other"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def test_ranks_come_from_slurms_environment(in_srun, monkeypatch):
    assert rank_from_environment() == RankInfo(5, 7, 1, 3, "tcp://rack2-n08:23456")
    monkeypatch.setenv("MASTER_ADDR", "first")
    assert rank_from_environment() == RankInfo(5, 7, 1, 3, "tcp://first:23456")


def test_a_command_that_a_rank_starts_is_no_rank(in_srun, monkeypatch):
    with restoring_variables():
        rank_from_environment().export()
        assert rank_from_environment().rank == 5  # the rank itself may join again
        monkeypatch.setattr(os, "getpid", os.getppid)
        assert rank_from_environment() is None
        monkeypatch.setenv("SLURM_STEP_ID", "1")  # unless it is another srun's
        assert rank_from_environment().rank == 5
    assert "RANK" not in os.environ


def as_rank(rank, port, size=2):
    place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in place.items()} | {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize(("name", "value"), [("RANK", "2"), ("RANK", "x"), ("MASTER_PORT", "")])
def test_variables_that_describe_no_place_are_refused(monkeypatch, name, value):
    for pair in (as_rank(0, free_port()) | {name: value}).items():
        monkeypatch.setenv(*pair)
    with pytest.raises(UserError, match=name):
        launch(print)


@pytest.mark.parametrize("rank", [0, 1])
def test_waiting_for_a_peer_is_told_and_has_a_limit(monkeypatch, capsys, rank):
    monkeypatch.setattr(rendezvous, "_FIRST_NOTE_S", 0.2)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    for pair in as_rank(rank, free_port()).items():
        monkeypatch.setenv(*pair)
    with pytest.raises(UserError, match=f"Gave up waiting for rank {1 - rank} at 127.0.0.1"):
        launch(print, timeout=lambda: 2)
    assert "to train alone, unset them" in capsys.readouterr().err


def test_waiting_for_a_peer_ends_on_a_signal(job):
    with socket.create_server(("127.0.0.1", 0)) as mute:  # takes the call, and never answers
        second = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}"]
        jobs = [
            job("stray", "DISTRIBUTED.TIMEOUT", 500, env=as_rank(0, free_port())),
            job("unanswered", env=as_rank(1, mute.getsockname()[1])),
            job("alone", *second, procs=2),
        ]
        for each in jobs:
            each.until(lambda each=each: "Waiting for rank" in each.output)
            os.killpg(each.pid, signal.SIGINT)
        for each in jobs:
            assert "Stopped by a signal while waiting" in each.wait(75).output
    assert 400 < int(jobs[0].output.partition(" s more")[0].split()[-1]) < 500


@pytest.mark.parametrize(
    ("folder", "words", "difference"),
    [
        ("other", ["SEED", 1], "SEED is 0 on rank 0, but 1 on rank 1"),
        ("other", [], "OUTPUT_DIR is"),
        ("run", ["--eval-only"], "--eval-only is False on rank 0, but True on rank 1"),
    ],
)
def test_processes_with_different_commands_do_not_merge(job, tmp_path, folder, words, difference):
    port = free_port()
    for each in [job("run", env=as_rank(0, port)), job(folder, *words, env=as_rank(1, port))]:
        assert difference in each.wait(2).output
    assert not (tmp_path / "run").exists() and not (tmp_path / "other").exists()


def test_machines_that_count_differently_are_refused(job):
    flags = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}"]
    for each in [job("run", *flags, "--machine-rank", rank, procs=1 + rank) for rank in (0, 1)]:
        assert "expects 2 processes, but one on" in each.wait(2).output


def test_a_start_ignores_what_a_killed_one_left_at_its_address(job, tmp_path):
    def start(rank):
        flags = ["--num-machines", 2, "--dist-url", (tmp_path / "store").as_uri()]
        return job("run", *flags, "--machine-rank", rank, env={"GLOO_SOCKET_IFNAME": "lo"})

    killed = start(0)
    killed.until(lambda: "Waiting for rank 1" in killed.output)
    os.killpg(killed.pid, signal.SIGKILL)
    early = start(1)  # It signs in with the dead rank 0, and has to move on to the next.
    early.until(lambda: "Waiting for" in early.output)
    start(0).wait()
    early.wait()


def test_without_a_launcher_a_failure_ends_a_rank_that_is_stuck(job, tmp_path):
    port = free_port()
    stuck = job("run", fault="hang@2", env=as_rank(1, port))
    job("run", fault="raise@2", env=as_rank(0, port)).wait(1)
    assert "Rank 0 failed first: ZeroDivisionError" in stuck.wait(1).output
    assert read_status(tmp_path / "run")["error"] == "ZeroDivisionError: the toy broke"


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


@pytest.mark.slow
def test_two_machines_in_network_namespaces(machines, job, toy_file, tmp_path):
    def run(fault):
        env = os.environ | {"TOY_FAULT": fault}
        arguments = [
            SCRIPT,
            "--config-file",
            toy_file,
            "--resume",
            "--num-procs=2",
            "--num-machines=2",
        ]
        arguments += ["--dist-url=tcp://node0:29500", f"OUTPUT_DIR={tmp_path}/run"]
        started = [
            subprocess.Popen(
                [*machine, sys.executable, *arguments, f"--machine-rank={rank}"],
                env=env,
            )
            for rank, machine in enumerate(machines)
        ]
        return [process.wait(600) for process in started]

    assert run("SIGTERM@2@3") == [75, 75]
    assert run("SIGKILL@6@2") == [1, 1]
    assert read_status(tmp_path / "run")["error"].startswith("Rank 2 was killed by SIGKILL")
    assert run("") == [0, 0]
    job("whole", procs=4).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "run") is None


@pytest.mark.slow
def test_two_torchrun_agents_whose_restart_counts_differ(machines, job, toy_file, tmp_path):
    """The second agent's worker never fails: it is restarted for its peer, which is not counted."""
    (tmp_path / "once.py").write_text(
        "import os, pathlib, signal, socket, time, toy\n"
        "mark = pathlib.Path(__file__).with_name(socket.gethostname())\n"
        "is_first = not mark.exists()\n"
        "mark.write_text(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        "def fault(step):\n"
        "    if is_first and step == 6 and mark.name == 'node0':\n"
        "        os._exit(1)\n"
        "    if is_first and step == 6:\n"
        "        signal.signal(signal.SIGTERM, signal.SIG_DFL)\n"
        "        time.sleep(600)\n"
        "toy.fault = fault\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=1", SCRIPT]
    command += ["--resume", "--config-file", toy_file, f"OUTPUT_DIR={tmp_path}/run"]
    command += [f"PLUGINS={tmp_path}/once.py"]
    agents = [subprocess.Popen([*machine, *command]) for machine in machines]
    try:
        assert [agent.wait(600) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert [(tmp_path / node).read_text() for node in ("node0", "node1")] == ["1", "0"]
    job("whole", procs=2).wait()
    assert run_difference(tmp_path / "whole", tmp_path / "run") is None


@pytest.mark.slow
def test_workers_save_when_torchrun_is_killed(toy_file, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", SCRIPT]
    command += ["--config-file", toy_file, f"OUTPUT_DIR={tmp_path}", "SOLVER.MAX_ITER=1000000"]
    env = os.environ | {"TOY_FAULT": "SIGKILL>launcher@1@0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    status = read_json(tmp_path / "status.json")
    assert status["state"] == "stopped" and status["steps_saved"] >= 2, result.stderr


@pytest.mark.slow
def test_a_file_plugin_reaches_spawned_loader_workers(job, tmp_path):
    short = ["SOLVER.MAX_ITER", 3, "TEST.IMS_PER_BATCH", 23]
    job("spawned", *short, "DATALOADER", "{NUM_WORKERS: 1, START_METHOD: spawn}").wait()
    job("plain", *short).wait()
    assert run_difference(tmp_path / "plain", tmp_path / "spawned") is None
