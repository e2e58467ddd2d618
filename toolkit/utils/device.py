"""Choosing a device, and everything that depends on the kind of device.

No other file of the toolkit tests for a kind of device, such as CUDA, by its name.
"""

import math
import os
import resource
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from . import comm, torch_compat
from .aliases import State
from .attributes import temporarily
from .errors import UserError
from .log import log_caveat, logger

__all__ = ["device_of", "half_dtype", "select", "without_autocast", "without_tf32"]


CPU = torch.device("cpu")

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_GRAPH_MODES = ("reduce-overhead", "max-autotune")

_NOT_DETERMINISTIC = " does not have a deterministic implementation"
_ATTENTION_GRADIENTS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)

_selected_types: set[str] = set()


# Choosing a device


def accelerator() -> torch.device | None:
    """Return the kind of accelerator that torch can use on this machine, or None."""
    return torch.accelerator.current_accelerator(check_available=True)


def accelerator_count() -> int:
    return torch.accelerator.device_count() if accelerator() else 0


def select(name: str, began_on: str = "") -> torch.device:
    """Choose the device of this rank, and make it torch's current device.

    Args:
        name: `auto`, `cpu`, or an accelerator such as `cuda`, `cuda:1` or `mps`. With `cuda`, each
            rank on a machine gets a GPU of its own.
        began_on: For a resumed run, the recorded description of the device that the run used
            before. With `auto`, a run that began on the CPU does not move to an accelerator other
            than a CUDA GPU.

    Returns:
        The device. An accelerator always has its index.

    Raises:
        UserError: If there is no such device, or if `name` has an index and this machine runs
            several ranks.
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
    index = device.index or 0
    visible = backend.device_count()
    if device.index is not None and comm.get_local_size() > 1:
        raise UserError(f"With several processes, set MODEL.DEVICE cuda and {_VISIBLE_GPUS}.")
    if device.index is None and _collective_backend(device):
        index = comm.get_local_rank()
        if _is_bound_by_slurm():
            index %= visible
    if index >= visible:
        raise UserError(
            f"This process needs GPU {index}, but only {visible} are visible. Lower --num-gpus, or "
            "set MODEL.DEVICE cpu."
        )
    if hasattr(backend, "set_device"):  # MPS has only one device, and no such function
        backend.set_device(index)
    _selected_types.add(device.type)
    return torch.device(device.type, index)


def _automatic(began_on: str) -> torch.device:
    found = accelerator() or CPU
    cannot_be_shared = comm.get_world_size() > 1 and not _collective_backend(found)
    stays_on_cpu = found.type != "cuda" and (cannot_be_shared or began_on.startswith("CPU"))
    return CPU if stays_on_cpu else found


def _is_bound_by_slurm() -> bool:
    """Return whether this rank is a task of srun that sees only the GPUs which are meant for it."""
    rank = str(comm.get_local_rank())
    if os.getenv("SLURM_LOCALID", rank) != rank:  # The task has started ranks of its own.
        return False
    # From version 23.11 on, Slurm exports --gpus-per-task and --gpu-bind as trackable resources.
    resources = os.getenv("SLURM_TRES_PER_TASK", "") + os.getenv("SLURM_TRES_BIND", "")
    options = "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND"
    return "gpu" in resources or any(name in os.environ for name in options)


def _collective_backend(device: torch.device) -> str | None:
    """Return the library that such devices communicate with, such as NCCL, or None for gloo."""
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


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let torch compute on `count` CPU threads inside the block."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


def device_of(module: torch.nn.Module) -> torch.device:
    """Return the device that holds a module, for the inputs that it is to be called with.

    Args:
        module: A module. One without parameters or buffers is taken to be on the CPU.

    Returns:
        The device of its first parameter, or else of its first buffer.
    """
    for tensor in chain(module.parameters(), module.buffers()):
        return tensor.device
    return CPU


def usable_cores() -> list[int]:
    """Return the numbers of the CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def gpus_to_share(names: Sequence[str]) -> list[str]:
    """Return the ids of the GPUs that `restrict_to_gpus` can hand out to separate jobs.

    `names` are the jobs' values of `MODEL.DEVICE`. The list is empty unless one is `auto` or
    `cuda`.
    """
    if not any(name.lower() in ("auto", "cuda") for name in names):
        return []
    count = torch.cuda.device_count()
    named = os.getenv(_VISIBLE_GPUS)
    return named.split(",")[:count] if named else list(map(str, range(count)))


