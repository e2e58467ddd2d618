"""All that the toolkit knows about kinds of devices. No other file asks for one by name."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import comm
from .errors import UserError

__all__ = ["half_dtype", "select", "without_tf32"]

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_GRAPH_MODES = ("reduce-overhead", "max-autotune")

_selected_types: set[str] = set()


# Choosing a device


def accelerator() -> torch.device | None:
    """The kind of accelerator that torch can use on this machine, if there is one."""
    return torch.accelerator.current_accelerator(check_available=True)


def accelerator_count() -> int:
    return torch.accelerator.device_count() if accelerator() else 0


def select(name: str, began_on: str = "") -> torch.device:
    """This rank's device, which is also made the current one.

    Args:
        name: `auto`, `cpu`, or an accelerator such as `cuda`, `cuda:1` or `mps`.
        began_on: for a resumed run, the `describe` of the device that it used.

    Raises:
        UserError: if there is no such device.
    """
    try:
        device = _automatic(began_on) if name.lower() == "auto" else torch.device(name.lower())
    except RuntimeError:
        raise UserError(
            f"MODEL.DEVICE is {name.lower()!r}; expected auto, cpu, cuda, cuda:N or mps."
        ) from None
    if device.type == "cpu":
        return CPU
    backend: Any = getattr(torch, device.type, None)
    if not (hasattr(backend, "is_available") and backend.is_available()):
        raise UserError(f"MODEL.DEVICE is {name}, but torch sees no such device. Use auto or cpu.")
    index = _index_of_this_rank(device, backend.device_count())
    if hasattr(backend, "set_device"):  # MPS has only one device, and no such function
        backend.set_device(index)
    _selected_types.add(device.type)
    return torch.device(device.type, index)


def _automatic(began_on: str) -> torch.device:
    found = accelerator()
    if found is None or found.type == "cuda":
        return found or CPU
    # Version 1.0 chose the CPU on such a machine, and a run that it began there stays there.
    cannot_be_shared = comm.get_world_size() > 1 and not _collective_backend(found)
    return CPU if cannot_be_shared or began_on.startswith("CPU") else found


def _index_of_this_rank(device: torch.device, visible: int) -> int:
    if device.index is not None and comm.get_local_size() > 1:
        raise UserError(f"With several processes, set MODEL.DEVICE cuda and {_VISIBLE_GPUS}.")
    bound_by_slurm = visible == 1 and "SLURM_GPUS_PER_TASK" in os.environ
    one_each = _collective_backend(device) and not bound_by_slurm
    index = device.index or (comm.get_local_rank() if one_each else 0)
    if index >= visible:
        raise UserError(
            f"This process needs GPU {index}, but only {visible} are visible. Lower --num-gpus, or "
            "set MODEL.DEVICE cpu."
        )
    return index


def _collective_backend(device: torch.device) -> str | None:
    """The library by which devices of this kind talk to each other, such as NCCL."""
    name = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return None if name == "gloo" else name


def prepare_process_group(local_rank: int) -> str:
    """Make this rank's accelerator current, and return the backends for torch.distributed."""
    found = accelerator()
    backend = found and _collective_backend(found)
    if not (found and backend and dist.is_backend_available(backend)):
        return "gloo"
    torch.accelerator.set_device_index(local_rank % accelerator_count())
    return f"cpu:gloo,{found.type}:{backend}"


def gpus_to_share(names: Sequence[str]) -> list[str]:
    """The GPUs that `restrict_to_gpus` can hand out, if one of these `MODEL.DEVICE`s takes any."""
    if not any(name.lower() in ("auto", "cuda") for name in names):
        return []
    count, named = torch.cuda.device_count(), os.environ.get(_VISIBLE_GPUS)
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def restrict_to_gpus(gpus: Sequence[str]) -> None:
    """Hide all other GPUs from this process, which must not have used one yet."""
    os.environ[_VISIBLE_GPUS] = ",".join(gpus)


# What a device is and can do


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    backend = torch.get_device_module(device)
    return backend.get_device_name(device) if hasattr(backend, "get_device_name") else device.type


def software(device: torch.device) -> dict[str, Any]:
    """The drivers' side of a run's environment, for its log."""
    facts: dict[str, Any] = {
        _VISIBLE_GPUS: os.environ.get(_VISIBLE_GPUS, "not set"),
        "visible GPUs": accelerator_count(),
        "cuda": str(torch.version.cuda),
    }
    return facts | ({"cudnn": torch.backends.cudnn.version()} if device.type == "cuda" else {})


