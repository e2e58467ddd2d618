"""What a stop or a failure leaves: the save, the exit status and `status.json`."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from toolkit.checkpoint import read_checkpoint
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.runs import read_json, read_status
from toolkit.utils import exit_status, signals


def with_hook(hook):
    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [*super().build_hooks(), hook]

    return Trainer


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR2", "SIGXCPU"])
def test_a_hang_up_and_other_schedulers_warnings_save(train, name):
    earlier = signal.signal(signal.Signals[name], signal.SIG_DFL)
    try:
        folder = train("run", fault=f"{name}@1")
    finally:
        signal.signal(signal.Signals[name], earlier)
    assert read_checkpoint(folder / "model_0000001.pth")["iteration"] == 1


def test_nohup_is_respected():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.deferred():
            signal.raise_signal(signal.SIGHUP)
            assert not signals.stop_requested()
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_output_without_a_reader_and_an_echoed_ctrl_c_do_not_end_a_stop():
    code = (
        "import os, signal, sys, threading\n"
        "from toolkit.utils import errors, signals\n"
        "def main():\n"
        "    with signals.deferred():\n"
        "        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))\n"
        "        signal.setitimer(signal.ITIMER_REAL, 0.02)\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "        print('flushed', flush=True)\n"
        "        print('left in the buffer')\n"
        "        raise errors.Preempted\n"
        "sys.exit(errors.exit_status(main))\n"
    )
    reader, writer = os.pipe()
    os.close(reader)
    assert (
        subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=writer).returncode == 75
    )
    os.close(writer)


def test_a_broken_pipe_that_is_not_the_output_is_told(capsys):
    near, far = socket.socketpair()
    far.close()
    with near:
        assert exit_status(near.send, b"x") == 1
    assert "BrokenPipeError" in capsys.readouterr().err


@pytest.mark.parametrize("background", [False, True])
def test_the_status_follows_periodic_saves(job, tmp_path, background):
    opts = ["SOLVER.CHECKPOINT_PERIOD", 3, "CHECKPOINT.BACKGROUND", background]
    stuck = job("run", *opts, "TEST.EVAL_PERIOD", 0, fault="hang@6")
    stuck.until(lambda: read_status(tmp_path / "run").get("steps_saved") == 6)
    assert read_checkpoint(tmp_path / "run" / "model_0000005.pth")["iteration"] == 5


def test_a_save_that_failed_is_not_counted(train, tmp_path):
    class Obstruct(HookBase):
        def before_train(self):
            (self.trainer.output_dir / "model_0000005.pth").mkdir()

    with pytest.raises(RuntimeError, match="Cannot write"):
        train(
            "run",
            "SOLVER.CHECKPOINT_PERIOD",
            3,
            "TEST.EVAL_PERIOD",
            0,
            trainer=with_hook(Obstruct()),
        )
    status = read_status(tmp_path / "run")
    assert (status["state"], status["steps_saved"]) == ("failed", 3)


def test_a_hook_that_exits_is_a_failure(train, tmp_path):
    class Leave(HookBase):
        def after_step(self):
            sys.exit("no licence")

    with pytest.raises(SystemExit):
        train("run", trainer=with_hook(Leave()))
    assert read_status(tmp_path / "run")["error"] == "SystemExit: no licence"


@pytest.mark.parametrize(
    ("fault", "rank", "error"),
    [
        ("raise@5@1", 1, "ZeroDivisionError: the toy broke"),
        ("SIGKILL@5@1", 1, "Rank 1 was killed by SIGKILL"),
        ("SIGKILL@5@0", 0, "Rank 0 was killed by SIGKILL"),
    ],
)
def test_the_status_has_the_cause_not_its_echo(job, tmp_path, fault, rank, error):
    job("run", "CHECKPOINT.BACKGROUND", False, procs=2, fault=fault).wait(1)
    status = read_json(tmp_path / "run" / "status.json")
    assert (status["state"], status["rank"], status["steps_saved"]) == ("failed", rank, 4)
    assert status["error"].startswith(error)


def test_a_rank_that_fails_while_building_is_in_the_status(job, tmp_path):
    (tmp_path / "absent.py").write_text(
        "import toy\n"
        "@toy.DATASET_REGISTRY.register()\n"
        "def on_one_machine():\n"
        "    return toy.Points() if toy.comm.is_main_process() else open('/absent/data')\n"
    )
    opts = ["PLUGINS", tmp_path / "absent.py", "DATASETS.TRAIN", "on_one_machine"]
    job("run", *opts, procs=2).wait(1)
    assert "/absent/data" in read_status(tmp_path / "run")["error"]
    job("run", procs=2).wait()
    assert "error" not in read_status(tmp_path / "run")