def restrict_to_gpus(gpus: Sequence[str]) -> None:
    """Hide all other GPUs from this process. Call this before the process uses any GPU."""
    os.environ[_VISIBLE_GPUS] = ",".join(gpus)


# What a device is and can do


def describe(device: torch.device) -> str:
    """Return the device's name for logs and checkpoints, such as `CPU (AVX2)`."""
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    backend = torch.get_device_module(device)
    return backend.get_device_name(device) if hasattr(backend, "get_device_name") else device.type


def software(device: torch.device) -> dict[str, Any]:
    """Return the visible GPUs and the CUDA and cuDNN versions, for a run's log."""
    return {
        _VISIBLE_GPUS: os.getenv(_VISIBLE_GPUS, "not set"),
        "visible GPUs": accelerator_count(),
        "cuda": str(torch.version.cuda),
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else "not used",
    }


def half_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit floating-point type to compute in on a device.

    Args:
        device: The device that will compute.

    Returns:
        `torch.bfloat16`, or `torch.float16` on a GPU that can only emulate bfloat16.
    """
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
    return torch.float16 if old_gpu else torch.bfloat16


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16 products, and need not emulate them."""
    if device.type != "cpu":
        return half_dtype(device) is torch.bfloat16
    found = torch.cpu.get_capabilities()
    # An x86 CPU's instructions count only if torch is allowed to use AVX-512.
    on_x86 = found.get("avx512_bf16") and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(on_x86 or found.get("bf16"))


def profits_from_amp(device: torch.device) -> bool:
    """Whether mixed precision is faster than float32 on the device."""
    return device.type != "cpu" or has_fast_bfloat16(device)


def total_memory(device: torch.device) -> float:
    """Return the device's memory in bytes.

    The result is infinite if the device shares the host's memory or does not report a size.
    """
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return properties(device).total_memory if properties else math.inf


def describe_peak_memory(device: torch.device) -> str:
    """Say how much memory this process has used at most, on the host and on the device."""
    unit = 1 if sys.platform == "darwin" else 1024
    text = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB"
    if device.type == "cuda":
        text += f", and {torch.cuda.max_memory_allocated(device) / 2**30:.2f} GiB on the GPU"
    return text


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
    """Whether compiled code runs as CUDA graphs, where each call overwrites the last outputs."""
    return device.type == "cuda" and compile_mode in _GRAPH_MODES


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def capture(device: torch.device, function: Callable[[], None]) -> Callable[[], None]:
    """Run `function` once, record its kernels in a second call, and return what replays them.

    Raises:
        RuntimeError: If `function` waits for the device, or does anything else that a graph cannot.
    """
    backend = torch.get_device_module(device)
    graph = backend.CUDAGraph()
    stream = backend.Stream()
    synchronize(device)
    with backend.stream(stream), warnings.catch_warnings(record=True) as caught:
        # The first call sets up the libraries on this stream. It also finds any wait, which in the
        # second would leave CUDA in a state of error.
        warnings.simplefilter("always")
        backend.set_sync_debug_mode(1)
        try:
            function()
        finally:
            backend.set_sync_debug_mode(0)
            synchronize(device)
        if any("called a synchronizing" in str(each.message) for each in caught):
            raise RuntimeError("it waits for the device; `toolkit check` names the line")
        # The threads that pin batches and save checkpoints may go on using the device.
        with backend.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
    return graph.replay


