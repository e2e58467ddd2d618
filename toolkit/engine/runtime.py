"""The hardware settings of a config: device, threads, precision and the division of batches."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from toolkit.config import CfgNode
from toolkit.data import BatchPlan
from toolkit.data.plan import LoaderNumbers
from toolkit.launch import watchdog
from toolkit.utils import comm
from toolkit.utils import device as devices

_MAX_AUTO_WORKERS = 8


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How this rank computes: its device, precision, threads and share of each batch.

    Make one with `from_config`, and do the work inside `applied()`.

    Attributes:
        cfg: the run's config.
        plan: the batch sizes, and how each batch is divided among ranks and chunks.
        amp_dtype: the type that autocast uses, or None if `SOLVER.AMP` is off.
        threads: the number of CPU threads that torch uses in this process.
    """

    cfg: CfgNode
    plan: BatchPlan
    amp_dtype: torch.dtype | None
    threads: int

    @classmethod
    def from_config(cls, cfg: CfgNode, earlier: Mapping[str, Any] | None = None) -> Self:
        """Choose the device, and resolve the config's `auto` values for this machine.

        Args:
            cfg: the config, as `settle_config` returns it.
            earlier: on resume, the `environment` in the checkpoint. The run's earlier choices for
                `auto` values are reused where they still apply.

        Raises:
            UserError: if `MODEL.DEVICE` names a device that is not available.
        """
        earlier, world = earlier or {}, comm.get_world_size()
        device = devices.select(cfg.MODEL.DEVICE, began_on=earlier.get("device", ""))
        same_ranks = earlier.get("process count") == world
        threads = _threads(cfg, earlier["thread count"] if same_ranks else None)
        amp_dtype = _amp_dtype(cfg, device, earlier.get("precision"))
        return cls(cfg, _plan(cfg, device), amp_dtype, threads)

    @contextlib.contextmanager
    def applied(self, training: bool = True) -> Iterator[None]:
        """Return a context that applies the process-wide torch settings, and then restores them.

        They are the thread count, `DETERMINISTIC`, `CUDA.BENCHMARK` and `CUDA.TF32`. Inside the
        context, a watchdog ends the process if the job hangs; see `DISTRIBUTED.TIMEOUT`.

        Args:
            training: pass False for evaluation alone, which leaves `CUDA.BENCHMARK` off.
        """
        cfg = self.cfg
        comm.set_timeout(cfg.DISTRIBUTED.TIMEOUT)
        kernels = devices.kernel_settings(
            self.device,
            deterministic=cfg.DETERMINISTIC,
            benchmark=cfg.CUDA.BENCHMARK and training,
            tf32=cfg.CUDA.TF32,
        )
        with contextlib.ExitStack() as undo, kernels, watchdog.watching(cfg.DISTRIBUTED.TIMEOUT):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            yield

    @property
    def device(self) -> torch.device:
        """The device on which this rank computes."""
        return self.plan.device

    @property
    def precision(self) -> str:
        """The type of the forward pass: `float32`, `bfloat16` or `float16`."""
        return str(self.amp_dtype or torch.float32).removeprefix("torch.")

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for forward passes: `torch.autocast` if AMP is on, else a no-op."""
        if self.amp_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.amp_dtype)


def _share_of_cores() -> int:
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdecimal() and os.environ.get("SLURM_STEP_NUM_TASKS") == str(
        comm.get_world_size()
    ):
        return min(int(per_task), len(devices.usable_cores()))
    return max(len(devices.usable_cores()) // comm.get_local_size(), 1)


def _threads(cfg: CfgNode, earlier: int | None) -> int:
    if cfg.NUM_THREADS != "auto":
        return int(cfg.NUM_THREADS)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # Stay within torch's default, which counts physical cores and not hardware threads.
    default = int(asked) if asked.isdecimal() else min(_share_of_cores(), torch.get_num_threads())
    return earlier or max(default, 1)


def _amp_dtype(cfg: CfgNode, device: torch.device, earlier: str | None) -> torch.dtype | None:
    enabled = cfg.SOLVER.AMP.ENABLED
    if not (devices.profits_from_amp(device) if enabled == "auto" else enabled):
        return None
    name = cfg.SOLVER.AMP.DTYPE
    if name == "auto":
        if earlier != "float16":
            return devices.half_dtype(device)
        name = earlier
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _plan(cfg: CfgNode, device: torch.device) -> BatchPlan:
    solver, world = cfg.SOLVER, comm.get_world_size()
    workers, share = cfg.DATALOADER.NUM_WORKERS, _share_of_cores()
    chunk = -(-solver.IMS_PER_BATCH // (world * solver.ACCUMULATION_STEPS))
    # The samples that are scored must not depend on the number of processes.
    if cfg.TEST.MAX_BATCHES:
        chunk = solver.IMS_PER_BATCH
    test_batch = cfg.TEST.IMS_PER_BATCH or chunk
    return BatchPlan(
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
        loader_numbers=LoaderNumbers(),
    )
