"""Where this process stands in a job, and how it meets the others."""

import dataclasses
import datetime
import os
import re
import subprocess
import sys
import tempfile
import urllib.parse
from pathlib import Path

import torch.distributed as dist

from toolkit.utils import UserError, comm
from toolkit.utils import device as devices

_MEETING_TIMEOUT = datetime.timedelta(minutes=30)


@dataclasses.dataclass(frozen=True)
class Place:
    """A process's ranks, and the URL at which the job's processes meet."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    url: str


def place_from_environment() -> Place | None:
    """The place that torchrun or srun gave this process, if either started several."""
    env = os.environ
    if "RANK" in env and "MASTER_ADDR" in env and int(env.get("WORLD_SIZE", 1)) > 1:
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), *local, "env://")
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        tasks_here = _tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
        rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        return Place(rank, size, int(env["SLURM_LOCALID"]), tasks_here, _slurm_url())
    return None


def _tasks_per_node(text: str) -> list[int]:
    """Slurm's `2(x3),1` as [2, 2, 2, 1]."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]


def _slurm_url() -> str:
    env = os.environ
    job, step = int(env["SLURM_JOB_ID"]), int(env["SLURM_STEP_ID"])
    if int(env["SLURM_STEP_NUM_NODES"]) == 1:
        attempt = f"{env.get('SLURM_RESTART_COUNT', 0)}.{env.get('SLURM_SRUN_COMM_PORT', 0)}"
        return Path(tempfile.gettempdir(), f"toolkit-{job}.{step}.{attempt}").as_uri()
    host = env.get("MASTER_ADDR")
    if not host:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        host = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    return f"tcp://{host}:{env.get('MASTER_PORT') or 20000 + (job + 977 * step) % 10000}"


def check_url(url: str) -> None:
    parts = urllib.parse.urlparse(url)
    has_address = parts.scheme == "tcp" and re.fullmatch(r".+:\d{1,5}", parts.netloc)
    if not (has_address or (parts.scheme == "file" and parts.path) or url == "env://"):
        raise UserError(
            f"--dist-url is {url!r}. Give tcp://HOST:PORT, where HOST is machine 0 and the port is "
            "free there, and the same on every machine."
        )


def join(place: Place) -> None:
    """Start torch.distributed: NCCL for GPU tensors, and gloo for the rest."""
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.world_size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.local_size),
    )
    if place.local_size == place.world_size and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        store, _, _ = next(
            dist.rendezvous(place.url, place.rank, place.world_size, timeout=_MEETING_TIMEOUT)
        )
    except dist.DistError as error:
        raise UserError(
            f"The job's processes could not meet at {place.url} ({str(error).splitlines()[0]}). "
            "Check that the host is machine 0 and that the port is free."
        ) from error
    # torchrun keeps its store over restarts, with the dead attempt's addresses in it.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(
        devices.prepare_process_group(place.local_rank),
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=_MEETING_TIMEOUT,
    )
    comm.create_groups(_MEETING_TIMEOUT)
