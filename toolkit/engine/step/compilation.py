"""`MODEL.COMPILE`: compiling the trained modules that a task calls."""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from toolkit.tasks import Criterion, Task
from toolkit.utils import UserError, device, map_tensors, torch_compat

from ..runtime import Runtime


def compile_task(task: Task, runtime: Runtime) -> None:
    """Arrange for each trained module to be compiled when uncompiled code first calls it.

    A task may call its model, or a method such as `model.loss()` that calls the model's parts. In
    both cases, the outermost module that is called is compiled together with its submodules.

    If most of the weights lie in repeats of one block, the modules around those are not compiled.
    Each repeat then runs the code that was compiled for the first.
    """
    mode = runtime.cfg.MODEL.COMPILE_MODE
    graphs = device.replays_graphs(runtime.device, mode)
    if graphs and runtime.cfg.SOLVER.ACCUMULATION_STEPS > 1:
        raise UserError(
            "CUDA graphs reuse the memory that SOLVER.ACCUMULATION_STEPS adds gradients up in. "
            "Set MODEL.COMPILE_MODE to default or max-autotune-no-cudagraphs."
        )
    # Each compiled call is a CUDA graph of its own, and one large graph is faster than many.
    blocks = set() if graphs else _repeated_blocks(task)
    shared: dict[str, CodeType] = {}
    for module in task.modules():
        if (
            module is not task
            and (module in blocks or blocks.isdisjoint(module.modules()))
            and not isinstance(module, Criterion)
            and any(p.requires_grad for p in module.parameters())
        ):
            cache = shared if module in blocks else {}
            wrap = functools.partial(_compiled, mode=mode, graphs=graphs, cache=cache)
            torch_compat.wrap_call(module, wrap)


def _repeated_blocks(task: Task) -> set[nn.Module]:
    """Return the blocks of one structure and the same settings, if they hold most weights."""
    kinds: dict[str, list[nn.Module]] = {}
    for parent in task.modules():
        if isinstance(parent, nn.ModuleList | nn.Sequential):
            for block in parent.children():
                # Compiled code is specific to the numbers that it reads, such as a layer's index.
                values = [value for each in block.modules() for value in vars(each).values()]
                numbers = [value for value in values if isinstance(value, int | float)]
                if list(block.children()):
                    kinds.setdefault(f"{block}{numbers}", []).append(block)
    for blocks in kinds.values():
        if len(blocks) > 2 and 2 * _size(nn.ModuleList(blocks)) > _size(task):
            return set(blocks)
    return set()


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def _compiled(
    plain: Callable[..., object], mode: str, graphs: bool, cache: dict[str, CodeType]
) -> Callable[..., Any]:
    def enter(*args: object, **kwargs: object) -> Any:
        # torch.compile skips code in torch's own files, such as a bare nn.Sequential, unless that
        # code is called from a function outside torch, like this one.
        return plain(*args, **kwargs)

    @functools.cache
    def compiled() -> Callable[..., Any]:
        # torch limits how often one code object may be recompiled, so each module gets its own copy
        # of the code of `enter`. Modules that share a copy also share what was compiled for it.
        code = cache.setdefault("code", enter.__code__.replace())
        own = FunctionType(code, globals(), closure=enter.__closure__)
        return torch.compile(own, mode=mode)

    def call(*args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling():
            return plain(*args, **kwargs)
        outputs = compiled()(*args, **kwargs)
        # A CUDA graph's next run overwrites its outputs, which the caller may still need.
        return map_tensors(torch.clone, outputs) if graphs else outputs

    return call