@contextmanager
def explaining_out_of_memory(cure: str) -> Iterator[None]:
    """Turn an out-of-memory error inside the block into a UserError that suggests `cure`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if is_typed or "allocate memory" in str(error):
            raise UserError(f"The device ran out of memory. {cure}") from error
        raise


# Waiting for a device


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all the work that it was given."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def read_numbers(values: Sequence[Any]) -> list[float]:
    """Convert numbers and one-element tensors to floats, with one transfer from the device."""
    numbers = list(values)
    places = defaultdict(list)
    for place, value in enumerate(numbers):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            places[value.dtype].append(place)
    if places:
        # Transfer raw bytes, because no dtype that all devices support holds every value exactly.
        rows = [torch.stack([numbers[i].reshape(()) for i in each]) for each in places.values()]
        received = torch.cat([row.view(torch.uint8) for row in rows]).cpu()
        parts = received.split([row.nbytes for row in rows])
        for (dtype, each), part in zip(places.items(), parts, strict=True):
            for place, number in zip(each, part.clone().view(dtype).tolist(), strict=True):
                numbers[place] = number
    return list(map(float, numbers))


# The device's random generator


def backends_in_use() -> dict[str, Any]:
    """Return the accelerator's torch module by its type, or nothing if it is not in use yet.

    Asking an unused accelerator for its generator would initialize the accelerator.
    """
    found = torch.accelerator.current_accelerator()
    if found is None:
        return {}
    backend = torch.get_device_module(found)
    in_use = getattr(backend, "is_initialized", lambda: found.type in _selected_types)
    return {found.type: backend} if in_use() else {}


def generator_state() -> dict[str, torch.Tensor]:
    """Return `{device type: generator state}` for the accelerator in use, or an empty dict."""
    return {kind: backend.get_rng_state() for kind, backend in backends_in_use().items()}


def set_generator_state(state: State) -> None:
    for kind, backend in backends_in_use().items():
        if kind in state:
            backend.set_rng_state(state[kind])


def forget_cudnn_dropout(device: torch.device) -> None:
    """Make cuDNN's recurrent layers draw a new state for their dropout from the GPU's generator.

    They keep that state outside the generator, where no checkpoint can save it, until the generator
    is set. If each step begins with this call, a resumed run drops the same units.
    """
    if device.type == "cuda":
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


# Process-wide switches


@contextmanager
def kernel_settings(
    device: torch.device, *, deterministic: bool, benchmark: bool, tf32: bool
) -> Iterator[None]:
    """Apply torch's process-wide kernel settings inside the block, and restore them afterwards."""
    with ExitStack() as undo:
        if deterministic:
            _use_deterministic_kernels(device, undo)
        undo.enter_context(
            temporarily(torch.backends.cudnn, benchmark=benchmark and not deterministic)
        )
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


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which mixed precision is off.

    Args:
        device: The device that will compute.
    """
    # A needless autocast block would become part of an exported graph.
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _use_deterministic_kernels(device: torch.device, undo: ExitStack) -> None:
    """Use deterministic kernels wherever torch has them, and log once each kernel that it lacks."""
    show = warnings.showwarning
    named = set()

    def show_or_log(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        kernel, is_about_it, _ = str(message).partition(_NOT_DETERMINISTIC)
        if not is_about_it:
            show(message, *args, **kwargs)
        elif kernel not in named:
            named.add(kernel)
            log_caveat(
                "%s has no deterministic form on this device, so a repeated or resumed run matches "
                "this one only up to rounding. Replace that operation, or set DETERMINISTIC false.",
                kernel,
            )

    # Filling every new tensor with NaN costs time, and only matters to code that reads it.
    undo.enter_context(temporarily(torch.utils.deterministic, fill_uninitialized_memory=False))
    undo.enter_context(temporarily(warnings, showwarning=show_or_log))
    warnings.filterwarnings("always", f".*{_NOT_DETERMINISTIC}")
    # A script that has asked torch for errors in place of warnings keeps them.
    undo.enter_context(_determinism(max(torch.get_deterministic_debug_mode(), 1)))
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        _make_attention_deterministic()
        # cuDNN's attention is not deterministic, and torch avoids it only in the mode that raises.
        cuda = torch.backends.cuda
        undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        cuda.enable_cudnn_sdp(False)
        undo.enter_context(torch_compat.deterministic_compiler())


@contextmanager
def _determinism(mode: int) -> Iterator[None]:
    """Set what a kernel without a deterministic form does: 0 runs, 1 warns, and 2 raises."""
    earlier = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(earlier)


@cache
def _make_attention_deterministic() -> torch.library.Library:
    """Run attention's backward pass in the mode that raises, as no other changes its kernel."""
    return torch_compat.run_inside(
        _ATTENTION_GRADIENTS,
        lambda: _determinism(2 if torch.are_deterministic_algorithms_enabled() else 0),
    )


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which float32 matrix products and convolutions use full precision.

    Args:
        device: The device that will compute. On any but a CUDA device, the context does nothing.
    """
    return _tf32(False) if device.type == "cuda" else nullcontext()


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 inside the block.

    torch has two switches for TF32, and reading the older one, `allow_tf32`, raises an error while
    they disagree. This function therefore reads only `fp32_precision`. It writes both switches,
    because other code may read the older one.
    """
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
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
