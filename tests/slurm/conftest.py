"""Real Slurm clusters with their own ports, key and state: one node on loopback, or two nodes."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scontrol", "scancel")

# A job in `urgent` pre-empts those in the other partitions, in the way that each is named.
SETTINGS = """\
ClusterName=toolkit
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600
ReturnToService=2
{nodes}
PartitionName=requeued Nodes=ALL Default=YES
PartitionName=cancelled Nodes=ALL PreemptMode=CANCEL
PartitionName=graceful Nodes=ALL PreemptMode=CANCEL GraceTime=120
PartitionName=urgent Nodes=ALL PreemptMode=OFF PriorityTier=2
"""


class Cluster:
    def __init__(self, settings, prefix):
        self.prefix = prefix
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.env["SLURM_CONF"] = str(settings)

    def run(self, *command, **options):
        words = [*self.prefix, *map(str, command)]
        options = {"check": True, "timeout": 300} | options
        return subprocess.run(words, env=self.env, capture_output=True, text=True, **options)

    def show(self, job, field):
        words = self.run("scontrol", "show", "job", job).stdout.split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{field}="))

    def wait(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.run("scontrol", "show", "job").stdout
            time.sleep(0.3)

    def wait_until_idle(self, job):
        """Wait for the start that is running to end, and return the job's state after it."""
        self.wait(lambda: self.show(job, "JobState") not in ("RUNNING", "SIGNALING", "COMPLETING"))
        return self.show(job, "JobState")

    def start_now(self, job):
        """Spare a requeued job its two minutes of waiting."""
        # A requeue revokes the job's credentials, and slurmd compares their times in whole seconds.
        time.sleep(1.5)
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now")
        self.wait(lambda: self.show(job, "JobState") != "PENDING")

    def clear(self):
        self.run("scancel", "--me")
        self.wait(lambda: not self.run("squeue", "--noheader").stdout, seconds=90)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextlib.contextmanager
def running_cluster(machines=()):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}: install slurmctld slurmd slurm-client munge")
    if os.geteuid() != 0:
        pytest.skip("starting a Slurm cluster needs root")
    with contextlib.ExitStack() as stack:
        # Not under pytest's folder: the path of a socket must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        addresses = {socket.gethostname().partition(".")[0]: "127.0.0.1"}
        if machines:
            addresses = {"node0": "192.0.2.1", "node1": "192.0.2.2"}
        prefixes, (host, address) = machines or [[]], next(iter(addresses.items()))
        nodes = "\n".join(f"NodeName={k} NodeAddr={v} CPUs=8" for k, v in addresses.items())
        values = {"host": host, "address": address, "nodes": nodes, "user": getpass.getuser()}
        settings = folder / "slurm.conf"
        settings.write_text(SETTINGS.format(**values, folder=folder, ports=_free_ports(2)))
        cluster = Cluster(settings, prefixes[0])
        log = stack.enter_context((folder / "daemons.log").open("a"))

        def start(*command):
            daemon = subprocess.Popen(command, env=cluster.env, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def wait_for(condition):
            deadline = time.monotonic() + 60
            while not condition():
                assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
                time.sleep(0.2)

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-F", "--force", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_for((folder / "munge.socket").exists)
        start(*prefixes[0], "slurmctld", "-D")
        for name, prefix in zip(addresses, prefixes, strict=True):
            (folder / f"spool-{name}").mkdir()
            start(*prefix, "slurmd", "-D")
        wait_for(lambda: cluster.run("sinfo", "-h", "-o%T", check=False).stdout == "idle\n")
        stack.callback(cluster.clear)
        yield cluster


@pytest.fixture(scope="session")
def _cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(_cluster, monkeypatch):
    """The cluster, with an empty queue. Slurm's commands reach it from this process too."""
    monkeypatch.setenv("SLURM_CONF", _cluster.env["SLURM_CONF"])
    yield _cluster
    _cluster.clear()


@pytest.fixture
def two_nodes(machines):
    with running_cluster(machines) as cluster:
        yield cluster