def half_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type to compute in: bfloat16, or float16 on a GPU that only emulates that."""
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
    return torch.float16 if old_gpu else torch.bfloat16


def total_memory(device: torch.device) -> float:
    """In bytes. It is infinite for a device that shares the host's memory, or does not tell."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return properties(device).total_memory if properties else float("inf")


def pins_memory(device: torch.device) -> bool:
    """Whether batches reach this device faster from pinned memory."""
    return device.type in ("cuda", "xpu")


def can_sync_batch_norm(device: torch.device) -> bool:
    return _collective_backend(device) is not None


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "xpu") or getattr(
        getattr(torch, device.type, None), "has_fused_optimizers", False
    )


def replays_graphs(device: torch.device, compile_mode: str) -> bool:
    """Whether compiled code runs as CUDA graphs, each call of which overwrites the last outputs."""
    return device.type == "cuda" and compile_mode in _GRAPH_MODES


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


# Waiting for a device


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all the work that it was given."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def read_numbers(values: Sequence[Any]) -> list[float]:
    """Numbers and one-element tensors as floats, with a single transfer from the device."""
    numbers = list(values)
    places: dict[torch.dtype, list[int]] = {}
    for place, value in enumerate(numbers):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            places.setdefault(value.dtype, []).append(place)
    if places:
        # They travel as bytes, because no type that every device has can hold them all exactly.
        rows = [torch.stack([numbers[i].reshape(()) for i in each]) for each in places.values()]
        received = torch.cat([row.view(torch.uint8) for row in rows]).cpu()
        parts = received.split([row.nbytes for row in rows])
        for (dtype, each), part in zip(places.items(), parts, strict=True):
            for place, number in zip(each, part.clone().view(dtype).tolist(), strict=True):
                numbers[place] = number
    return [float(number) for number in numbers]


# The device's random generator


def _backend_in_use() -> tuple[str, Any] | None:
    """The accelerator's type and module, unless asking for its generator would start it up."""
    if (found := torch.accelerator.current_accelerator()) is None:
        return None
    backend = torch.get_device_module(found)
    in_use = getattr(backend, "is_initialized", lambda: found.type in _selected_types)
    return (found.type, backend) if in_use() else None


def seed_generator(seed: int) -> None:
    if used := _backend_in_use():
        used[1].manual_seed(seed)


def generator_state() -> dict[str, torch.Tensor]:
    """The state of the current accelerator's generator under the device's type, if one is used."""
    used = _backend_in_use()
    return {used[0]: used[1].get_rng_state()} if used else {}


def set_generator_state(state: dict[str, Any]) -> None:
    if (used := _backend_in_use()) and used[0] in state:
        used[1].set_rng_state(state[used[0]])


# Process-wide switches


@contextlib.contextmanager
def kernel_settings(
    device: torch.device, *, deterministic: bool, benchmark: bool, tf32: bool
) -> Iterator[None]:
    """Choose among the device's kernels, and put the earlier choices back afterwards."""
    with contextlib.ExitStack() as undo:
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            enabled = torch.are_deterministic_algorithms_enabled()
            undo.callback(torch.use_deterministic_algorithms, enabled)
            torch.use_deterministic_algorithms(True)
        cudnn = torch.backends.cudnn
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = benchmark and not deterministic
        if device.type == "cuda":
            asked = torch.backends.cuda.matmul.fp32_precision
            if asked not in ("none", "tf32" if tf32 else "ieee"):
                logger.warning(
                    "Other code has set torch's float32 precision to %s, but a run follows "
                    "CUDA.TF32, which is %s. Set that key instead.",
                    asked,
                    str(tf32).lower(),
                )
            undo.enter_context(_tf32(tf32))
        yield


def without_tf32(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """A context in which float32 products and convolutions on `device` keep all their bits."""
    return _tf32(False) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """torch has two switches, and reading the older `allow_tf32` raises while they disagree.

    So only `fp32_precision` is read, and both are written, for other code that reads the older one.
    """
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    operators: list[Any] = [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]

    def apply(precisions: list[str]) -> None:
        matmul.allow_tf32, cudnn.allow_tf32 = (each == "tf32" for each in precisions[:2])
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision

    earlier = [operator.fp32_precision for operator in operators]
    apply(["tf32" if allowed else "ieee"] * len(operators))
    try:
        yield
    finally:
        apply(earlier)
