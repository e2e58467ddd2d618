"""The lock on a run's folder, and what a job does that has lost the folder all the same."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import types

import pytest

from toolkit.engine import DefaultTrainer, HookBase, Preempted
from toolkit.runs import RunFolder, read_status
from toolkit.testing import run_difference
from toolkit.utils import UserError, signals


def in_step(step, action):
    class Act(HookBase):
        def after_step(self):
            if self.trainer.iter == step:
                action(self.trainer.output_dir)

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [*super().build_hooks(), Act()]

    return Trainer


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_copying_the_folder_keeps_the_lock(train, job, tmp_path):
    def copy_and_intrude(folder):
        shutil.copytree(folder, tmp_path / "backup")
        assert read_status(folder)["state"] == "running"
        assert "Another job is running" in job("run").wait(2).output

    # A save in the background could rename a file while the folder is being copied.
    folder = train("run", "CHECKPOINT.BACKGROUND", False, trainer=in_step(5, copy_and_intrude))
    assert read_status(folder)["state"] == "finished"


@pytest.mark.parametrize("procs", [1, 2])
def test_a_paused_job_leaves_a_reused_folder_alone(job, train, tmp_path, procs):
    opts = ["LOG_PERIOD", 1, "TENSORBOARD.ENABLED", True, "CHECKPOINT.BACKGROUND", False]
    paused, folder = job("run", *opts, procs=procs, fault="SIGSTOP>group@5@0"), tmp_path / "run"
    paused.until(lambda: {each.status() for each in paused.members()} == {"stopped"})
    shutil.rmtree(folder)
    before = contents(train("run", "SEED", 5))
    os.killpg(paused.pid, signal.SIGCONT)
    assert "no longer this job's" in paused.wait(1).output
    assert contents(folder) == before


@pytest.mark.parametrize("loss", ["deleted", "moved", "lock deleted"])
def test_a_job_that_lost_its_folder_unawares_writes_nothing(train, job, tmp_path, loss):
    """As after a frozen container or a lapsed NFS lease, of which no signal tells."""
    before = {}

    def lose(folder):
        if loss == "lock deleted":
            (folder / ".lock").unlink()
        else:
            folder.rename(tmp_path / "moved") if loss == "moved" else shutil.rmtree(folder)
        job("run").wait()
        before.update(contents(folder))

    with pytest.raises(RuntimeError, match="no longer this job's"):
        train("run", "CHECKPOINT.BACKGROUND", False, trainer=in_step(3, lose))
    after = contents(tmp_path / "run")
    assert after.keys() == before.keys()
    assert [path.name for path in before if before[path] != after[path]] in ([], ["log.txt"])


def test_a_lock_file_that_is_merely_cleaned_away_ends_nothing(train):
    cleaned = train("cleaned", trainer=in_step(3, lambda folder: (folder / ".lock").unlink()))
    assert run_difference(train("whole", trainer=in_step(3, lambda folder: None)), cleaned) is None


def test_a_trainer_that_never_ran_blocks_no_other_of_its_process(toy_cfg, train):
    unused = DefaultTrainer(toy_cfg())
    assert read_status(train("run"))["state"] == "finished"
    with pytest.raises(RuntimeError, match="no longer this job's"):
        unused.train()


@pytest.fixture
def dead_machine(tmp_path, monkeypatch):
    """A lock that outlives its job on another machine, until the returned process ends."""
    monkeypatch.setattr("toolkit.runs.folder._DYING_S", 0.1)
    (tmp_path / "run").mkdir()
    status = {"state": "running", "host": "elsewhere", "pid": os.getpid()}
    (tmp_path / "run" / "status.json").write_text(json.dumps(status))
    code = "import fcntl; f = open('.lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], cwd=tmp_path / "run", **pipes) as holder:
        holder.stdout.readline()
        yield holder
        holder.kill()


def test_the_lock_of_a_dead_machine_is_waited_for(dead_machine, train):
    threading.Timer(4, dead_machine.kill).start()
    folder = train("run")
    assert read_status(folder)["state"] == "finished"


def test_that_wait_is_told_has_a_limit_and_ends_on_a_signal(dead_machine, tmp_path, caplog):
    with pytest.raises(UserError, match="Another job is running"):
        RunFolder(tmp_path / "run").lock(patience=1)
    assert "Waiting up to 1 s" in caplog.text
    with signals.deferred(), pytest.raises(Preempted):
        signal.raise_signal(signal.SIGTERM)
        RunFolder(tmp_path / "run").lock(patience=600)


def test_off_linux_the_lock_needs_no_struct(tmp_path, monkeypatch):
    """macOS has F_OFD_SETLK, with another layout of `struct flock`."""
    monkeypatch.setattr("toolkit.runs.lock.sys", types.SimpleNamespace(platform="darwin"))
    folder = RunFolder(tmp_path)
    with folder.lock(), (tmp_path / ".lock").open() as other:
        assert folder.is_locked()
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert not folder.is_locked()


@pytest.mark.parametrize("name", ["config.yaml", "results.json", "metrics.json", "status.json"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_run_replaces_no_file_of_the_users(train, tmp_path, name, resume):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=f"{name} was not written by a run"):
        train(resume=resume)
    assert (tmp_path / "run" / name).read_text() == '{"mine": 1}'
