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

_MAX_AUTO_WORKERS = 8


@dataclasses.dataclass(frozen=True)
class Runtime:
    plan: BatchPlan
    amp_dtype: torch.dtype | None
    threads: int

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


def select_device(name: str) -> torch.device:
    """The device of this rank for a `MODEL.DEVICE`, made current if it is a GPU."""
    name = name.lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(
            f"MODEL.DEVICE is {name!r}; expected auto, cpu, cuda, cuda:N or mps."
        ) from None
    if device.type == "cpu":
        return device
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "is_available") or not backend.is_available():  # type: ignore[union-attr]
        raise UserError(f"MODEL.DEVICE is {name}, but torch sees no such device. Use auto or cpu.")
    return _select_gpu(device) if device.type == "cuda" else device


def _select_gpu(device: torch.device) -> torch.device:
    visible = torch.cuda.device_count()
    if device.index is not None and comm.get_local_size() > 1:
        raise UserError("With several processes, set MODEL.DEVICE cuda and CUDA_VISIBLE_DEVICES.")
    bound_by_slurm = visible == 1 and "SLURM_GPUS_PER_TASK" in os.environ
    index = device.index or (0 if bound_by_slurm else comm.get_local_rank())
    if index >= visible:
        raise UserError(
            f"This process needs GPU {index}, but only {visible} are visible. Lower --num-gpus, or "
            "set MODEL.DEVICE cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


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
        old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        name = "float16" if old_gpu else earlier or "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def build_runtime(cfg: CfgNode, earlier: Mapping[str, Any]) -> Runtime:
    """`earlier` is the circumstances of the run that is resumed, whose `auto` values are reused."""
    device = select_device(cfg.MODEL.DEVICE)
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
    threads = earlier["thread count"] if earlier.get("process count") == world else None
    return Runtime(plan, _amp_dtype(cfg, device, earlier.get("precision")), _threads(cfg, threads))


@contextlib.contextmanager
def torch_settings(cfg: CfgNode, runtime: Runtime, training: bool) -> Iterator[None]:
    """Apply the config's process-wide torch settings, and put the earlier ones back afterwards."""
    comm.set_timeout(cfg.DISTRIBUTED.TIMEOUT)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(runtime.threads)
        if cfg.DETERMINISTIC:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            enabled = torch.are_deterministic_algorithms_enabled()
            undo.callback(torch.use_deterministic_algorithms, enabled)
            torch.use_deterministic_algorithms(True)
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        benchmark = cfg.CUDA.BENCHMARK and training and not cfg.DETERMINISTIC
        switches: list[tuple[Any, str, bool]] = [(cudnn, "benchmark", benchmark)]
        if runtime.device.type == "cuda":
            switches += [
                (cudnn, "allow_tf32", cfg.CUDA.TF32),
                (matmul, "allow_tf32", cfg.CUDA.TF32),
            ]
        for holder, name, value in switches:
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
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
