"""Ways to run the toy plugin: in this process, or as a job of real processes."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, Preempted

TOY = Path(__file__).parent / "toy" / "toy.yaml"


@pytest.fixture
def toy_file():
    return TOY


@pytest.fixture
def toy_cfg(tmp_path):
    """`toy_cfg(folder name, KEY, VALUE, ...)`."""
    return lambda name="run", *opts: load_config(TOY, ["OUTPUT_DIR", tmp_path / name, *opts])


@pytest.fixture
def train(toy_cfg, monkeypatch):
    """Train here, with --resume, and return the folder. `fault` must stop it with a signal."""

    def run(name="run", *opts, fault="", trainer=DefaultTrainer, **kwargs):
        monkeypatch.setenv("TOY_FAULT", fault)
        built = trainer(toy_cfg(name, *opts), **{"resume": True, **kwargs})
        with pytest.raises(Preempted) if fault else contextlib.nullcontext():
            built.train()
        return built.output_dir

    return run


# It runs in a process forked from a server that has imported torch, which saves seconds per job.
_COMMAND = """
import multiprocessing, os, sys
os.setsid()
os.environ.clear()
os.environ.update(env)
multiprocessing.set_start_method("fork", force=True)
sys.stdout = sys.stderr = open(log, "w", buffering=1)
os.dup2(sys.stdout.fileno(), 1)
os.dup2(sys.stdout.fileno(), 2)
from toolkit.cli import main
sys.exit(main(argv))
"""


class Job:
    """A `toolkit` command in a session of its own."""

    def __init__(self, argv, env, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["toolkit.testing.probe", "torch._dynamo"])
        names = {
            "argv": [str(word) for word in argv],
            "env": {**os.environ, **env},
            "log": str(log),
        }
        self.log = log
        self.process = context.Process(target=exec, args=(_COMMAND, names))
        self.process.start()
        self.pid = self.process.pid

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def wait(self, status=0):
        self.process.join(300)
        assert self.process.exitcode == status, self.output
        self.until(lambda: not self.members())
        return self

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def members(self):
        """The live processes that the job started, and itself."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.pid and process.status() != "zombie":
                    found.append(process)
        return found


@pytest.fixture
def command(tmp_path):
    """`command(*words, env=)` starts `toolkit` with these words."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    started = []

    def start(*words, env=None):
        started.append(Job(words, env or {}, tmp_path / f"job{len(started)}.log"))
        return started[-1]

    yield start
    for each in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(each.pid, signal.SIGKILL)


@pytest.fixture
def job(command, tmp_path):
    """`job(folder name, *arguments, procs=, fault=, env=)` starts `toolkit train --resume`."""

    def start(name, *arguments, procs=1, fault="", env=None, config=TOY):
        argv = ["train", "--config-file", config, "--resume", "--num-procs", procs]
        argv += ["OUTPUT_DIR", tmp_path / name, *arguments]
        return command(*argv, env={"TOY_FAULT": fault, **(env or {})})

    return start


@pytest.fixture
def machines(tmp_path):
    """The words to put before a command to run it on `node0` or `node1`.

    Those are two network namespaces, joined by the interface `wire` and by nothing else.
    """
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"toolkit{os.getpid()}-{number}" for number in (0, 1)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for number, name in enumerate(names):
        commands += [f"-n {name} addr add 192.0.2.{number + 1}/24 dev wire"]
        commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n192.0.2.1 node0\n192.0.2.2 node1\n")
    # The host name and the hosts file are those of the command's own namespaces alone.
    enter = 'mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
    inside = ["unshare", "--uts", "--mount", "sh", "-c", enter, str(tmp_path / "hosts")]
    # `ip netns exec` would mount a new /sys, without the cgroups that slurmd looks for.
    prefixes = [
        ["nsenter", f"--net=/run/netns/{name}", *inside, f"node{number}"]
        for number, name in enumerate(names)
    ]
    try:
        for words in [*(["ip", *each.split()] for each in commands), [*prefixes[0], "true"]]:
            if (result := subprocess.run(words, capture_output=True)).returncode:
                pytest.skip(f"cannot make namespaces: {result.stderr.decode()}")
        yield prefixes
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
