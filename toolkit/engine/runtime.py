"""The hardware side of a config: device, threads, precision and the division of batches."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from toolkit.config import CfgNode
from toolkit.data import BatchPlan
from toolkit.utils import UserError, comm
from toolkit.utils import device as devices

GRADIENT_ORDER = "order of gradient sums"

_MAX_AUTO_WORKERS = 8


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How this rank computes.

    Attributes:
        gradient_order: whether DDP groups gradients in the order of the `model`, or, in a run that
            version 1.0 began, in that of the `optimizer`. It decides how their sums are rounded.
    """

    plan: BatchPlan
    amp_dtype: torch.dtype | None
    threads: int
    gradient_order: str = "model"

    @property
    def device(self) -> torch.device:
        return self.plan.device

    @property
    def precision(self) -> str:
        return str(self.amp_dtype or torch.float32).removeprefix("torch.")

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.amp_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.amp_dtype)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _share_of_cores() -> int:
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdecimal() and os.environ.get("SLURM_STEP_NUM_TASKS") == str(
        comm.get_world_size()
    ):
        return min(int(per_task), available_cores())
    return max(available_cores() // comm.get_local_size(), 1)


def _threads(cfg: CfgNode, earlier: int | None) -> int:
    if cfg.NUM_THREADS != "auto":
        return int(cfg.NUM_THREADS)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torch's own default counts physical cores, which is better than counting their threads.
    default = int(asked) if asked.isdecimal() else min(_share_of_cores(), torch.get_num_threads())
    return earlier or max(default, 1)


def _amp_dtype(cfg: CfgNode, device: torch.device, earlier: str | None) -> torch.dtype | None:
    if not cfg.SOLVER.AMP.ENABLED:
        return None
    name = cfg.SOLVER.AMP.DTYPE
    if name == "auto":
        if earlier != "float16":
            return devices.half_dtype(device)
        name = earlier
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def build_runtime(cfg: CfgNode, earlier: Mapping[str, Any]) -> Runtime:
    """`earlier` is the circumstances of the run that is resumed, whose `auto` values are reused."""
    device = devices.select(cfg.MODEL.DEVICE, began_on=earlier.get("device", ""))
    solver, world = cfg.SOLVER, comm.get_world_size()
    workers, share = cfg.DATALOADER.NUM_WORKERS, _share_of_cores()
    chunk = -(-solver.IMS_PER_BATCH // (world * solver.ACCUMULATION_STEPS))
    if cfg.TEST.MAX_BATCHES:  # the samples scored must not depend on the process count
        chunk = solver.IMS_PER_BATCH
    test_batch = cfg.TEST.IMS_PER_BATCH or chunk
    plan = BatchPlan(
        batch_size=solver.IMS_PER_BATCH,
        accumulation_steps=solver.ACCUMULATION_STEPS,
        seed=cfg.SEED,
        device=device,
        num_workers=(min(share, _MAX_AUTO_WORKERS) if share > 1 else 0)
        if workers == "auto"
        else workers,
        auto_workers=workers == "auto",
        start_method=None if cfg.DATALOADER.START_METHOD == "auto" else cfg.DATALOADER.START_METHOD,
        test_batch_size=test_batch,
        max_test_samples=cfg.TEST.MAX_BATCHES * test_batch or None,
    )
    same_ranks = earlier.get("process count") == world
    threads = _threads(cfg, earlier["thread count"] if same_ranks else None)
    # A sum of two terms does not depend on their order, so only larger jobs keep the older one.
    order = earlier.get(GRADIENT_ORDER, "optimizer") if same_ranks and world > 2 else "model"
    return Runtime(plan, _amp_dtype(cfg, device, earlier.get("precision")), threads, order)


@contextlib.contextmanager
def torch_settings(cfg: CfgNode, runtime: Runtime, training: bool) -> Iterator[None]:
    """Apply the config's process-wide torch settings, and put the earlier ones back afterwards."""
    comm.set_timeout(cfg.DISTRIBUTED.TIMEOUT)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(runtime.threads)
        with devices.kernel_settings(
            runtime.device,
            deterministic=cfg.DETERMINISTIC,
            benchmark=cfg.CUDA.BENCHMARK and training,
            tf32=cfg.CUDA.TF32,
        ):
            yield


@contextlib.contextmanager
def explaining_out_of_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(
            error
        ):
            raise UserError(f"The device ran out of memory. {cure}") from error
        raise
