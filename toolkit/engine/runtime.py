"""The hardware settings of a config: device, threads, precision and the division of batches."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch

from toolkit.config import CfgNode
from toolkit.data.plan import BatchPlan, LoaderNumbers
from toolkit.launch import watchdog
from toolkit.utils import State, comm
from toolkit.utils import device as devices

_MAX_AUTO_WORKERS = 8


@dataclass(frozen=True)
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
    def from_config(cls, cfg: CfgNode, earlier: State | None = None) -> Self:
        """Choose the device, and resolve the config's `auto` values for this machine.

        Args:
            cfg: the config, as `settle_config` returns it.
            earlier: on resume, the `environment` in the checkpoint. The run's earlier choices for
                `auto` values are reused where they still apply.

        Raises:
            UserError: if `MODEL.DEVICE` names a device that is not available.
        """
        earlier = earlier or {}
        device = devices.select(cfg.MODEL.DEVICE, began_on=earlier.get("device", ""))
        threads = cfg.NUM_THREADS
        if threads == "auto":
            # Stay within torch's default, which counts physical cores and not hardware threads.
            threads = _count("OMP_NUM_THREADS") or min(_share_of_cores(), torch.get_num_threads())
            if earlier.get("process count") == comm.get_world_size():
                threads = earlier["thread count"]
        amp = cfg.SOLVER.AMP
        amp_dtype = None
        is_enabled = devices.profits_from_amp(device) if amp.ENABLED == "auto" else amp.ENABLED
        if is_enabled:
            name = amp.DTYPE
            if name == "auto" and earlier.get("precision") == "float16":
                name = "float16"
            amp_dtype = devices.half_dtype(device) if name == "auto" else getattr(torch, name)
        return cls(cfg, _plan(cfg, device), amp_dtype, threads)

    @contextmanager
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
        with (
            devices.using_threads(self.threads),
            kernels,
            watchdog.watching(cfg.DISTRIBUTED.TIMEOUT),
        ):
            yield

    @property
    def device(self) -> torch.device:
        """The device on which this rank computes."""
        return self.plan.device

    @property
    def precision(self) -> str:
        """The type of the forward pass: `float32`, `bfloat16` or `float16`."""
        return str(self.amp_dtype or torch.float32).removeprefix("torch.")

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context for forward passes: `torch.autocast` if AMP is on, else a no-op."""
        return torch.autocast(self.device.type, self.amp_dtype) if self.amp_dtype else nullcontext()


def _count(variable: str) -> int:
    """Return the number in an environment variable, or 0 if there is none."""
    text = os.getenv(variable, "")
    return int(text) if text.isdecimal() else 0


def _share_of_cores() -> int:
    cores = len(devices.usable_cores())
    per_task = _count("SLURM_CPUS_PER_TASK")
    if per_task and _count("SLURM_STEP_NUM_TASKS") == comm.get_world_size():
        return min(per_task, cores)
    return cores // comm.get_local_size() or 1


def _plan(cfg: CfgNode, device: torch.device) -> BatchPlan:
    solver = cfg.SOLVER
    loader = cfg.DATALOADER
    limit = cfg.TEST.MAX_BATCHES
    workers = loader.NUM_WORKERS
    share = _share_of_cores()
    if workers == "auto":
        workers = min(share, _MAX_AUTO_WORKERS) if share > 1 else 0
    # If only some batches are scored, their samples must not depend on the number of processes.
    chunks = 1 if limit else comm.get_world_size() * solver.ACCUMULATION_STEPS
    test_batch = cfg.TEST.IMS_PER_BATCH or math.ceil(solver.IMS_PER_BATCH / chunks)
    return BatchPlan(
        batch_size=solver.IMS_PER_BATCH,
        accumulation_steps=solver.ACCUMULATION_STEPS,
        seed=cfg.SEED,
        device=device,
        num_workers=workers,
        auto_workers=loader.NUM_WORKERS == "auto",
        start_method=None if loader.START_METHOD == "auto" else loader.START_METHOD,
        test_batch_size=test_batch,
        max_test_samples=limit * test_batch or None,
        loader_numbers=LoaderNumbers(),
    )
